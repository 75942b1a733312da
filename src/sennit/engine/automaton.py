"""A compiled grammar, and a bound on how much of their growth all of them keep.

llguidance's copies of a matcher share one lexer, which keeps every state that a mask has visited. Left alone, it
takes hundreds of megabytes, and once it passes a limit it fails every reply for good.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, finalize

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Automaton:
    """The matcher that replies start from. It is for the engine's thread."""

    def __init__(self, start: LLMatcher, build: Callable[[], LLMatcher], growth: Growth) -> None:
        self.growth = growth
        self.generation = 0  # of its lexer
        self._start: LLMatcher | None = start  # never advanced
        self._build = build

    @property
    def is_built(self) -> bool:
        return self._start is not None

    def new_matcher(self) -> LLMatcher:
        if self._start is None:
            self._start = self._build()
        return self._start.deep_copy()

    def retire(self) -> None:
        """Later replies get a new lexer. This one is freed with the last reply that has it."""
        self._start = None
        self.generation += 1
        self.growth.num_bytes.pop(self, None)


class Growth:
    """Beyond `max_bytes` in all, the lexer that has grown most is retired."""

    def __init__(self, max_bytes: int) -> None:
        self.num_bytes: WeakKeyDictionary[Automaton, int] = WeakKeyDictionary()
        self._max_bytes = max_bytes
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)  # kept, since descriptors may run out later
        finalize(self, os.close, self._statm)

    def resident_bytes(self) -> int:
        """Of the process, because llguidance doesn't tell a lexer's size."""
        return int(os.pread(self._statm, 100, 0).split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def add(self, automaton: Automaton, num_bytes: int) -> None:
        if num_bytes <= 0:
            return
        grown = self.num_bytes
        grown[automaton] = grown.get(automaton, 0) + num_bytes
        if sum(grown.values()) > self._max_bytes:
            max(grown.items(), key=lambda item: item[1])[0].retire()
