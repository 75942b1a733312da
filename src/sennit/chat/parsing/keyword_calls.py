"""The formats that may write a call as a name and its keywords: Llama's, LFM2's and Gemma's."""

from collections.abc import Callable, Iterable, Sequence

from sennit.chat.parsing.grammar import GrammarWriter
from sennit.chat.parsing.json_calls import bare_object_start, copy_arguments, read_array, read_objects
from sennit.chat.parsing.reader import Reader, Step
from sennit.chat.parsing.syntax import Calls, CallSyntax, PastCall, more
from sennit.chat.parsing.tools import Tool, is_free_text, listed_values
from sennit.chat.parsing.values import BARE_KEY, RAW_QUOTE, copy_members, has_more, strict_json
from sennit.engine.structured import literal

_PYTHON_END = "<|python_end|>"
# What follows thinking is in one lexeme with a call's start, since free text may start with it too.
_GAP = r"/\n{0,2}/"


class LlamaJson(CallSyntax):
    """`{"name": "f", "parameters": {}}`. It reads the Python form too, since one model may write either."""

    openers = ("<|python_tag|>", "<|python_start|>", _PYTHON_END)
    bare_openers = ("{", "[")

    def read(self, reader: Reader, calls: Calls, opener: str | None) -> Step[None]:
        yield from reader.space()
        yield from reader.accept(_PYTHON_END)
        yield from _read_list_or_objects(reader, calls)
        yield from reader.space()
        yield from reader.accept(";", ",", _PYTHON_END)

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> dict[str, str]:
        def call(tool: Tool) -> str:
            name = literal(literal(tool.name))
            head = rf'{_GAP} /\{{("type": ?"function", ?)?"name": ?/ {name} /, ?"parameters": ?/'
            return f'{writer.terminal(head)} {writer.json(tool.arguments_schema())} "}}"'

        first = writer.one_of(map(call, tools))
        others = more('"; "?', first, parallel=parallel)
        return dict.fromkeys(("", "<|python_tag|>"), f"{first} {others}")

    def bare_start(self, tools: Sequence[Tool]) -> str | None:
        names = f"({' | '.join(literal(tool.name) for tool in tools)})"
        return rf"{bare_object_start(tools)} | /\s*\[\s*/ {names} /\s*\(/"


class LlamaPythonic(LlamaJson):
    """`[f(a=1), g()]`"""

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> dict[str, str]:
        calls = _list_grammar(writer, tools, parallel=parallel)
        return {"": calls, "<|python_start|>": f"{calls} {writer.text(_PYTHON_END)}"}


class LiquidPythonic(CallSyntax):
    """`<|tool_call_start|>[f(a=1), g()]<|tool_call_end|>`, or JSON between these if it is asked for."""

    _OPEN, _CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
    openers = (_OPEN,)
    other_markers = (_CLOSE,)

    def read(self, reader: Reader, calls: Calls, opener: str | None) -> Step[None]:
        yield from reader.space()
        yield from _read_list_or_objects(reader, calls)
        yield from self.read_closer(reader, self._CLOSE)

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> dict[str, str]:
        return {self._OPEN: f"{_list_grammar(writer, tools, parallel=parallel)} {writer.text(self._CLOSE)}"}

    def write(self, calls: Sequence[PastCall]) -> str:
        def written(call: PastCall) -> str:
            keywords = (
                f"{key}={strict_json(value) if isinstance(value, str) else repr(value)}"
                for key, value in call.arguments.items()
            )
            return f"{call.name}({', '.join(keywords)})"

        return f"{self._OPEN}[{', '.join(map(written, calls))}]{self._CLOSE}"


class GemmaCalls(CallSyntax):
    """`<|tool_call>call:f{a:<|"|>x<|"|>,b:1}<tool_call|>`"""

    _OPEN, _CLOSE = "<|tool_call>", "<tool_call|>"
    openers = (_OPEN,)
    other_markers = (_CLOSE, RAW_QUOTE)

    def read(self, reader: Reader, calls: Calls, opener: str | None) -> Step[None]:
        yield from reader.expect("call:")
        yield from calls.read_name()
        yield from copy_arguments(reader, calls)
        yield from self.read_closer(reader, self._CLOSE)

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> dict[str, str]:
        def body(tool: Tool) -> str:
            keys = sorted(tool.parameters(), key=str.lower)  # as the template lists them
            keywords = _keywords(writer, tool, keys, ":", ",", lambda key: _gemma_value(writer, tool, key))
            return f"{literal(f'call:{tool.name}{{')} {keywords} {writer.text('}' + self._CLOSE)}"

        call = writer.one_of(map(body, tools))
        return {self._OPEN: f"{call} {more(writer.text(self._OPEN), call, parallel=parallel)}"}


def _read_list_or_objects(reader: Reader, calls: Calls) -> Step[None]:
    if not (yield from reader.accept("[")):
        return (yield from read_objects(reader, calls))
    yield from reader.space()
    if (yield from reader.peek()) == "{":
        return (yield from read_array(reader, calls))
    while True:
        yield from calls.read_name()
        yield from reader.expect("(")
        yield from copy_members(reader, calls.write, "=", ")")
        if not (yield from has_more(reader, "]")):
            return None
        calls.end()


def _list_grammar(writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> str:
    def keywords(tool: Tool) -> str:
        return _keywords(
            writer, tool, tool.parameters(), "=", ", ", lambda key: writer.json(tool.parameter_schema(key))
        )

    rests = {tool.name: keywords(tool) for tool in tools}

    def call(lead: str) -> str:
        """The bracket is in one lexeme with the name, since free text may start with a bracket too."""
        heads = (writer.terminal(f"{lead} {literal(f'{name}(')}") for name in rests)
        return writer.one_of(f'{head} {rest} ")"' for head, rest in zip(heads, rests.values(), strict=True))

    first, later = call(f'{_GAP} "["'), call('", "')
    return f'{first} {more("", later, parallel=parallel)} "]"'


def _keywords(
    writer: GrammarWriter, tool: Tool, keys: Iterable[str], sign: str, comma: str, value: Callable[[str], str]
) -> str:
    is_required, separator, arguments = tool.parameters(), literal(comma), {}
    for key in keys:
        if not key or key != key.strip() or not BARE_KEY.fullmatch(key):
            raise tool.unwritable(key, "with letters, digits and underscores")
        arguments[key] = f"{literal(key + sign)} {value(key)}"
    if arguments and not tool.is_enforced:
        argument = writer.one_of(arguments.values())
        return f"({argument} ({separator} {argument})*)?"
    # From the last parameter back: `later` follows an argument, and `first` follows none.
    first = later = '""'
    for key, argument in reversed(arguments.items()):
        first = writer.rule(f"{argument} {later}" + ("" if is_required[key] else f" | {first}"))
        later = writer.rule(f"({separator} {argument}){'' if is_required[key] else '?'} {later}")
    return first


def _gemma_value(writer: GrammarWriter, tool: Tool, key: str) -> str:
    """In Gemma's quotes where the schema allows that. JSON is always allowed, as llguidance can check it."""
    forms, alternatives = [writer.json(tool.parameter_schema(key))], tool.alternatives(key)
    if any(map(is_free_text, alternatives)):
        forms.append(f"{writer.text(RAW_QUOTE)} {writer.through(RAW_QUOTE)}")
    texts = (value for schema in alternatives for value in listed_values(schema) if isinstance(value, str))
    return writer.one_of([*forms, *(writer.text(RAW_QUOTE + text + RAW_QUOTE) for text in texts)])
