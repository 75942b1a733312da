"""SentencePiece's BPE, which has a score for each token in place of a list of merges."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, normalizers, pre_tokenizers

SPACE = "\u2581"
_MAX_TOKEN_CHARACTERS = 1024  # finding a token's merges takes the square of its length


class TokenType(IntEnum):
    """SentencePiece's kinds of token, which GGUF took over."""

    normal = 1
    unknown = 2
    control = 3
    user_defined = 4
    unused = 5
    byte = 6


def scored_merges(tokens: list[str], scores: NDArray[Any], types: NDArray[Any]) -> list[tuple[str, str]]:
    """Any two neighbours that spell a normal token may join, the best score first."""
    order, known = np.argsort(-scores.astype(np.float64), kind="stable"), set(tokens)
    ranked = [tokens[index] for index in order[types[order] == TokenType.normal].tolist()]
    if (longest := max(map(len, ranked), default=0)) > _MAX_TOKEN_CHARACTERS:
        raise ValueError(f"a token has {longest:,} characters, and the limit is {_MAX_TOKEN_CHARACTERS:,}")
    return [
        (left, right)
        for token in ranked
        for cut in range(len(token) - 1, 0, -1)
        if (left := token[:cut]) in known and (right := token[cut:]) in known
    ]


def mark_spaces(
    backend: tokenizers.Tokenizer, scheme: str, cleaning: Sequence[normalizers.Normalizer] = ()
) -> None:
    """After `cleaning`, spell spaces as SentencePiece does, and put one before a text as `scheme` says.

    With "first" and "always", a text that starts with a space gets no other, as in transformers. "every" adds one
    in any case, at the start and after each added token, as llama.cpp does. "never" adds none.
    """
    if scheme in ("every", "never"):
        prefix = [normalizers.Prepend(SPACE)] if scheme == "every" else []
        backend.normalizer = normalizers.Sequence([*cleaning, *prefix, normalizers.Replace(" ", SPACE)])
        backend.pre_tokenizer = None
    else:
        backend.normalizer = normalizers.Sequence(list(cleaning)) if cleaning else None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps if scheme == "never" else [*steps, decoders.Strip(" ", left=1)])
