"""The body of /v1/responses, and the chat that it stands for."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from sennit import validation as check
from sennit.server.bodies import ChatBody, Items, Lenient
from sennit.server.dialect import DialectBody, chat_message
from sennit.server.responses.items import InputItem
from sennit.server.responses.tools import AllowedChoice, FunctionChoice, Tools
from sennit.server.settings import MAX_MESSAGES
from sennit.server.wire import Json

_Key = Annotated[str, Field(max_length=64)]
_Value = Annotated[str, Field(max_length=512)]
_ToolChoice = Annotated[FunctionChoice | AllowedChoice, Field(discriminator="type")]
_Include = Literal[
    "reasoning.encrypted_content",
    # The rest are parts of items that never occur.
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "message.input_image.image_url",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
]


class PlainFormat(Lenient):
    type: Literal["text", "json_object"] = "text"


class SchemaFormat(Lenient):
    type: Literal["json_schema"]
    name: str = Field("response", max_length=256)
    definition: Json = Field(alias="schema")


class TextOptions(Lenient):
    format: PlainFormat | SchemaFormat = Field(default_factory=PlainFormat, discriminator="type")


class ReasoningOptions(Lenient):
    effort: str | None = Field(default=None, max_length=32)


class ResponsesBody(DialectBody):
    # By its name in a chat, each field that has another here.
    CHAT_NAMES: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
    }
    IGNORED: ClassVar = DialectBody.IGNORED | {
        *("client_metadata", "stream_options", "access_programs", "request_country", "storage_routing"),
        *("max_tool_calls", "context_management"),  # of the provider's own tools, and of its compaction
    }
    _NEUTRAL: ClassVar = {"background": False, "top_logprobs": 0, "n": 1}

    input: str | Annotated[Items[InputItem], Field(max_length=MAX_MESSAGES)] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=0)
    tools: Tools = Field([])
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include: Items[_Include] = Field([], max_length=64)
    truncation: Literal["auto", "disabled"] = "disabled"  # a prompt that is too long is refused either way
    metadata: dict[_Key, _Value] = Field({}, max_length=16)

    def as_chat(self, messages: list[Json], tools: list[Json]) -> ChatBody:
        system = [chat_message("system", [self.instructions])] if self.instructions else []
        if not system and not messages:
            raise check.refuse("input", self.input, "text, or a list with at least one message")
        return self._chat_body(
            system + messages,
            max_tokens=self.max_output_tokens,
            tools=tools,
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.as_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format={key: value for key, value in self._format.items() if key != "name"},
            reasoning_effort=self.reasoning.effort,
        )

    def echo(self) -> Json:
        """The fields that a response repeats."""
        names = {"instructions", "previous_response_id", "store", "max_output_tokens", "tool_choice"}
        names |= {"parallel_tool_calls", "reasoning", "metadata"}
        return {**self.model_dump(include=names), "text": {"format": self._format}, "truncation": "disabled"}

    @property
    def _format(self) -> Json:
        form = self.text.format
        if isinstance(form, PlainFormat):
            return {"type": form.type}
        return {"type": form.type, "name": form.name, "schema": form.definition}
