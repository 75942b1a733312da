"""A reply's place in its grammar: llguidance says which tokens may come next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sennit.engine.automaton import Automaton
from sennit.system import resident_bytes

if TYPE_CHECKING:
    from llguidance import LLMatcher


def is_dead_end(error: str) -> bool:
    """Whether llguidance found no token to allow. Its other errors in mid-reply are limits."""
    return error.startswith("NoExtension")


class Constraint:
    def __init__(self, automaton: Automaton, num_bytes: int = 0) -> None:
        self.num_bytes = num_bytes  # that compiling took
        self.automaton = automaton
        self.passed_limit: str | None = None  # which of llguidance's limits ended the reply, if one did
        self._tokens: list[int] = []
        self._can_look_ahead = True

    def copy(self) -> Constraint:
        """For another reply, from the start."""
        return Constraint(self.automaton)

    @property
    def is_complete(self) -> bool:
        """Nothing more can follow. After an error no token is allowed, which fails the request."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def allowed(self, draft: Sequence[int] = ()) -> NDArray[np.int32]:
        """A row of bits for the tokens that may come next, then one after each drafted token that fits."""
        before = resident_bytes()  # llguidance doesn't tell its size
        rows = self._masks(draft)
        if "too many states" in self._matcher.get_error():  # they may be those of other replies
            self.automaton.forget()
            rows = self._masks(())
        if (error := self._matcher.get_error()) and not is_dead_end(error):
            self.passed_limit = error.splitlines()[0][:200]
        self.automaton.growth.add(self.automaton, resident_bytes() - before)
        return rows

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._tokens.append(token)

    @property
    def _matcher(self) -> LLMatcher:
        if (matcher := self.automaton.matchers.get(self)) is None:
            matcher = self.automaton.matchers[self] = self.automaton.new_matcher()
            for token in self._tokens:
                matcher.consume_token(token)
        return matcher

    def _masks(self, draft: Sequence[int]) -> NDArray[np.int32]:
        later = self._masks_after(draft) if draft and self._can_look_ahead else []
        # Last, because llguidance keeps its latest mask for reuse, even across a rollback.
        return np.stack([self._mask(), *later])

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
            # A guess passed a limit, or the grammar has no way back. Replay the reply, and guess no more.
            del self.automaton.matchers[self]
            self._can_look_ahead = False
            return []
        return rows

    def _mask(self) -> NDArray[np.int32]:
        matcher = self._matcher
        bits = np.frombuffer(matcher.compute_bitmask(), np.int32)
        return np.zeros_like(bits) if matcher.is_error() else bits
