"""The tokens that end a reply."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from sennit.errors import CheckpointError


def end_token_ids(settings: Mapping[str, Any], tokenizer: Any, vocab_size: int) -> frozenset[int]:
    """Every token of the vocabulary that a setting or the tokenizer, if there is one, names as an end.

    `settings` holds each `eos_token_id` under the name of the place that it comes from.
    """
    ids: list[int] = []
    for place, value in {**settings, "the tokenizer": getattr(tokenizer, "eos_token_id", None)}.items():
        listed = [
            item for item in (value if isinstance(value, list | tuple) else [value]) if item is not None
        ]
        if not all(isinstance(item, Integral) and not isinstance(item, bool) for item in listed):
            raise CheckpointError(f"eos_token_id in {place} is {value!r}; expected an id or a list of ids.")
        ids += map(int, listed)
    return frozenset(token for token in ids if 0 <= token < vocab_size)  # some configs write -1 for "none"
