"""A compiled grammar, and a bound on how much all of them grow with use.

llguidance's copies of a matcher share one lexer, which keeps every state that a mask has visited. Left alone, it
takes hundreds of megabytes, and then fails every reply for good. Building it anew changes no mask.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Automaton:
    """Gives each reply a matcher, and may take them all back. It is for the engine's thread."""

    def __init__(self, start: LLMatcher, build: Callable[[], LLMatcher], growth: Growth) -> None:
        self.matchers: WeakKeyDictionary[object, LLMatcher] = WeakKeyDictionary()  # by reply
        self.growth = growth
        self._start: LLMatcher | None = start  # never advanced
        self._build = build

    @property
    def is_built(self) -> bool:
        return self._start is not None

    def new_matcher(self) -> LLMatcher:
        if self._start is None:
            self._start = self._build()
        return self._start.deep_copy()

    def forget(self) -> None:
        """Frees the lexer. Each reply must replay its tokens on a new matcher."""
        self._start = None
        self.matchers.clear()
        self.growth.num_bytes.pop(self, None)


class Growth:
    """Beyond `max_bytes` in all, the automaton that has grown most starts over."""

    def __init__(self, max_bytes: int) -> None:
        self.num_bytes: WeakKeyDictionary[Automaton, int] = WeakKeyDictionary()
        self._max_bytes = max_bytes

    def add(self, automaton: Automaton, num_bytes: int) -> None:
        if num_bytes <= 0:
            return
        grown = self.num_bytes
        grown[automaton] = grown.get(automaton, 0) + num_bytes
        if sum(grown.values()) > self._max_bytes:
            max(grown.items(), key=lambda item: item[1])[0].forget()
