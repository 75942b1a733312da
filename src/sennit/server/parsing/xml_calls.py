"""Qwen's XML calls. A value is bare text, so only the tool's schema can tell 7 from "7"."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sennit.engine.structured import literal
from sennit.errors import InvalidArgumentError
from sennit.server.parsing.grammar import GrammarWriter
from sennit.server.parsing.json_calls import JsonInTags
from sennit.server.parsing.reader import MalformedCallError, Reader, Step
from sennit.server.parsing.syntax import Call, read_name
from sennit.server.parsing.tools import Schema, Tool
from sennit.server.parsing.values import parse_value, strict_json

_KEY = re.compile(r"[^<>\n]*")
_PARAMETER, _PARAMETER_END, _FUNCTION_END = "<parameter=", "</parameter>", "</function>"
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int, float),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_STRING_RULES = {"enum", "const", "pattern", "format", "minLength", "maxLength"}


class QwenXml(JsonInTags):
    """`<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`"""

    def _read_body(self, reader: Reader, tools: Mapping[str, Tool]) -> Step[list[Call]]:
        yield from reader.expect("<function=")
        tool = yield from read_name(reader, tools)
        yield from reader.expect(">")
        arguments = {}
        following: str | None = yield from reader.expect(_PARAMETER, _FUNCTION_END)
        while following == _PARAMETER:
            key = yield from reader.run(_KEY)
            yield from reader.expect(">")
            mark, following = reader.mark(), None
            while following is None:  # a closing tag that nothing proper follows is part of the value
                if not (yield from reader.until(_PARAMETER_END)):
                    raise MalformedCallError
                yield from reader.accept(_PARAMETER_END)
                yield from reader.space()
                following = yield from reader.accept(_PARAMETER, _FUNCTION_END)
            text = reader.since(mark).rpartition(_PARAMETER_END)[0]
            arguments[key] = _typed(text.removeprefix("\n").removesuffix("\n"), tool.alternatives(key))
        return [Call.of(tool, arguments)]

    def _body_grammar(self, writer: GrammarWriter, tools: Sequence[Tool]) -> str:
        def function(tool: Tool) -> str:
            parameters = (
                _parameter_grammar(writer, tool, key) + ("" if is_required else "?")
                for key, is_required in tool.parameters().items()
            )
            return " ".join([literal(f"<function={tool.name}>\n"), *parameters, literal(_FUNCTION_END)])

        return writer.one_of(map(function, tools))


def _parameter_grammar(writer: GrammarWriter, tool: Tool, key: str) -> str:
    if not _KEY.fullmatch(key):
        raise InvalidArgumentError(
            f"the tool {tool.name!r:.60} has the parameter {key!r:.60}, which this model's call format "
            "can't write; name it without angle brackets or line breaks",
            "tools",
        )
    alternatives, ending = tool.alternatives(key), f"\n{_PARAMETER_END}"
    if any(map(_is_free_text, alternatives)):
        value = writer.through(_PARAMETER_END)
    elif alternatives and all(map(_listed, alternatives)):
        values = (value for schema in alternatives for value in _listed(schema))
        value = writer.one_of(literal((v if isinstance(v, str) else strict_json(v)) + ending) for v in values)
    else:  # a string with a pattern, a format or a length is quoted, which lets llguidance enforce those
        value = f"{writer.json(tool.parameter_schema(key))} {literal(ending)}"
    return writer.rule(" ".join([literal(f"{_PARAMETER}{key}>\n"), value, r'"\n"']))


def _typed(text: str, alternatives: list[Schema]) -> Any:
    """The value that `text` spells, if the schema allows its type. Otherwise the text."""
    types = {kind for schema in alternatives for kind in _types(schema)}
    if any(map(_is_free_text, alternatives)):
        types.discard(str)  # quotes are then part of the text
    if not types or any(text in _listed(schema) for schema in alternatives):
        return text
    try:
        strict_json(value := parse_value(text))
    except MalformedCallError:
        return text
    return value if type(value) in types else text


def _listed(schema: Schema) -> list[Any]:
    """Every value that a schema allows, if it lists them."""
    if "const" in schema:
        return [schema["const"]]
    if schema.get("type") == "null":
        return [None]
    return values if isinstance(values := schema.get("enum"), list) else []


def _types(schema: Schema) -> set[type]:
    if values := _listed(schema):
        return set(map(type, values))
    names = named if isinstance(named := schema.get("type", list(_TYPES)), list) else [named]
    return {kind for name, kinds in _TYPES.items() if name in names for kind in kinds}


def _is_free_text(schema: Schema) -> bool:
    return str in _types(schema) and not _STRING_RULES & schema.keys()
