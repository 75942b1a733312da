"""The bodies of /v1/messages and its count_tokens, and the chat that they stand for."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, Tag

from sennit.server.bodies import ChatBody, Items, Lenient, OtherTool, by_tool_type, offered
from sennit.server.dialect import DialectBody, History, chat_tool
from sennit.server.messages.blocks import Message, SystemMessage, TextBlock
from sennit.server.settings import MAX_LIST_LENGTH, MAX_MESSAGES
from sennit.server.wire import Json


class CustomTool(Lenient):
    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    def as_chat(self) -> Json:
        return chat_tool(
            self.name, description=self.description, parameters=self.input_schema, strict=self.strict
        )


_Tool = Annotated[
    Annotated[CustomTool, Tag("custom")] | Annotated[OtherTool, Tag("other")],
    by_tool_type("custom"),
]


class ModeChoice(Lenient):
    type: Literal["auto", "any", "none"] = "auto"
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> str:
        return "required" if self.type == "any" else self.type


class NamedChoice(Lenient):
    type: Literal["tool"]
    name: str = Field(min_length=1)
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> Json:
        return chat_tool(self.name)


class ThinkingOptions(Lenient):
    """Its `budget_tokens` is a target, which no template takes. `max_tokens` is the limit."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Lenient):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Lenient):
    effort: str | None = Field(default=None, max_length=32)
    format: OutputFormat | None = None


class CountTokensBody(DialectBody):
    IGNORED: ClassVar = DialectBody.IGNORED | {
        *("cache_control", "context_management", "diagnostics", "speed", "inference_geo", "safeguards"),
        *("betas", "anthropic_beta", "anthropic_version", "user_profile_id", "workspace_id"),
        *("billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes"),
    }
    _NEUTRAL: ClassVar = {}
    _SPELLINGS: ClassVar = {"stop_sequences": "stop"}

    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | Items[TextBlock] = ""
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Items[str] = Field([])
    tools: Items[_Tool] = Field([], max_length=MAX_LIST_LENGTH)
    mcp_servers: Items[OtherTool] = Field([], max_length=MAX_LIST_LENGTH)
    tool_choice: ModeChoice | NamedChoice = Field(default_factory=ModeChoice, discriminator="type")
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # its earlier place

    @property
    def chat_names(self) -> dict[str, str]:
        """By its name in a chat, each field that has another here."""
        return {"response_format": "output_config.format" if self.output_config.format else "output_format"}

    def as_chat(self) -> ChatBody:
        history = History()
        for message in (SystemMessage(role="system", content=self.system), *self.messages):
            message.add_to(history)
        messages = history.finish()
        last = messages[-1] if messages else {}
        is_prefill = last.get("role") == "assistant" and "tool_calls" not in last
        if is_prefill and not last["content"]:
            messages.pop()
            is_prefill = False
        tools: list[CustomTool] = offered([*self.tools, *self.mcp_servers])
        thinking = {} if self.thinking is None else {"enable_thinking": self.thinking.type != "disabled"}
        form = self.output_config.format or self.output_format
        return self._chat_body(
            messages,
            continue_final_message=is_prefill,
            max_tokens=self.max_tokens,
            tools=[tool.as_chat() for tool in tools],
            tool_choice=self.tool_choice.as_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=form and {"type": "json_schema", "schema": form.definition},
            reasoning_effort=self.output_config.effort,
            chat_template_kwargs=thinking | self.chat_template_kwargs,
        )


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=0)
