"""The formats in which a call's arguments are one JSON object."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sennit.engine.structured import literal
from sennit.server.parsing.grammar import GrammarWriter
from sennit.server.parsing.reader import MalformedCallError, Reader, Step
from sennit.server.parsing.syntax import Call, CallSyntax, read_name, repeated
from sennit.server.parsing.tools import Tool
from sennit.server.parsing.values import parse_value, read_value

_CALL_ID = re.compile(r"[\w-]*")


def read_objects(reader: Reader, tools: Mapping[str, Tool]) -> Step[list[Call]]:
    """Read `{"name": ..., "arguments": ...}`, or an array of those."""
    yield from reader.space()
    if (yield from reader.peek()) not in ("{", "["):
        raise MalformedCallError
    value = yield from read_value(reader)
    return [_call(item, tools) for item in (value if isinstance(value, list) and value else [value])]


def object_grammar(writer: GrammarWriter, tools: Sequence[Tool], key: str = "arguments") -> str:
    def call(tool: Tool) -> str:
        head = literal(f'{{"name": {literal(tool.name)}, "{key}": ')
        return f'{head} {writer.json(tool.arguments_schema())} "}}"'

    return writer.one_of(map(call, tools))


def _call(item: Any, tools: Mapping[str, Tool]) -> Call:
    if not isinstance(item, dict) or not isinstance(name := item.get("name"), str) or name not in tools:
        raise MalformedCallError
    # With other keys, an object that has no arguments has put them somewhere else.
    absent: object = {} if item.keys() <= {"name", "id", "type"} else None
    arguments = item.get("arguments", item.get("parameters", absent))
    return Call.of(tools[name], parse_value(arguments) if isinstance(arguments, str) else arguments)


class JsonInTags(CallSyntax):
    """`<tool_call>{"name": "f", "arguments": {}}</tool_call>`"""

    openers = ("<tool_call>",)
    other_markers = ("</tool_call>",)

    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Step[list[Call]]:
        calls = yield from self._read_body(reader, tools)
        yield from reader.expect("</tool_call>")
        return calls

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], parallel: bool) -> str:
        opener, closer = writer.marker("<tool_call>"), writer.marker("</tool_call>")
        call = writer.rule(rf'{opener} "\n" {self._body_grammar(writer, tools)} "\n" {closer}')
        return repeated(call, r'"\n"', parallel)

    def _read_body(self, reader: Reader, tools: Mapping[str, Tool]) -> Step[list[Call]]:
        return read_objects(reader, tools)

    def _body_grammar(self, writer: GrammarWriter, tools: Sequence[Tool]) -> str:
        return object_grammar(writer, tools)


class JsonArray(CallSyntax):
    """`[TOOL_CALLS][{"name": "f", "arguments": {}}]`, or the same after another marker."""

    def __init__(self, opener: str) -> None:
        self.openers = (opener,)

    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Step[list[Call]]:
        return read_objects(reader, tools)

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], parallel: bool) -> str:
        calls = repeated(object_grammar(writer, tools), '", "', parallel)
        return f'{writer.marker(self.openers[0])} " "? "[" {calls} "]"'


class MistralArgs(CallSyntax):
    """`[TOOL_CALLS]f[ARGS]{}`, with `[CALL_ID]id` before `[ARGS]` in some templates."""

    openers = ("[TOOL_CALLS]",)
    other_markers = ("[CALL_ID]", "[ARGS]")

    def __init__(self, *, has_ids: bool) -> None:
        self._has_ids = has_ids

    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Step[list[Call]]:
        tool = yield from read_name(reader, tools)
        if (yield from reader.accept("[CALL_ID]")):
            yield from reader.run(_CALL_ID)
        yield from reader.expect("[ARGS]")
        return [Call.of(tool, (yield from read_value(reader)))]

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], parallel: bool) -> str:
        call_id = f"({writer.marker('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)? " if self._has_ids else ""
        middle = call_id + writer.marker("[ARGS]")
        call = writer.one_of(
            f"{literal(tool.name)} {middle} {writer.json(tool.arguments_schema())}" for tool in tools
        )
        return repeated(f"{writer.marker('[TOOL_CALLS]')} {call}", "", parallel)


class KimiSections(CallSyntax):
    """A section of calls, each `<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}<|tool_call_end|>`."""

    _OPEN, _CLOSE = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    _BEGIN, _ARGUMENTS, _END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
    openers = (_OPEN,)
    other_markers = (_BEGIN, _ARGUMENTS, _END, _CLOSE)

    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Step[list[Call]]:
        calls = []
        found = yield from reader.expect(self._BEGIN)
        while found == self._BEGIN:
            yield from reader.space()
            yield from reader.accept("functions.")
            tool = yield from read_name(reader, tools)
            if (yield from reader.accept(":")):
                yield from reader.run(_CALL_ID)
            yield from reader.expect(self._ARGUMENTS)
            calls.append(Call.of(tool, (yield from read_value(reader))))
            yield from reader.expect(self._END)
            found = yield from reader.expect(self._BEGIN, self._CLOSE)
        return calls

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], parallel: bool) -> str:
        begin, arguments, end, close = map(writer.marker, self.other_markers)
        call = writer.one_of(
            f"{literal(f'functions.{tool.name}:')} /[0-9]{{1,4}}/ {arguments} "
            + writer.json(tool.arguments_schema())
            for tool in tools
        )
        return f"{writer.marker(self._OPEN)} {repeated(f'{begin} {call} {end}', '', parallel)} {close}"
