"""A compiled grammar, and bounds on how much all of them grow.

llguidance's copies of a matcher share one lexer, which keeps every state that a mask has visited. Left alone, it
takes hundreds of megabytes, and once it passes a limit it fails every reply for good.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakSet, finalize, ref

from sennit import heap

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Shares of the bound on all growth: where replaying begins, and what is too little to replay or to wait for.
_REPLAYING_SHARE, _SMALL_SHARE = 1 / 4, 1 / 256
_LEAST_BYTES = 1 << 20  # that are worth trimming, or waiting for
_MOST_LEXER_BYTES = 64 << 20  # about half of where llguidance's limit on states would fail its replies


@dataclass(eq=False)
class Lexer:
    """Stands for the lexer that some replies share, and lives as long as it does."""

    start: LLMatcher | None = None  # never advanced
    num_bytes: int = 0  # that it has grown by
    replayed_bytes: int = 0  # those that a replay would take again
    is_spent: bool = False  # its replies are to move to another

    @property
    def spare_bytes(self) -> int:
        """It must double between replays, so that they cost no more in all than its growth did."""
        return self.num_bytes - 2 * self.replayed_bytes


class Automaton:
    """The lexer that new replies get. It is for the engine's thread."""

    def __init__(self, start: LLMatcher, build: Callable[[], LLMatcher], growth: Growth) -> None:
        self.growth = growth
        self.generation = 0  # of its lexer
        self.lexer = Lexer(start)
        self._build = build
        self._refuge = ref(Lexer())

    @property
    def is_built(self) -> bool:
        return self.lexer.start is not None

    def new_matcher(self, lexer: Lexer) -> LLMatcher:
        if lexer.start is None:
            lexer.start = self._build()
        return lexer.start.deep_copy()

    def refuge(self) -> Lexer:
        """Where the replies of spent lexers move to. It lives only while one has it."""
        if (lexer := self._refuge()) is None or lexer.is_spent:
            self._refuge = ref(lexer := Lexer())
        return lexer

    def retire(self) -> None:
        """Later replies get a new lexer. This one is freed with the last reply that has it."""
        self.lexer = Lexer()
        self.generation += 1


class Growth:
    """Three remedies, from the cheapest on. None changes a reply.

    Beyond `kept_bytes` in the lexers that new replies would get, the largest is retired. Beyond a part of
    `max_bytes` more, the largest one's replies are replayed on a new lexer, which gets only the states near
    their paths. Beyond all of it, the replies that have grown much take turns.
    """

    def __init__(self, kept_bytes: int, max_bytes: int) -> None:
        self._kept_bytes, self._max_bytes = kept_bytes, max_bytes
        self._automata: WeakSet[Automaton] = WeakSet()
        self._lexers: WeakSet[Lexer] = WeakSet()
        self._next_replay_time = 0.0
        self._untrimmed_bytes = 0  # of the lexers in use, and of those freed since the last trim
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)  # kept, since descriptors may run out later
        finalize(self, os.close, self._statm)

    def resident_bytes(self) -> int:
        """Of the process, because llguidance doesn't tell a lexer's size."""
        return int(os.pread(self._statm, 100, 0).split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def grown_since(self, resident_bytes: int) -> int:
        return max(self.resident_bytes() - resident_bytes, 0)

    def _release_freed(self) -> None:
        """A lexer could otherwise grow into a freed one's memory unnoticed."""
        if self._untrimmed_bytes - (total := _total(self._lexers)) > _LEAST_BYTES:
            heap.trim()
            self._untrimmed_bytes = total

    def add(self, automaton: Automaton, lexer: Lexer, num_bytes: int) -> None:
        if num_bytes <= 0:
            return
        lexer.num_bytes += num_bytes
        self._untrimmed_bytes += num_bytes
        self._automata.add(automaton)
        self._lexers.add(lexer)
        if _total(each.lexer for each in self._automata) > self._kept_bytes:
            max(self._automata, key=lambda each: each.lexer.num_bytes).retire()
        self._release_freed()
        staying = [each for each in self._lexers if not each.is_spent]
        if lexer.num_bytes > _MOST_LEXER_BYTES and lexer.spare_bytes > 0:
            self._spend(lexer)
        elif _total(staying) > self._kept_bytes + _REPLAYING_SHARE * self._max_bytes:
            largest = max(staying, key=lambda each: each.spare_bytes)
            if largest.spare_bytes > _SMALL_SHARE * self._max_bytes:
                self._spend(largest)

    def _spend(self, lexer: Lexer) -> None:
        lexer.is_spent = True
        for automaton in self._automata:
            if automaton.lexer is lexer:
                automaton.retire()

    @property
    def may_replay(self) -> bool:
        return time.perf_counter() >= self._next_replay_time

    @contextmanager
    def replaying(self, automaton: Automaton, lexer: Lexer) -> Iterator[None]:
        """A pause follows that is as long, so that a step never waits for many replays."""
        started, before = time.perf_counter(), self.resident_bytes()
        yield
        num_bytes = self.grown_since(before)
        lexer.replayed_bytes += num_bytes
        self.add(automaton, lexer, num_bytes)
        self._next_replay_time = 2 * time.perf_counter() - started

    def is_short_for(self, own_bytes: int) -> bool:
        """Whether a reply that has added so much must wait for its turn."""
        is_large = own_bytes > max(_SMALL_SHARE * self._max_bytes, _LEAST_BYTES)
        return is_large and _total(self._lexers) > self._kept_bytes + self._max_bytes


def _total(lexers: Iterable[Lexer]) -> int:
    return sum(lexer.num_bytes for lexer in lexers)
