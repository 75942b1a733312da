"""A response's tools. The model sees the functions of a namespace under flat names."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, Tag

from sennit import validation as check
from sennit.server.bodies import Items, Lenient, OtherTool, by_tool_type, offered
from sennit.server.dialect import chat_tool
from sennit.server.settings import MAX_LIST_LENGTH
from sennit.server.wire import Json


class FunctionChoice(Lenient):
    type: Literal["function"] = "function"
    name: str = Field(min_length=1)
    namespace: str | None = None

    def as_chat(self) -> Json:
        return chat_tool(flat_name(self.namespace, self.name))


class FunctionTool(Lenient):
    type: Literal["function"] = "function"
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


_Choice = Annotated[FunctionChoice, Tag("function")]
_Function = Annotated[FunctionTool, Tag("function")]
_Other = Annotated[OtherTool, Tag("other")]


class Namespace(Lenient):
    """Codex sends one for each MCP server."""

    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    tools: Items[Annotated[_Function | _Other, by_tool_type("function")]] = Field(max_length=MAX_LIST_LENGTH)


ResponseTool = Annotated[
    _Function | Annotated[Namespace, Tag("namespace")] | _Other, by_tool_type("function", "namespace")
]
Tools = Annotated[Items[ResponseTool], Field(max_length=MAX_LIST_LENGTH)]


class AllowedChoice(Lenient):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Annotated[_Choice | _Other, by_tool_type("function")]] = Field(max_length=MAX_LIST_LENGTH)

    def as_chat(self) -> Json:
        functions = [tool.as_chat() for tool in self.tools if isinstance(tool, FunctionChoice)]
        return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": functions}}


class Offer:
    """The tools that the model can call."""

    def __init__(self, tools: Sequence[ResponseTool]) -> None:
        self.chat_tools: dict[str, Json] = {}  # by flat name; a later definition replaces an earlier one
        self.names: dict[str, Json] = {}  # by flat name, the fields that name the function in a call
        self.shown = self._add(tools, None)  # as a response lists them

    def _add(self, tools: Sequence[ResponseTool], namespace: Namespace | None) -> list[Json]:
        shown: list[Json] = []
        kept: list[FunctionTool | Namespace] = offered(tools)
        for tool in kept:
            if isinstance(tool, Namespace):
                shown.append({**dict(tool), "tools": self._add(tool.tools, tool)})
            else:
                # The model reads a namespace's description once, with its first function.
                self._add_function(tool, namespace, is_first=not shown)
                shown.append(dict(tool))
        return shown

    def _add_function(self, tool: FunctionTool, namespace: Namespace | None, *, is_first: bool) -> None:
        name, fields, description = tool.name, {"name": tool.name}, tool.description
        if namespace is not None:
            name, fields["namespace"] = flat_name(namespace.name, name), namespace.name
            if is_first and namespace.description:
                description = f"{namespace.description}\n\n{description or ''}".strip()
        if self.names.setdefault(name, fields) != fields:
            raise check.refuse("tools", name, "names that still differ once each is joined to its namespace")
        self.chat_tools[name] = chat_tool(
            name, description=description, parameters=tool.parameters, strict=tool.strict
        )


def flat_name(namespace: str | None, name: str) -> str:
    """Codex puts its own tools in the namespace "functions", and its instructions give their bare names."""
    return name if not namespace or namespace == "functions" else f"{namespace.removesuffix('__')}__{name}"
