"""Llama's calls, which need no marker: JSON objects, or a Python list of calls."""

import re
from collections.abc import Mapping, Sequence

from sennit.engine.structured import literal
from sennit.errors import InvalidArgumentError
from sennit.server.parsing.grammar import GrammarWriter
from sennit.server.parsing.json_calls import object_grammar, read_objects
from sennit.server.parsing.reader import MalformedCallError, Reader, Step
from sennit.server.parsing.syntax import Call, CallSyntax, read_name, repeated
from sennit.server.parsing.tools import Tool
from sennit.server.parsing.values import read_value

_KEYWORD = re.compile(r"[\w$@.-]*")
_END = "<|python_end|>"


class LlamaJson(CallSyntax):
    """`{"name": "f", "parameters": {}}`. It reads the Python form too, since one model may write either."""

    openers = ("<|python_tag|>", "<|python_start|>", _END)
    bare_openers = ("{", "[")

    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Step[list[Call]]:
        yield from reader.space()
        yield from reader.accept(_END)
        if (yield from reader.accept("[")):
            calls = yield from _read_list(reader, tools)
        else:
            calls = yield from read_objects(reader, tools)
        yield from reader.space()
        yield from reader.accept(";", ",", _END)
        return calls

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], parallel: bool) -> str:
        return repeated(object_grammar(writer, tools, "parameters"), '"; "?', parallel)


class LlamaPythonic(LlamaJson):
    """`[f(a=1), g()]`"""

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], parallel: bool) -> str:
        call = writer.one_of(f'{literal(tool.name + "(")} {_keywords(writer, tool)} ")"' for tool in tools)
        calls = repeated(call, '", "', parallel)
        return f'"[" {calls} "]"'


def _read_list(reader: Reader, tools: Mapping[str, Tool]) -> Step[list[Call]]:
    calls: list[Call] = []
    while not calls or (yield from _has_more(reader, "]")):
        tool = yield from read_name(reader, tools)
        yield from reader.expect("(")
        yield from reader.space()
        arguments = {}
        has_more = not (yield from reader.accept(")"))
        while has_more:
            if not (key := (yield from reader.run(_KEYWORD))):
                raise MalformedCallError
            yield from reader.expect("=")
            arguments[key] = yield from read_value(reader)
            has_more = yield from _has_more(reader, ")")
        calls.append(Call.of(tool, arguments))
    return calls


def _has_more(reader: Reader, closer: str) -> Step[bool]:
    """Read what follows an item of a list, which may end in a comma."""
    if (yield from reader.expect(",", closer)) == closer:
        return False
    yield from reader.space()
    return not (yield from reader.accept(closer))


def _keywords(writer: GrammarWriter, tool: Tool) -> str:
    """The parameters from the last one back: `later` follows an argument, and `first` follows none."""
    first = later = '""'
    for key, is_required in reversed(tool.parameters().items()):
        if not key or not _KEYWORD.fullmatch(key):
            raise InvalidArgumentError(
                f"the tool {tool.name!r:.60} has the parameter {key!r:.60}, which this model's call format "
                "can't write; name it with letters, digits and underscores",
                "tools",
            )
        argument = f"{literal(key + '=')} {writer.json(tool.parameter_schema(key))}"
        first = writer.rule(f"{argument} {later}" + ("" if is_required else f" | {first}"))
        later = writer.rule(f'(", " {argument}){"" if is_required else "?"} {later}')
    return first
