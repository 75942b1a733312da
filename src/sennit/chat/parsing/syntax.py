"""What every format of tool calls provides, and the scanner that finds its calls in text."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from sennit.chat.events import CallAbandoned, CallArguments
from sennit.chat.parsing.grammar import GrammarWriter
from sennit.chat.parsing.reader import MalformedCallError, Reader, Step
from sennit.chat.parsing.tools import Tool
from sennit.chat.parsing.values import strict_json

ID_LENGTH = 9  # Mistral's templates take back only ids of nine letters and digits


@dataclass(frozen=True)
class Opening:
    name: str


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    text: str  # that it was read from


@dataclass(frozen=True)
class Header:
    """Markup that says what the text after it is."""

    is_reasoning: bool


Piece: TypeAlias = str | Opening | CallArguments | Call | CallAbandoned | Header


class PastCall(NamedTuple):
    """A call in a history."""

    id: str | None
    name: str
    arguments: dict[str, Any]
    number: int  # as the template counts calls


class Calls:
    """Takes what a syntax reads, one call at a time."""

    def __init__(self, reader: Reader, tools: Mapping[str, Tool]) -> None:
        self.tools = tools
        self.pieces: list[Piece] = []
        self._reader = reader
        self._name = ""
        self._arguments: list[str] = []

    def read_name(self) -> Step[Tool]:
        """Read the name of the next call's tool."""
        return self.name((yield from self._reader.expect(*sorted(self.tools, key=len, reverse=True))))

    def name(self, name: object) -> Tool:
        if not isinstance(name, str) or name not in self.tools:
            raise MalformedCallError
        self._name = name
        return self.tools[name]

    def write(self, text: str) -> None:
        """Add to the arguments. The call is announced with their first piece."""
        if text:
            if not self._arguments:
                self.pieces.append(Opening(self._name))
            self._arguments.append(text)
            self.pieces.append(CallArguments(text))

    def end(self) -> None:
        """The open call stands, whatever follows it."""
        if self._arguments:
            self.pieces.append(Call(self._name, "".join(self._arguments), self._reader.drain()))
            self._arguments = []

    def abandon(self) -> None:
        if self._arguments:
            self.pieces.append(CallAbandoned())
            self._arguments = []

    def header(self, *, is_reasoning: bool) -> None:
        """What was read is neither text nor a call."""
        self._reader.drain()
        self.pieces.append(Header(is_reasoning))


class CallSyntax(ABC):
    openers: tuple[str, ...]  # what starts a block of calls, anywhere in the text
    other_markers: tuple[str, ...] = ()
    bare_openers: tuple[str, ...] = ()  # what starts one only before any other text
    has_headers = False  # so a reply must be scanned even if it can call nothing

    @abstractmethod
    def read(self, reader: Reader, calls: Calls, opener: str | None) -> Step[None]:
        """Read a block from after its `opener`, or from its bare opener. Raises `MalformedCallError`.

        It ends each call but the last, which stands if this returns.
        """

    @abstractmethod
    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> dict[str, str]:
        """For each way to open a block, an expression for the rest of it. A forced call opens in the first."""

    def bare_start(self, tools: Sequence[Tool]) -> str | None:
        """An expression for how a reply starts if it is a call with no opener."""
        return None

    def write(self, calls: Sequence[PastCall]) -> str:
        """For a template that shows no calls: as the model writes them, or else as a JSON array."""
        return f"{self.openers[0]}[{', '.join(map(call_object, calls))}]"

    def call_id(self, call: PastCall) -> str:
        """The id that the template is given, for the call and for its result."""
        return call.id or made_up_id(call)

    def read_closer(self, reader: Reader, closer: str) -> Step[None]:
        """Models leave a block's closer out before the next block, and at the end of the reply."""
        yield from reader.space()
        if not (
            (yield from reader.accept(closer))
            or (yield from reader.sees(*self.openers))
            or (yield from reader.sees_end())
        ):
            raise MalformedCallError


def call_object(call: PastCall) -> str:
    return strict_json({"name": call.name, "arguments": call.arguments})


def made_up_id(call: PastCall) -> str:
    """The same in every turn, so that the prompt's start stays in the cache."""
    return hashlib.sha256(str(call.number).encode()).hexdigest()[:ID_LENGTH]


def more(separator: str, call: str, *, parallel: bool) -> str:
    """An expression for the calls after the first."""
    return f"({separator} {call})*" if parallel else ""


class CallScanner:
    """Cuts text into calls and the text between them."""

    def __init__(self, syntax: CallSyntax, tools: Mapping[str, Tool]) -> None:
        self._syntax = syntax
        self._reader = Reader()
        self._calls = Calls(self._reader, tools)
        self._is_in_block = False
        self._steps = self._scan()

    def push(self, text: str, *, is_last: bool = False, is_cut_off: bool = True) -> list[Piece]:
        self._reader.is_cut_off = is_cut_off
        self._reader.feed(text, is_last=is_last)
        next(self._steps, None)
        if not self._is_in_block:
            self._calls.pieces.append(self._reader.drain())
        pieces, self._calls.pieces = self._calls.pieces, []
        return pieces

    def _scan(self) -> Step[None]:
        reader, syntax, calls = self._reader, self._syntax, self._calls
        openers = syntax.openers if calls.tools or syntax.has_headers else ()
        bare_openers = syntax.bare_openers if calls.tools else ()
        while True:
            yield from reader.space()
            if not (yield from reader.sees(*bare_openers)) and not (yield from reader.until(*openers)):
                return
            calls.pieces.append(reader.drain())
            self._is_in_block = True
            try:
                yield from syntax.read(reader, calls, (yield from reader.accept(*openers)))
            except MalformedCallError:  # what was read is text, and the search goes on from here
                calls.abandon()
                bare_openers = ()
            else:
                calls.end()
            if syntax.has_headers:
                bare_openers = ()
            self._is_in_block = False
