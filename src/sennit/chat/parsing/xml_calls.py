"""Qwen's and GLM's XML calls. A value is bare text, so only the tool's schema can tell 7 from "7"."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from sennit.chat.parsing.grammar import GrammarWriter
from sennit.chat.parsing.reader import MalformedCallError, Reader, Step, Write
from sennit.chat.parsing.syntax import Calls, CallSyntax, more
from sennit.chat.parsing.tools import Tool, allowed_types, is_free_text, listed_values
from sennit.chat.parsing.values import WORDS, ObjectWriter, parse_value, strict_json, string_body

_KEY = re.compile(r"[^<>\n]*")
_NAME = re.compile(r"[\w.-]*>?")
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class _XmlCalls(CallSyntax):
    _FUNCTION: str  # before the tool's name
    _FUNCTION_END: str
    _NEXT: str  # what follows the end of a function, unless the reply ends
    _KEY_START: str
    _KEY_END: tuple[str, ...]  # the tags between a key and its value
    _VALUE_END: str
    _PADDING: str  # on both sides of a value
    _gap: str  # between tags

    def _read_arguments(self, reader: Reader, calls: Calls, tool: Tool) -> Step[None]:
        """Up to and including the end of the function."""
        members, missing = ObjectWriter(calls.write), dict.fromkeys(tool.properties)
        yield from reader.space()
        while (yield from reader.accept(self._KEY_START)):
            key = (yield from reader.run(_KEY)).strip()
            for tag in self._KEY_END:
                yield from reader.expect(tag)
            missing.pop(key, None)
            value = _Value(members, tool, key, self._PADDING)
            is_over = yield from self._read_text(reader, value.add, missing)
            value.close()
            if is_over:
                break
        else:
            if not (yield from reader.accept(self._FUNCTION_END)) and not (yield from reader.sees(_CLOSE)):
                raise MalformedCallError
        members.close()

    def _read_text(self, reader: Reader, write: Write, missing: Collection[str]) -> Step[bool]:
        """Read a value, and return whether the function ended with it.

        A tag ends a value only if what should follow that tag does. A call that the value quotes is text.
        """
        tags = (self._VALUE_END, self._KEY_START, self._FUNCTION, self._FUNCTION_END)
        after_value = (self._KEY_START, self._FUNCTION_END, _CLOSE)
        num_quoted = 0
        while (yield from reader.until(*tags, write=write)):
            # Models leave out a value's closing tag, before another of the tool's parameters or at the end.
            next_keys = (f"{self._KEY_START}{key}{self._KEY_END[0]}" for key in missing)
            is_key = not num_quoted and (yield from reader.sees(self._KEY_START))
            if is_key and (yield from reader.sees(*next_keys)):
                return False
            mark = reader.mark()
            tag = yield from reader.accept(*tags)
            if tag == self._FUNCTION:
                yield from reader.run(_NAME)
            yield from reader.space()
            if tag == self._FUNCTION:
                num_quoted += bool((yield from reader.sees(self._KEY_START, "</function>")))
            elif num_quoted:
                num_quoted -= tag == self._FUNCTION_END
            elif tag == self._VALUE_END and (yield from reader.sees(*after_value)):
                return False
            elif tag == self._FUNCTION_END and (
                (yield from reader.sees(self._NEXT)) or (yield from reader.sees_end())
            ):
                return True
            write(reader.since(mark))
        raise MalformedCallError

    def _arguments_grammar(self, writer: GrammarWriter, tool: Tool) -> str:
        parameters = {key: self._parameter_grammar(writer, tool, key) for key in tool.parameters()}
        if parameters and not tool.is_enforced:
            return f"{writer.one_of(parameters.values())}*"
        return " ".join(
            parameters[key] + ("" if needed else "?") for key, needed in tool.parameters().items()
        )

    def _parameter_grammar(self, writer: GrammarWriter, tool: Tool, key: str) -> str:
        if not _KEY.fullmatch(key):
            raise tool.unwritable(key, "without angle brackets or line breaks")
        alternatives, ending = tool.alternatives(key), self._PADDING + self._VALUE_END
        if any(map(is_free_text, alternatives)):
            value = writer.through(self._VALUE_END)
        elif alternatives and all(map(listed_values, alternatives)):
            values = (value for schema in alternatives for value in listed_values(schema))
            texts = (value if isinstance(value, str) else strict_json(value) for value in values)
            value = writer.one_of(writer.text(text + ending) for text in texts)
        else:  # a string with a pattern, a format or a length is quoted, which lets llguidance enforce those
            value = f"{writer.json(tool.parameter_schema(key))} {writer.text(ending)}"
        head = writer.text(self._KEY_START + key + self._gap.join(self._KEY_END) + self._PADDING)
        return writer.rule(f"{head} {value} {writer.text(self._gap)}")


class QwenXml(_XmlCalls):
    """`<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`. The outer tags are optional."""

    _FUNCTION, _FUNCTION_END, _NEXT = "<function=", "</function>", _CLOSE
    _KEY_START, _KEY_END, _VALUE_END = "<parameter=", (">",), "</parameter>"
    _PADDING = _gap = "\n"
    openers = (_OPEN, _FUNCTION)
    other_markers = (_CLOSE, _VALUE_END)

    def read(self, reader: Reader, calls: Calls, opener: str | None) -> Step[None]:
        if opener == _OPEN:
            yield from reader.expect(self._FUNCTION)
        tool = yield from calls.read_name()
        yield from reader.expect(">")
        yield from self._read_arguments(reader, calls, tool)
        yield from self.read_closer(reader, _CLOSE)

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> dict[str, str]:
        def function(tool: Tool) -> str:
            head, tail = writer.text(f"{tool.name}>\n"), writer.text(f"{self._FUNCTION_END}\n{_CLOSE}")
            return f"{head} {self._arguments_grammar(writer, tool)} {tail}"

        call = writer.one_of(map(function, tools))
        others = more(writer.text(f"\n{_OPEN}\n{self._FUNCTION}"), call, parallel=parallel)
        lead = writer.text(f"\n{self._FUNCTION}")
        return {_OPEN: f"{lead} {call} {others}", self._FUNCTION: f"{call} {others}"}


class GlmXml(_XmlCalls):
    """`<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`"""

    _FUNCTION, _FUNCTION_END, _NEXT = _OPEN, _CLOSE, _OPEN
    _KEY_START, _KEY_END, _VALUE_END = "<arg_key>", ("</arg_key>", "<arg_value>"), "</arg_value>"
    _PADDING = ""
    openers = (_OPEN,)
    other_markers = (_CLOSE, _KEY_START, *_KEY_END, _VALUE_END)

    def __init__(self, gap: str) -> None:
        self._gap = gap

    def read(self, reader: Reader, calls: Calls, opener: str | None) -> Step[None]:
        yield from self._read_arguments(reader, calls, (yield from calls.read_name()))

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> dict[str, str]:
        call = writer.one_of(
            f"{writer.text(tool.name + self._gap)} {self._arguments_grammar(writer, tool)} {writer.text(_CLOSE)}"
            for tool in tools
        )
        return {_OPEN: f"{call} {more(writer.text(self._gap + _OPEN), call, parallel=parallel)}"}


class _Value:
    """One argument. What can only be a string is passed on as it comes, and anything else once it is whole."""

    def __init__(self, members: ObjectWriter, tool: Tool, key: str, padding: str) -> None:
        self._members, self._key, self._padding = members, key, padding
        self._alternatives, self._is_required = tool.alternatives(key), key in tool.required
        self._types = {kind for schema in self._alternatives for kind in allowed_types(schema)}
        self._is_text = any(map(is_free_text, self._alternatives))
        self._is_streamed = self._is_text and self._types == {str}
        self._held: list[str] = []
        self._has_started = False
        if self._is_streamed:
            members.key(key)
            members.write('"')

    def add(self, text: str) -> None:
        if not text:
            return
        self._held.append(text if self._has_started else text.removeprefix(self._padding))
        self._has_started = True
        if self._is_streamed:
            text = "".join(self._held)
            ready = text.removesuffix(self._padding)
            self._members.write(string_body(ready))
            self._held = [text[len(ready) :]]

    def close(self) -> None:
        if self._is_streamed:
            return self._members.write('"')
        text = "".join(self._held).removesuffix(self._padding)
        if not text.strip() and self._types and not self._is_text and not self._lists(text):
            # The model had no value to give.
            if not (self._is_required and type(None) in self._types):
                return None
            text = "null"
        self._members.key(self._key)
        return self._members.write(strict_json(self._typed(text)))

    def _lists(self, text: str) -> bool:
        return any(text in listed_values(schema) for schema in self._alternatives)

    def _typed(self, text: str) -> Any:
        """The value that `text` spells, if the schema allows its type. Otherwise the text."""
        if self._lists(text):
            return text
        try:
            value = parse_value(text)
            if self._is_text and text.strip() not in WORDS:
                json.loads(text)  # where any text is allowed, only JSON is anything else
        except (MalformedCallError, ValueError):
            return text
        is_quoted_text = self._is_text and isinstance(value, str)
        return value if type(value) in self._types and not is_quoted_text else text
