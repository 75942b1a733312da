"""The checks that a prompt's tokens pass before anything is computed, in the engine or in a rollout."""

import numbers
from dataclasses import dataclass
from typing import Any

from sennit import validation as check
from sennit.errors import InvalidArgumentError, PromptTooLongError
from sennit.load.blueprint import Limits


@dataclass(frozen=True)
class PromptChecks:
    """Errors call the prompt by the `name` that is given."""

    vocab_size: int
    limits: Limits

    def token_ids(
        self, given: Any, name: str = "the prompt", expected: str = "a list of token ids"
    ) -> list[int]:
        """A list of at least one token of the vocabulary, which fits the context."""
        tokens = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(tokens, list | tuple | range):
            raise check.refuse(name.removeprefix("the "), given, expected)
        if not tokens:
            raise InvalidArgumentError(f"{name} is empty; expected at least one token", "prompt")
        if len(tokens) > self.limits.max_model_len:
            raise self._too_long(name, f"{len(tokens)} tokens")
        for token in tokens:
            is_id = type(token) is int or (
                isinstance(token, numbers.Integral) and not isinstance(token, bool)
            )
            if not (is_id and 0 <= token < self.vocab_size):
                raise InvalidArgumentError(
                    f"{name} has token id {token!r:.40}, outside the vocabulary; expected 0 to {self.vocab_size - 1}",
                    "prompt",
                )
        return [int(token) for token in tokens]

    def require_room(
        self, length: int, num_new: int, purpose: str, name: str = "the prompt", advice: str = "shorten it"
    ) -> None:
        if length + num_new > self.limits.max_model_len:
            raise self._too_long(name, f"{length} tokens, which leaves no room for {purpose}", advice)

    def too_long(self, size: str) -> PromptTooLongError:
        return self._too_long("the prompt", size)

    def _too_long(self, name: str, size: str, advice: str = "shorten it") -> PromptTooLongError:
        limits = self.limits
        if limits.is_bound_by_budget:
            limit = f"the cache budget of {limits.budget_bytes} bytes holds {limits.max_model_len} tokens"
            advice += " or raise cache_memory"
        else:
            limit = f"the context (max_model_len) is {limits.max_model_len} tokens"
        return PromptTooLongError(f"{name} has {size}; {limit}, so {advice}", "prompt")
