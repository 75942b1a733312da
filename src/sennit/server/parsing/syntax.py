"""What every format of tool calls provides, and the scanner that finds its calls in text."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sennit.server.parsing.grammar import GrammarWriter
from sennit.server.parsing.reader import MalformedCallError, Reader, Step
from sennit.server.parsing.tools import Tool
from sennit.server.parsing.values import strict_json


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str

    @classmethod
    def of(cls, tool: Tool, arguments: Any) -> "Call":
        if not isinstance(arguments, dict):
            raise MalformedCallError
        return cls(tool.name, strict_json(arguments))


@dataclass(frozen=True)
class CallBlock:
    """Calls, with the text that they were read from."""

    text: str
    calls: list[Call]


class CallSyntax(ABC):
    openers: tuple[str, ...]  # what starts a block of calls, anywhere in the text
    other_markers: tuple[str, ...] = ()
    bare_openers: tuple[str, ...] = ()  # characters that start one only before any other text

    @abstractmethod
    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Step[list[Call]]:
        """Read a block from after its opener, or from its bare opener. Raises `MalformedCallError`."""

    @abstractmethod
    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], parallel: bool) -> str:
        """An expression for one call, or with `parallel` for one or more."""


def read_name(reader: Reader, tools: Mapping[str, Tool]) -> Step[Tool]:
    return tools[(yield from reader.expect(*sorted(tools, key=len, reverse=True)))]


def repeated(call: str, separator: str, parallel: bool) -> str:
    return f"{call} ({separator} {call})*" if parallel else call


class CallScanner:
    """Cuts text into blocks of calls and the text between them. Joined, these are the whole of it."""

    def __init__(self, syntax: CallSyntax, tools: Mapping[str, Tool]) -> None:
        self._syntax, self._tools = syntax, tools
        self._reader = Reader()
        self._pieces: list[str | CallBlock] = []
        self._is_in_block = False
        self._steps = self._scan()

    def push(self, text: str, *, is_last: bool = False) -> list[str | CallBlock]:
        self._reader.feed(text, is_last=is_last)
        next(self._steps, None)
        if not self._is_in_block:
            self._pieces.append(self._reader.drain())
        pieces, self._pieces = self._pieces, []
        return pieces

    def _scan(self) -> Step[None]:
        reader, syntax = self._reader, self._syntax
        openers = syntax.openers if self._tools else ()
        may_be_bare = bool(self._tools)
        while True:
            yield from reader.space()
            is_bare = may_be_bare and (yield from reader.peek()) in syntax.bare_openers
            if not is_bare and not (yield from reader.until(*openers)):
                return
            self._pieces.append(reader.drain())
            self._is_in_block = True
            yield from reader.accept(*openers)
            try:
                calls = yield from syntax.read(reader, self._tools)
            except MalformedCallError:  # what was read is text, and the search goes on from here
                may_be_bare = False
            else:
                self._pieces.append(CallBlock(reader.drain(), calls))
            self._is_in_block = False
