"""One reply's text in, its reasoning, content and tool calls out."""

import re
import secrets
import string
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from sennit.chat.events import CallAbandoned, CallArguments, CallStart, Content, Event, Reasoning, ToolCall
from sennit.chat.parsing.reader import Reader, Step, Write
from sennit.chat.parsing.syntax import ID_LENGTH, Call, CallScanner, CallSyntax, Header, Opening, Piece
from sennit.chat.parsing.tools import Tool
from sennit.engine.outputs import Delta

_LINE_BREAKS = re.compile(r"\n*")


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
    """Every split of a reply gives the same events, once neighbouring texts are joined.

    Without `parallel`, calls after the first are dropped. With `counts_drafts`, calls in the thinking count if
    the reply ends with them.
    """

    def __init__(
        self,
        syntax: CallSyntax,
        tools: Mapping[str, Tool],
        thinking: Thinking | None,
        *,
        parallel: bool,
        counts_drafts: bool,
    ) -> None:
        self.num_calls = 0
        self._has_tools, self._parallel = bool(tools), parallel
        self._reader = Reader()
        self._thought_scanner = CallScanner(
            syntax, tools if counts_drafts and not syntax.bare_openers else {}
        )
        self._answer_scanner = CallScanner(syntax, tools)
        self._reasoning, self._content = _Trimmer(), _Trimmer()
        self._drafts: list[str | Call] = []  # calls in the thinking, and the whitespace after them
        self._events: list[Event] = []
        self._call_id = ""
        self._follows_call = False
        self._is_reasoning = False  # as the latest header says
        self._sink: Write | None = None  # None while the text's part is in doubt
        self._steps = self._split(thinking)

    def read(self, delta: Delta) -> list[Event]:
        """Push a delta's text, and finish if it is the last."""
        is_last = delta.finish_reason is not None
        return self._advance(delta.text, is_last=is_last, is_cut_off=delta.finish_reason != "stop")

    def push(self, text: str) -> list[Event]:
        return self._advance(text, is_last=False, is_cut_off=True)

    def finish(self, *, is_cut_off: bool = True) -> list[Event]:
        """End the reply. What was held as the possible start of a call comes back as text."""
        return self._advance("", is_last=True, is_cut_off=is_cut_off)

    def _advance(self, text: str, *, is_last: bool, is_cut_off: bool) -> list[Event]:
        self._reader.is_cut_off = is_cut_off
        self._reader.feed(text, is_last=is_last)
        next(self._steps, None)
        if self._sink is not None:
            self._sink(self._reader.drain())
        events, self._events = self._events, []
        return _with_arguments_joined(events)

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
            if isinstance(draft, Call):
                for piece in (Opening(draft.name), CallArguments(draft.arguments), draft):
                    self._emit(piece)

    def _think(self, text: str, *, is_last: bool = False) -> None:
        for piece in self._thought_scanner.push(text, is_last=is_last):
            if isinstance(piece, Call) or (isinstance(piece, str) and self._drafts and not piece.strip()):
                self._drafts.append(piece)
            elif isinstance(piece, str):
                self._dismiss_drafts()
                self._emit_reasoning(piece)

    def _dismiss_drafts(self) -> None:
        self._emit_reasoning("".join(d.text if isinstance(d, Call) else d for d in self._drafts))
        self._drafts.clear()

    def _answer(self, text: str, *, is_last: bool = False) -> None:
        for piece in self._answer_scanner.push(text, is_last=is_last, is_cut_off=self._reader.is_cut_off):
            self._emit(piece)

    def _emit(self, piece: Piece) -> None:
        if isinstance(piece, str):
            (self._emit_reasoning if self._is_reasoning else self._emit_content)(piece)
        elif isinstance(piece, Header):
            self._is_reasoning = piece.is_reasoning
        elif self._parallel or not self.num_calls:
            self._emit_call(piece)
        elif isinstance(piece, Call):
            self._follows_call = True

    def _emit_reasoning(self, text: str) -> None:
        if ready := self._reasoning.push(text if self._reasoning.has_started else text.lstrip()):
            self._events.append(Reasoning(ready))

    def _emit_content(self, text: str) -> None:
        is_first = not self._content.has_started
        if ready := self._content.push(text) if self._has_tools else text:
            self._events.append(Content(ready.lstrip() if is_first and self._follows_call else ready))
            self._follows_call = False

    def _emit_call(self, piece: Opening | CallArguments | Call | CallAbandoned) -> None:
        if isinstance(piece, Opening):
            alphabet = string.ascii_letters + string.digits
            self._call_id = "".join(secrets.choice(alphabet) for _ in range(ID_LENGTH))
            self._events.append(CallStart(self._call_id, piece.name))
        elif isinstance(piece, Call):
            self._events.append(ToolCall(self.num_calls, self._call_id, piece.name, piece.arguments))
            self.num_calls += 1
            self._follows_call = True
        else:
            self._events.append(piece)


def _with_arguments_joined(events: list[Event]) -> list[Event]:
    joined: list[Event] = []
    for kind, run in groupby(events, type):
        if kind is CallArguments:
            joined.append(CallArguments("".join(x.text for x in run if isinstance(x, CallArguments))))
        else:
            joined += run
    return joined
