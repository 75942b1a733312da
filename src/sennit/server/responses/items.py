"""The items of a response's input, and the chat messages that they stand for."""

import base64
from typing import Annotated, Any, Literal, get_args

from pydantic import ConfigDict, Discriminator, Field, Tag, TypeAdapter

from sennit.server.bodies import Items, Lenient
from sennit.server.dialect import History, json_text, unreadable
from sennit.server.responses.tools import Tools, flat_name
from sennit.server.wire import Json

_SEAL = "sennit.1."
_IMAGE_FIELDS = {"image_generation_call": "result", "computer_call_output": "output"}  # by type of item


class Text(Lenient):
    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text"]
    text: str


class Refusal(Lenient):
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class Attachment(Lenient):
    type: Literal["input_image", "input_file", "input_audio"]

    @property
    def text(self) -> str:
        return unreadable(self.type.removeprefix("input_"))


class MessageItem(Lenient):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Items[Annotated[Text | Refusal, Field(discriminator="type")]]


class ReasoningItem(Lenient):
    type: Literal["reasoning"]
    content: Items[Text] = Field([])
    summary: Items[Text] = Field([])
    encrypted_content: str = ""

    @property
    def text(self) -> str:
        whole = "".join(part.text for part in self.content) or _unseal(self.encrypted_content)
        return whole or "\n\n".join(part.text for part in self.summary)


class FunctionCallItem(Lenient):
    type: Literal["function_call"]
    call_id: str
    name: str = Field(min_length=1)
    namespace: str = ""
    arguments: str
    status: str = "completed"


class CustomCallItem(Lenient):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str = Field(min_length=1)
    input: str


class ResultItem(Lenient):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | Items[Annotated[Text | Attachment, Field(discriminator="type")]] = ""


_BuiltInType = Literal[
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
    "computer_call",
    "computer_call_output",
    "tool_search_call",
    "tool_search_output",
    "local_shell_call",
    "local_shell_call_output",
    "shell_call",
    "shell_call_output",
    "apply_patch_call",
    "apply_patch_call_output",
]


class BuiltInItem(Lenient):
    """A call of one of OpenAI's own tools, or its result, in a conversation that began with another model."""

    model_config = ConfigDict(extra="allow")

    type: _BuiltInType
    id: str = ""
    call_id: str = ""  # none if the provider ran the tool, and then no result follows
    status: str = "completed"

    def add_to(self, history: History) -> None:
        call_id, fields = self.call_id or self.id, self.model_extra or {}
        if (image := _IMAGE_FIELDS.get(self.type)) and fields.get(image):
            fields = fields | {image: unreadable("image")}
        if self.type.endswith("_output"):
            history.add("tool", [json_text({"status": self.status, **fields})], tool_call_id=call_id)
            return
        history.add_call(call_id, self.type.removesuffix("_call"), json_text(fields))
        if not self.call_id:
            history.add("tool", [self.status], tool_call_id=call_id)


class ToolsItem(Lenient):
    type: Literal["additional_tools"]
    tools: Tools


class ReferenceItem(Lenient):
    type: Literal["item_reference"] = "item_reference"
    id: str


def _item_type(item: Any) -> str:
    """Messages and references may leave it out."""
    if not isinstance(item, dict):
        return "message"
    if (kind := item.get("type")) is None:
        return "item_reference" if "id" in item and "role" not in item else "message"
    return "web_search_call" if kind in get_args(_BuiltInType) else str(kind)


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[ResultItem, Tag("custom_tool_call_output")]
    | Annotated[BuiltInItem, Tag("web_search_call")]  # and the other built-in types
    | Annotated[ToolsItem, Tag("additional_tools")]
    | Annotated[ReferenceItem, Tag("item_reference")],
    Discriminator(_item_type),
]
ITEM: TypeAdapter[InputItem] = TypeAdapter(InputItem)


def as_messages(items: list[InputItem]) -> list[Json]:
    """References must have been replaced by their items."""
    history = History()
    answered = {item.call_id for item in items if isinstance(item, ResultItem)}
    for previous, item in zip([None, *items], items, strict=False):
        match item:
            case MessageItem(role="assistant"):
                if isinstance(previous, MessageItem):
                    history.end_turn()
                for text in _texts(item.content):
                    history.add_answer(text)
            case MessageItem():
                history.add(item.role, _texts(item.content))
            case ReasoningItem():
                history.add_reasoning(item.text)
            case FunctionCallItem(status="incomplete") if item.call_id not in answered:
                history.skip_call()  # the message after it has its text
            case FunctionCallItem():
                history.add_call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
            case CustomCallItem():
                history.add_call(item.call_id, item.name, {"input": item.input})
            case BuiltInItem():
                item.add_to(history)
            case ResultItem():
                history.add("tool", _texts(item.output), tool_call_id=item.call_id)
    return history.finish()


def seal(reasoning: str) -> str:
    """An `encrypted_content`, which is all that some clients send back. It is encoded, and no secret."""
    return _SEAL + base64.b64encode(reasoning.encode(errors="replace")).decode()


def _unseal(content: str) -> str:
    """Empty for another provider's."""
    try:
        return base64.b64decode(content[len(_SEAL) :]).decode() if content.startswith(_SEAL) else ""
    except ValueError:
        return ""


def _texts(content: str | list[Any]) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]
