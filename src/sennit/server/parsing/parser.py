"""One reply's text in, its reasoning, content and tool calls out."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from sennit.server.parsing.reader import Reader, Step
from sennit.server.parsing.syntax import CallBlock, CallScanner, CallSyntax
from sennit.server.parsing.tools import Tool

_LINE_BREAKS = re.compile(r"\n*")


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class ToolCall:
    """A whole call. Its arguments are always a JSON object."""

    index: int
    name: str
    arguments_json_text: str


Event: TypeAlias = Reasoning | Content | ToolCall


@dataclass(frozen=True)
class Thinking:
    """The tags of the thinking that a reply may start with."""

    opener: str
    closer: str
    is_open: bool  # the prompt has opened it already


class _Trimmer:
    """Holds whitespace back until more text follows it."""

    def __init__(self) -> None:
        self.held: list[str] = []
        self.has_started = False

    def push(self, text: str) -> str:
        if not (body := text.rstrip()):
            self.held.append(text)
            return ""
        ready, self.held = "".join([*self.held, body]), [text[len(body) :]]
        self.has_started = True
        return ready


class ReplyParser:
    """Every split of a reply gives the same events, once neighbouring texts are joined."""

    def __init__(self, syntax: CallSyntax, tools: Mapping[str, Tool], thinking: Thinking | None) -> None:
        self._has_tools = bool(tools)
        self._reader = Reader()
        self._thought_scanner = CallScanner(syntax, {} if syntax.bare_openers else tools)
        self._answer_scanner = CallScanner(syntax, tools)
        self._reasoning, self._content = _Trimmer(), _Trimmer()
        self._drafts: list[str | CallBlock] = []  # calls in the thinking, and the whitespace after them
        self._events: list[Event] = []
        self._num_calls = 0
        self._follows_call = False
        self._sink: Callable[[str], None] | None = None  # None while the text's part is in doubt
        self._steps = self._split(thinking)

    def push(self, text: str) -> list[Event]:
        return self._advance(text, is_last=False)

    def finish(self) -> list[Event]:
        """End the reply. What was held as the possible start of a call comes back as text."""
        return self._advance("", is_last=True)

    def _advance(self, text: str, *, is_last: bool) -> list[Event]:
        self._reader.feed(text, is_last=is_last)
        next(self._steps, None)
        if self._sink is not None:
            self._sink(self._reader.drain())
        events, self._events = self._events, []
        return events

    def _split(self, thinking: Thinking | None) -> Step[None]:
        reader = self._reader
        if thinking is not None:
            yield from reader.space()
            if (yield from reader.accept(thinking.opener)) or thinking.is_open:
                reader.drain()
                yield from self._read_thinking(thinking.closer)
        self._sink = self._answer
        yield from reader.until()
        self._sink = None
        self._answer(reader.drain(), is_last=True)
        if not self._follows_call and (rest := "".join(self._content.held)):
            self._events.append(Content(rest))

    def _read_thinking(self, closer: str) -> Step[None]:
        reader = self._reader
        self._sink = self._think
        yield from reader.until(closer)
        self._sink = None
        self._think(reader.drain(), is_last=True)
        yield from reader.accept(closer)
        yield from reader.run(_LINE_BREAKS)
        reader.drain()
        yield from reader.space()
        if (yield from reader.peek()):
            self._dismiss_drafts()
        for draft in self._drafts:  # the reply ends with them, so they were meant
            if isinstance(draft, CallBlock):
                self._emit_calls(draft)

    def _think(self, text: str, *, is_last: bool = False) -> None:
        for piece in self._thought_scanner.push(text, is_last=is_last):
            if isinstance(piece, CallBlock) or (self._drafts and not piece.strip()):
                self._drafts.append(piece)
            else:
                self._dismiss_drafts()
                self._emit_reasoning(piece)

    def _dismiss_drafts(self) -> None:
        self._emit_reasoning("".join(d.text if isinstance(d, CallBlock) else d for d in self._drafts))
        self._drafts.clear()

    def _answer(self, text: str, *, is_last: bool = False) -> None:
        for piece in self._answer_scanner.push(text, is_last=is_last):
            if isinstance(piece, CallBlock):
                self._emit_calls(piece)
            else:
                self._emit_content(piece)

    def _emit_reasoning(self, text: str) -> None:
        if ready := self._reasoning.push(text if self._reasoning.has_started else text.lstrip()):
            self._events.append(Reasoning(ready))

    def _emit_content(self, text: str) -> None:
        is_first = not self._content.has_started
        if ready := self._content.push(text) if self._has_tools else text:
            self._events.append(Content(ready.lstrip() if is_first and self._follows_call else ready))
            self._follows_call = False

    def _emit_calls(self, block: CallBlock) -> None:
        for call in block.calls:
            self._events.append(ToolCall(self._num_calls, call.name, call.arguments))
            self._num_calls += 1
        self._follows_call = True
