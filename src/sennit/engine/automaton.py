"""A compiled grammar, and bounds on how much all of them grow.

llguidance's copies of a matcher share one lexer, which keeps every state that a mask has visited. Left alone, it
takes hundreds of megabytes, and once it passes a limit it fails every reply for good.
"""

from __future__ import annotations

import resource
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING
from weakref import WeakSet

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(eq=False)
class Lexer:
    """Stands for the lexer that some replies share."""

    start: LLMatcher | None  # never advanced; None once later replies get another lexer
    replies: WeakSet[object] = field(default_factory=WeakSet)
    num_bytes: int = 0  # that it has grown by
    is_too_large: bool = False  # which fails its replies

    def retire(self) -> None:
        self.start = None


class Automaton:
    """The matcher that replies start from. It is for the engine's thread."""

    def __init__(self, start: LLMatcher, build: Callable[[], LLMatcher], growth: Growth) -> None:
        self.growth = growth
        self.lexer = Lexer(start)
        self._build = build

    @property
    def is_built(self) -> bool:
        return self.lexer.start is not None

    def new_matcher(self) -> LLMatcher:
        start = self.lexer.start
        if start is None:
            self.lexer = Lexer(start := self._build())
        return start.deep_copy()


class Growth:
    """The largest lexer is retired beyond `kept_bytes` in all, and fails its replies beyond `max_bytes`."""

    def __init__(self, kept_bytes: int, max_bytes: int) -> None:
        self.max_bytes, self._kept_bytes = max_bytes, kept_bytes
        self._lexers: WeakSet[Lexer] = WeakSet()

    def touched_bytes(self) -> int:
        """New pages of this thread, since llguidance doesn't tell a lexer's size and other threads allocate too."""
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * resource.getpagesize()

    def add(self, lexer: Lexer, num_bytes: int) -> None:
        if num_bytes <= 0:
            return
        lexer.num_bytes += num_bytes
        self._lexers.add(lexer)
        kept = [each for each in self._lexers if each.start is not None]
        if largest := _largest_beyond(self._kept_bytes, kept):
            largest.retire()
        living = [
            each
            for each in self._lexers
            if each.start is not None or (each.replies and not each.is_too_large)
        ]
        if largest := _largest_beyond(self.max_bytes, living):
            largest.retire()
            largest.is_too_large = True


def _largest_beyond(max_bytes: int, lexers: list[Lexer]) -> Lexer | None:
    size = attrgetter("num_bytes")
    return max(lexers, key=size) if sum(map(size, lexers)) > max_bytes else None
