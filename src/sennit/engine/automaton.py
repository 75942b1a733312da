"""A compiled grammar, and bounds on how much all of them grow.

llguidance's copies of a matcher share one lexer, which keeps every state that a mask has visited. Left alone, it
takes hundreds of megabytes, and once it passes a limit it fails every reply for good.
"""

from __future__ import annotations

import os
import resource
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet, finalize

if TYPE_CHECKING:
    from llguidance import LLMatcher

# While memory is short, a lexer under this share of the bound still needn't wait.
_SMALL_SHARE = 1 / 64


@dataclass(eq=False)
class Lexer:
    """Stands for the lexer that some replies share, and lives as long as it does."""

    num_bytes: int = 0  # that the process grew by during its masks
    certain_bytes: int = 0  # those that can't have been another thread's


class Automaton:
    """The matcher that replies start from. It is for the engine's thread."""

    def __init__(self, start: LLMatcher, build: Callable[[], LLMatcher], growth: Growth) -> None:
        self.growth = growth
        self.generation = 0  # of its lexer
        self.lexer = Lexer()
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
        self._start, self.lexer = None, Lexer()
        self.generation += 1


class Reading(NamedTuple):
    resident_bytes: int  # of the process
    touched_bytes: int  # by this thread, for the first time. A huge page counts as a small one.


class Growth:
    """What lexers have grown by, judged from the process's memory, because llguidance doesn't tell.

    Beyond `kept_bytes` in those that new replies would get, the largest is retired. Beyond `max_bytes` more in
    all, the large ones must wait. One that passes `max_bytes` by itself is too large.
    """

    def __init__(self, kept_bytes: int, max_bytes: int) -> None:
        self.max_bytes, self._kept_bytes = max_bytes, kept_bytes
        self._automata: WeakSet[Automaton] = WeakSet()
        self._lexers: WeakSet[Lexer] = WeakSet()
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)  # kept, since descriptors may run out later
        finalize(self, os.close, self._statm)

    def read(self) -> Reading:
        resident_pages = int(os.pread(self._statm, 100, 0).split()[1])
        touched_pages = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        return Reading(resident_pages * resource.getpagesize(), touched_pages * resource.getpagesize())

    def add(self, automaton: Automaton, lexer: Lexer, before: Reading) -> None:
        now = self.read()
        if (num_bytes := now.resident_bytes - before.resident_bytes) <= 0:
            return
        lexer.num_bytes += num_bytes
        lexer.certain_bytes += min(num_bytes, now.touched_bytes - before.touched_bytes)
        self._automata.add(automaton)
        self._lexers.add(lexer)
        kept = list(self._automata)
        if sum(each.lexer.num_bytes for each in kept) > self._kept_bytes:
            max(kept, key=lambda each: each.lexer.num_bytes).retire()

    def must_wait(self, lexer: Lexer) -> bool:
        if lexer.num_bytes <= _SMALL_SHARE * self.max_bytes:
            return False
        return sum(each.num_bytes for each in self._lexers) > self._kept_bytes + self.max_bytes

    def is_too_large(self, lexer: Lexer) -> bool:
        return lexer.certain_bytes > self.max_bytes
