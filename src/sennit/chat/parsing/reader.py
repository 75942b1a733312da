"""Reading text that arrives in pieces, as if it were all there.

A step is a generator that yields when it needs more text. It never decides on what has not arrived and never
goes back, so its result is the same for every split of the text, and its time is linear.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
Step: TypeAlias = Generator[None, None, _Result]
Write: TypeAlias = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class MalformedCallError(Exception):
    """What was read is not a tool call."""


class Reader:
    """Keeps what it has read until `drain` takes it."""

    def __init__(self) -> None:
        self._text, self._position = "", 0
        self._read: list[str] = []
        self._is_closed = False
        self.is_cut_off = True  # whether the text ends at a limit, and not where the model ended it

    def feed(self, text: str, *, is_last: bool) -> None:
        self._text, self._position = self._text[self._position :] + text, 0
        self._is_closed = is_last

    def drain(self) -> str:
        text, self._read = self.since(0), []
        return text

    def mark(self) -> int:
        return len(self._read)

    def since(self, mark: int) -> str:
        return "".join(self._read[mark:])

    def peek(self) -> Step[str]:
        """The next character, unread. Empty at the end."""
        while self._position == len(self._text) and not self._is_closed:
            yield
        return self._text[self._position : self._position + 1]

    def character(self) -> Step[str]:
        if not (found := (yield from self.peek())):
            raise MalformedCallError
        self._advance(self._position + 1)
        return found

    def run(self, characters: re.Pattern[str]) -> Step[str]:
        """Read the longest match of a pattern of the form `[...]*`."""
        mark = self.mark()
        while True:
            match = characters.match(self._text, self._position)
            assert match is not None
            self._advance(match.end())
            if self._position < len(self._text) or self._is_closed:
                return self.since(mark)
            yield

    def piece(self, characters: re.Pattern[str]) -> Step[str]:
        """Read as much of a run as has arrived. Empty once the run is over."""
        yield from self.peek()
        match = characters.match(self._text, self._position)
        assert match is not None
        self._advance(match.end())
        return match[0]

    def space(self) -> Step[str]:
        return self.run(_SPACE)

    def sees(self, *options: str) -> Step[str | None]:
        """The first of `options` that comes next, if any does. It is left unread."""
        for option in options:
            while (found := self._text[self._position : self._position + len(option)]) != option:
                if self._is_closed or not option.startswith(found):
                    break
                yield
            else:
                return option
        return None

    def sees_end(self) -> Step[bool]:
        """Whether the model ended its reply here."""
        return not (yield from self.peek()) and not self.is_cut_off

    def accept(self, *options: str) -> Step[str | None]:
        """Read the first of `options` that comes next, if any does."""
        if (found := (yield from self.sees(*options))) is not None:
            self._advance(self._position + len(found))
        return found

    def expect(self, *options: str) -> Step[str]:
        """Read any whitespace, then one of `options`."""
        yield from self.space()
        if (found := (yield from self.accept(*options))) is None:
            raise MalformedCallError
        return found

    def until(self, *markers: str, write: Write | None = None) -> Step[bool]:
        """Read up to the first of `markers`, or else to the end. Returns whether one was found."""
        pattern = re.compile("|".join(map(re.escape, markers))) if markers else None
        while True:
            start, end = self._position, len(self._text)
            if match := pattern and pattern.search(self._text, start):
                end = match.start()
            elif not self._is_closed:
                end = min(map(self._partial_start, markers), default=end)
            self._advance(end)
            if write is not None:
                write(self._text[start:end])
            if match or self._is_closed:
                return bool(match)
            yield

    def _partial_start(self, marker: str) -> int:
        """Where an ending of the text that could grow into `marker` starts."""
        text = self._text
        start = text.find(marker[0], max(self._position, len(text) - len(marker) + 1))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        return len(text) if start < 0 else start

    def _advance(self, end: int) -> None:
        if end > self._position:
            self._read.append(self._text[self._position : end])
            self._position = end
