"""Messages and their blocks, and the chat messages that they stand for."""

import re
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from sennit.server.bodies import Items, Lenient
from sennit.server.dialect import History, json_text, unreadable
from sennit.server.wire import Json

_BY_TYPE = Field(discriminator="type")
# Claude Code starts its system prompt with this line for Anthropic's billing. It changes with every
# request, so nothing after it would ever come from the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class TextBlock(Lenient):
    type: Literal["text"]
    text: str


class TextSource(Lenient):
    type: Literal["text"]
    data: str


class ContentSource(Lenient):
    type: Literal["content"]
    content: str | Items[TextBlock]

    @property
    def data(self) -> str:
        return "\n".join(texts(self.content))


class DocumentBlock(Lenient):
    type: Literal["document"]
    title: str = ""
    context: str = ""
    source: TextSource | ContentSource = Field(discriminator="type")

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class SearchResultBlock(Lenient):
    type: Literal["search_result"]
    title: str
    source: str
    content: Items[TextBlock]

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, *texts(self.content)])


class ToolReferenceBlock(Lenient):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return self.tool_name


class AttachmentBlock(Lenient):
    """In a tool's result, where what isn't text can't be refused."""

    model_config = ConfigDict(extra="allow")

    type: Literal["image", "document"]
    source: Json

    @property
    def text(self) -> str:
        try:
            return DocumentBlock.model_validate(self.model_dump()).text
        except ValidationError:
            return unreadable(self.type)


class ToolResultBlock(Lenient):
    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        str | Items[Annotated[TextBlock | SearchResultBlock | ToolReferenceBlock | AttachmentBlock, _BY_TYPE]]
    ) = ""
    is_error: bool = False


class ThinkingBlock(Lenient):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Lenient):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str = Field(min_length=1)
    input: Json


class ServerResultBlock(Lenient):
    """The result of a tool that Anthropic ran, in a conversation that began with another model."""

    type: Literal[
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "mcp_tool_result",
    ]
    tool_use_id: str
    content: str | Json | Items[Json]

    @property
    def text(self) -> str:
        if isinstance(self.content, list):  # each page that a search found comes as a long ciphertext too
            return json_text([{k: v for k, v in x.items() if k != "encrypted_content"} for x in self.content])
        return self.content if isinstance(self.content, str) else json_text(self.content)


class UserMessage(Lenient):
    role: Literal["user"]
    content: str | Items[Annotated[TextBlock | DocumentBlock | SearchResultBlock | ToolResultBlock, _BY_TYPE]]

    def add_to(self, history: History) -> None:
        """Results go first, because templates want them right after their calls."""
        blocks = [] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        for result in results:
            first, *rest = texts(result.content) or [""]
            first = f"Error: {first}" if result.is_error else first
            history.add("tool", [first, *rest], tool_call_id=result.tool_use_id)
        if not results:
            history.add("user", texts(self.content))
        elif others := [block.text for block in blocks if not isinstance(block, ToolResultBlock)]:
            history.add("user", others)


class AssistantMessage(Lenient):
    role: Literal["assistant"]
    content: str | Items[Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ServerResultBlock, _BY_TYPE]]

    def add_to(self, history: History) -> None:
        """Neighbouring messages of the assistant are one turn."""
        if isinstance(self.content, str) or not self.content:
            return history.add_answer("".join(texts(self.content)))
        for block in self.content:
            if isinstance(block, ThinkingBlock):
                history.add_reasoning(block.thinking)
            elif isinstance(block, ToolUseBlock):
                history.add_call(block.id, block.name, block.input)
            elif isinstance(block, ServerResultBlock):
                history.add("tool", [block.text], tool_call_id=block.tool_use_id)
            else:
                history.add_answer(block.text)


class SystemMessage(Lenient):
    role: Literal["system"]
    content: str | Items[TextBlock]

    def add_to(self, history: History) -> None:
        if kept := [text for whole in texts(self.content) if (text := _BILLING_LINE.sub("", whole))]:
            history.add("system", kept)


Message = Annotated[UserMessage | AssistantMessage | SystemMessage, Field(discriminator="role")]


def texts(content: str | list[Any]) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content]
