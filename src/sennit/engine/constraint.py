"""A reply's place in its grammar: llguidance says which tokens may come next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sennit.engine.automaton import Automaton, Lexer

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Only a mask renews the lexer's allowance of work, so a replay computes one now and then.
_REPLAYED_PER_MASK = 16


def is_dead_end(error: str) -> bool:
    """Whether llguidance found no token to allow. Its other errors in mid-reply are limits."""
    return error.startswith("NoExtension")


class Constraint:
    def __init__(self, automaton: Automaton, num_bytes: int = 0) -> None:
        self.num_bytes = num_bytes  # that compiling took
        self.automaton = automaton
        self._own: LLMatcher | None = None
        self._lexer = Lexer()  # that of `_own`
        self._is_too_large = False
        self._may_retry = True
        self._tokens: list[int] = []
        self._can_look_ahead = True

    def copy(self) -> Constraint:
        """For another reply, from the start."""
        return Constraint(self.automaton)

    @property
    def is_complete(self) -> bool:
        """Nothing more can follow. After an error no token is allowed, which fails the request."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    @property
    def passed_limit(self) -> str | None:
        """Which limit ended the reply, if one did."""
        if self._is_too_large:
            return f"it grew by over {self.automaton.growth.max_bytes >> 20} MiB; simplify it, or raise cache_memory"
        error = self._matcher.get_error()
        return None if not error or is_dead_end(error) else error.splitlines()[0][:200]

    def must_wait_for(self, oldest: Constraint) -> bool:
        """While grammars are short of memory, only the oldest reply's goes on growing, until it ends and frees some."""
        return self._lexer is not oldest._lexer and self.automaton.growth.must_wait(self._lexer)

    def allowed(self, draft: Sequence[int] = ()) -> NDArray[np.int32]:
        """A row of bits for the tokens that may come next, then one after each drafted token that fits."""
        growth = self.automaton.growth
        before = growth.read()
        rows = self._masks(draft)
        if self._retire_if_broken() and self._may_retry:  # other replies may have broken it
            self._own, self._may_retry = None, False
            rows = self._masks(())
            self._retire_if_broken()
        self._is_too_large = growth.is_too_large(self._lexer)
        growth.add(self.automaton, self._lexer, before)
        return np.zeros_like(rows[:1]) if self._is_too_large else rows

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._tokens.append(token)

    def _retire_if_broken(self) -> bool:
        is_broken = "lexer error" in self._matcher.get_error() or self.automaton.growth.is_too_large(
            self._lexer
        )
        if is_broken and self._lexer is self.automaton.lexer:
            self.automaton.retire()
        return is_broken

    def _masks(self, draft: Sequence[int]) -> NDArray[np.int32]:
        later = self._masks_after(draft) if draft and self._can_look_ahead else []
        # Last, because llguidance keeps its latest mask for reuse, even across a rollback.
        return np.stack([self._mask(), *later])

    @property
    def _matcher(self) -> LLMatcher:
        if self._own is None:
            self._own, self._lexer = self.automaton.new_matcher(), self.automaton.lexer
            for index, token in enumerate(self._tokens, 1):
                if index % _REPLAYED_PER_MASK == 0:
                    self._own.compute_bitmask()
                self._own.consume_token(token)
        return self._own

    def _masks_after(self, draft: Sequence[int]) -> list[NDArray[np.int32]]:
        """Goes ahead and rolls back, since a copy of the parser costs as much as the reply is long."""
        matcher, rows, num_consumed = self._matcher, [], 0
        for token in draft:
            if matcher.is_stopped() or not matcher.try_consume_tokens([token]):
                break
            num_consumed += 1
            if not matcher.is_stopped():
                rows.append(self._mask())
        if matcher.is_error() or not matcher.rollback(num_consumed):
            self._retire_if_broken()
            # A guess passed a limit, or the grammar has no way back. Replay the reply, and guess no more.
            self._own, self._can_look_ahead = None, False
            return []
        return rows

    def _mask(self) -> NDArray[np.int32]:
        matcher = self._matcher
        bits = np.frombuffer(matcher.compute_bitmask(), np.int32)
        return np.zeros_like(bits) if matcher.is_error() else bits
