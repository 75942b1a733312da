"""The formats in which a call's arguments are one JSON object."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from sennit.chat.parsing.grammar import ANYTHING, GrammarWriter
from sennit.chat.parsing.reader import MalformedCallError, Reader, Step
from sennit.chat.parsing.syntax import ID_LENGTH, Calls, CallSyntax, PastCall, call_object, made_up_id, more
from sennit.chat.parsing.tools import Tool
from sennit.chat.parsing.values import (
    accept_closer,
    copy_members,
    has_more,
    parse_value,
    read_key,
    read_value,
    strict_json,
)
from sennit.engine.structured import literal

_CALL_ID = re.compile(r"[\w-]*")
_MISTRAL_ID = re.compile(f"[a-zA-Z0-9]{{{ID_LENGTH}}}")
_ARGUMENTS_KEYS = ("arguments", "parameters")


def copy_arguments(reader: Reader, calls: Calls) -> Step[None]:
    yield from reader.expect("{")
    yield from copy_members(reader, calls.write, ":", "}")


def read_objects(reader: Reader, calls: Calls, closer: str | None = None) -> Step[None]:
    """Read `{"name": ..., "arguments": ...}`, or an array of those."""
    if (yield from reader.expect("{", "[")) == "{":
        yield from _read_object(reader, calls, closer)
    else:
        yield from read_array(reader, calls)


def read_array(reader: Reader, calls: Calls) -> Step[None]:
    """From after its bracket."""
    while True:
        yield from reader.expect("{")
        yield from _read_object(reader, calls, None)
        if not (yield from has_more(reader, "]")):
            return
        calls.end()


def object_grammar(writer: GrammarWriter, tools: Sequence[Tool]) -> str:
    def call(tool: Tool) -> str:
        head = literal(f'{{"name": {literal(tool.name)}, "arguments": ')
        return f'{head} {writer.json(tool.arguments_schema())} "}}"'

    return writer.one_of(map(call, tools))


def bare_object_start(tools: Sequence[Tool]) -> str:
    """An expression for the start of any text that `read_objects` might take for a call."""
    names = " | ".join(literal(tool.name) for tool in tools)
    return rf"""/\s*(\[\s*)?\{{/ {ANYTHING} /name["']?\s*:\s*["']+/ ({names}) /["']/"""


def _read_object(reader: Reader, calls: Calls, closer: str | None) -> Step[None]:
    """From after its brace. Once the arguments are whole, `closer` may stand for the last brace."""
    fields: dict[str, Any] = {}
    is_copied = False
    is_open = not (yield from accept_closer(reader, "}"))
    while is_open:
        key = yield from read_key(reader, ":")
        yield from reader.space()
        if is_copied and key in ("name", *_ARGUMENTS_KEYS):
            raise MalformedCallError
        if key in _ARGUMENTS_KEYS and "name" in fields and (yield from reader.peek()) == "{":
            calls.name(fields["name"])
            yield from copy_arguments(reader, calls)
            yield from reader.space()
            if closer is not None and (yield from reader.sees(closer)):
                return
            is_copied = True
        else:
            fields[key] = yield from read_value(reader)
        is_open = yield from has_more(reader, "}")
    if not is_copied:
        _write_fields(calls, fields)
    elif not fields.keys().isdisjoint(calls.name(fields["name"]).properties.keys() - {"name", "id", "type"}):
        raise MalformedCallError  # a brace too many has pushed some arguments out of their object


def _write_fields(calls: Calls, fields: dict[str, Any]) -> None:
    """A call whose arguments came before its name, in a string or not at all, or one in OpenAI's wrapper."""
    if isinstance(fields.get("function"), dict):
        fields = fields["function"]
    calls.name(fields.get("name"))
    # With other keys, an object that has no arguments has put them somewhere else.
    arguments = next((fields[key] for key in _ARGUMENTS_KEYS if fields.get(key) is not None), None)
    if arguments is None and fields.keys() <= {"name", "id", "type", *_ARGUMENTS_KEYS}:
        arguments = {}
    if not isinstance(arguments := parse_value(arguments) if isinstance(arguments, str) else arguments, dict):
        raise MalformedCallError
    calls.write(strict_json(arguments))


class JsonInTags(CallSyntax):
    """`<tool_call>{"name": "f", "arguments": {}}</tool_call>`"""

    openers = ("<tool_call>",)
    other_markers = ("</tool_call>",)

    def read(self, reader: Reader, calls: Calls, opener: str | None) -> Step[None]:
        yield from read_objects(reader, calls, "</tool_call>")
        yield from accept_closer(reader, "}")  # one too many
        yield from self.read_closer(reader, "</tool_call>")

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> dict[str, str]:
        closer, separator = writer.text("\n</tool_call>"), writer.text("\n<tool_call>")
        call = writer.rule(rf'"\n" {object_grammar(writer, tools)} {closer}')
        return {"<tool_call>": f"{call} {more(separator, call, parallel=parallel)}"}

    def write(self, calls: Sequence[PastCall]) -> str:
        return "\n".join(f"<tool_call>\n{call_object(call)}\n</tool_call>" for call in calls)


class PromptedJson(JsonInTags):
    """What a model writes that was only told of the tags. It may start its reply with none, or with a fence."""

    _FENCES = ("```json", "```tool_call", "```")
    bare_openers = ("{", "[", "```")

    def read(self, reader: Reader, calls: Calls, opener: str | None) -> Step[None]:
        if opener is not None:
            return (yield from super().read(reader, calls, opener))
        is_fenced = yield from reader.accept(*self._FENCES)
        yield from read_objects(reader, calls)
        yield from accept_closer(reader, "```" if is_fenced else "</tool_call>")
        return None

    def bare_start(self, tools: Sequence[Tool]) -> str | None:
        return rf"/\s*(```\w*)?/ {bare_object_start(tools)}"


class JsonArray(CallSyntax):
    """`<|tool_call|>[{"name": "f", "arguments": {}}]`, after any of `openers`."""

    def __init__(self, *openers: str, closer: str = "") -> None:
        self.openers, self._closer = openers, closer
        self.other_markers = (closer,) if closer else ()

    def read(self, reader: Reader, calls: Calls, opener: str | None) -> Step[None]:
        yield from read_objects(reader, calls)
        if self._closer:
            yield from self.read_closer(reader, self._closer)
        elif opener == "<tool_call>":  # a model that borrows this tag may close it too
            yield from accept_closer(reader, "</tool_call>")

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> dict[str, str]:
        call = object_grammar(writer, tools)
        others = more('", "', call, parallel=parallel)
        return dict.fromkeys(self.openers, f'" "? "[" {call} {others} {writer.text("]" + self._closer)}')

    def write(self, calls: Sequence[PastCall]) -> str:
        return super().write(calls) + self._closer


class _Mistral(CallSyntax):
    openers: tuple[str, ...] = ("[TOOL_CALLS]",)

    def call_id(self, call: PastCall) -> str:
        return call.id if call.id and _MISTRAL_ID.fullmatch(call.id) else made_up_id(call)


class MistralArray(JsonArray, _Mistral):
    """`[TOOL_CALLS][{"name": "f", "arguments": {}}]`"""

    def __init__(self) -> None:
        super().__init__("[TOOL_CALLS]")


class MistralArgs(_Mistral):
    """`[TOOL_CALLS]f[ARGS]{}`, with `[CALL_ID]id` before `[ARGS]` in some templates."""

    other_markers = ("[CALL_ID]", "[ARGS]")

    def __init__(self, *, has_ids: bool) -> None:
        self._has_ids = has_ids

    def read(self, reader: Reader, calls: Calls, opener: str | None) -> Step[None]:
        yield from calls.read_name()
        if (yield from reader.accept("[CALL_ID]")):
            yield from reader.run(_CALL_ID)
        yield from reader.expect("[ARGS]")
        yield from copy_arguments(reader, calls)

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> dict[str, str]:
        call_id = f"({writer.text('[CALL_ID]')} /{_MISTRAL_ID.pattern}/)? " if self._has_ids else ""
        middle = call_id + writer.text("[ARGS]")
        call = writer.one_of(
            f"{literal(tool.name)} {middle} {writer.json(tool.arguments_schema())}" for tool in tools
        )
        return {"[TOOL_CALLS]": f"{call} {more(writer.text('[TOOL_CALLS]'), call, parallel=parallel)}"}


class _Sections(CallSyntax):
    """One section holds all the calls. Its `other_markers` begin, divide and end a call, and close it."""

    def read(self, reader: Reader, calls: Calls, opener: str | None) -> Step[None]:
        begin, _, end, close = self.other_markers
        while True:
            yield from reader.expect(begin)
            yield from reader.space()
            yield from self._read_call(reader, calls)
            yield from reader.expect(end)
            yield from reader.space()
            if not (yield from reader.sees(begin)):
                return (yield from self.read_closer(reader, close))
            calls.end()

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> dict[str, str]:
        begin, _, end, close = map(writer.text, self.other_markers)
        call = writer.rule(f"{begin} {writer.one_of(self._call_grammar(writer, x) for x in tools)} {end}")
        others = more(r'"\n"?', call, parallel=parallel)
        return {self.openers[0]: f"{call} {others} {close}"}

    @abstractmethod
    def _read_call(self, reader: Reader, calls: Calls) -> Step[None]: ...

    @abstractmethod
    def _call_grammar(self, writer: GrammarWriter, tool: Tool) -> str: ...


class KimiSections(_Sections):
    """`<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}<|tool_call_end|>`"""

    _DIVIDER = "<|tool_call_argument_begin|>"
    openers = ("<|tool_calls_section_begin|>",)
    other_markers = ("<|tool_call_begin|>", _DIVIDER, "<|tool_call_end|>", "<|tool_calls_section_end|>")

    def call_id(self, call: PastCall) -> str:
        """The model links a result to its call by this, and imitates any other id that it is shown."""
        return f"functions.{call.name}:{call.number}"

    def _read_call(self, reader: Reader, calls: Calls) -> Step[None]:
        yield from reader.accept("functions.")
        yield from calls.read_name()
        if (yield from reader.accept(":")):
            yield from reader.run(_CALL_ID)
        yield from reader.expect(self._DIVIDER)
        yield from copy_arguments(reader, calls)

    def _call_grammar(self, writer: GrammarWriter, tool: Tool) -> str:
        head = f"{literal(f'functions.{tool.name}:')} /[0-9]{{1,4}}/ {writer.text(self._DIVIDER)}"
        return f"{head} {writer.json(tool.arguments_schema())}"


def _deepseek_marker(words: str) -> str:
    """These have full-width bars, and SentencePiece's sign for a space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


class DeepSeekSections(_Sections):
    """`f<|tool sep|>{}` since V3.1. Before, `function<|tool sep|>f` and the arguments in a code fence."""

    openers = (_deepseek_marker("tool calls begin"),)
    other_markers = tuple(
        _deepseek_marker(f"tool {x}") for x in ("call begin", "sep", "call end", "calls end")
    )
    _DIVIDER = other_markers[1]

    def __init__(self, *, is_fenced: bool) -> None:
        self._is_fenced = is_fenced

    def write(self, calls: Sequence[PastCall]) -> str:
        begin, _, end, close = self.other_markers
        texts = (strict_json(call.arguments).join(self._around(call.name)) for call in calls)
        separator = "\n" if self._is_fenced else ""
        return self.openers[0] + separator.join(begin + text + end for text in texts) + close

    def _around(self, name: str) -> tuple[str, str]:
        """What comes before and after the arguments."""
        if self._is_fenced:
            return f"function{self._DIVIDER}{name}\n```json\n", "\n```"
        return name + self._DIVIDER, ""

    def _read_call(self, reader: Reader, calls: Calls) -> Step[None]:
        is_fenced = yield from reader.accept(f"function{self._DIVIDER}")
        yield from calls.read_name()
        yield from reader.expect(*(("```json", "```") if is_fenced else (self._DIVIDER,)))
        yield from copy_arguments(reader, calls)
        yield from accept_closer(reader, "```")

    def _call_grammar(self, writer: GrammarWriter, tool: Tool) -> str:
        before, after = map(writer.text, self._around(tool.name))
        return f"{before} {writer.json(tool.arguments_schema())} {after}"
