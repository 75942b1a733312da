"""A reply's place in its grammar: llguidance says which tokens may come next."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sennit.engine.automaton import Automaton, Lexer

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Only a mask renews the lexer's allowance of work, so a replay computes one now and then.
_REPLAYED_PER_MASK = 16
_SLICE_SECONDS = 0.05


def is_dead_end(error: str) -> bool:
    """Whether llguidance found no token to allow. Its other errors in mid-reply are limits."""
    return error.startswith("NoExtension")


class _Replay:
    def __init__(self, automaton: Automaton, lexer: Lexer) -> None:
        self.matcher, self.lexer = automaton.new_matcher(lexer), lexer
        self._num_tokens = 0

    def catch_up(self, tokens: list[int], seconds: float) -> bool:
        """False if the time ran out first."""
        deadline = time.perf_counter() + seconds
        for token in tokens[self._num_tokens :]:
            self._num_tokens += 1
            is_due = self._num_tokens % _REPLAYED_PER_MASK == 0
            if is_due:
                self.matcher.compute_bitmask()
            self.matcher.consume_token(token)
            if is_due and time.perf_counter() > deadline:
                return False
        return True


class Constraint:
    def __init__(self, automaton: Automaton, num_bytes: int = 0) -> None:
        self.num_bytes = num_bytes  # that compiling took
        self.automaton = automaton
        self._own: LLMatcher | None = None
        self.lexer = Lexer()  # that of `_own`
        self._grown_bytes = 0
        self._move: _Replay | None = None
        self._may_move = True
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
        """Which of llguidance's limits ended the reply, if one did."""
        error = self._matcher.get_error()
        return None if not error or is_dead_end(error) else error.splitlines()[0][:200]

    @property
    def needs_turn(self) -> bool:
        """Grammars are short of memory, and this reply has added much."""
        return self.automaton.growth.is_short_for(self._grown_bytes)

    def leave_spent_lexer(self) -> None:
        """Does a slice of the replay. If that passes one of llguidance's limits, the reply stays where it is."""
        automaton = self.automaton
        if not (self.lexer.is_spent and self._may_move and automaton.growth.may_replay):
            return
        lexer = automaton.refuge() if self._move is None else self._move.lexer
        with automaton.growth.replaying(automaton, lexer):
            self._move = move = self._move or _Replay(automaton, lexer)
            if not move.catch_up(self._tokens, _SLICE_SECONDS):
                return
            move.matcher.compute_bitmask()
        self._move, self._may_move = None, not move.matcher.is_error()
        if self._may_move:
            self._own, self.lexer = move.matcher, lexer

    def allowed(self, draft: Sequence[int] = ()) -> NDArray[np.int32]:
        """A row of bits for the tokens that may come next, then one after each drafted token that fits."""
        growth = self.automaton.growth
        self.leave_spent_lexer()
        before = growth.resident_bytes()
        rows = self._masks(draft)
        if self._retire_if_broken() and self._may_retry:  # other replies may have broken it
            self._own, self._may_retry = None, False
            rows = self._masks(())
            self._retire_if_broken()
        num_bytes = growth.grown_since(before)
        self._grown_bytes += num_bytes
        growth.add(self.automaton, self.lexer, num_bytes)
        return rows

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._tokens.append(token)

    def _retire_if_broken(self) -> bool:
        is_broken = "lexer error" in self._matcher.get_error()
        if is_broken and self.lexer is self.automaton.lexer:
            self.automaton.retire()
        return is_broken

    def _masks(self, draft: Sequence[int]) -> NDArray[np.int32]:
        later = self._masks_after(draft) if draft and self._can_look_ahead else []
        # Last, because llguidance keeps its latest mask for reuse, even across a rollback.
        return np.stack([self._mask(), *later])

    @property
    def _matcher(self) -> LLMatcher:
        if self._own is None:
            replay = _Replay(self.automaton, self.automaton.lexer)
            replay.catch_up(self._tokens, math.inf)
            self._own, self.lexer, self._move = replay.matcher, replay.lexer, None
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
