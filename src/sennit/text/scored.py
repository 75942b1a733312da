"""SentencePiece's BPE, which has a score for each token in place of a list of merges."""

from collections.abc import Iterable, Mapping
from enum import IntEnum

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

SPACE = "\u2581"


class TokenType(IntEnum):
    """SentencePiece's kinds of token, which GGUF took over."""

    normal = 1
    unknown = 2
    control = 3
    user_defined = 4
    unused = 5
    byte = 6


def merges_of(ranked: Iterable[str], vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    """Any two neighbours that spell a token may join. `ranked` lists those tokens, the first to be made first."""
    return [
        (left, right)
        for token in ranked
        for cut in range(len(token) - 1, 0, -1)
        if (left := token[:cut]) in vocabulary and (right := token[cut:]) in vocabulary
    ]


def mark_spaces(backend: tokenizers.Tokenizer, scheme: str) -> None:
    """Spell spaces as SentencePiece does, and put one before a text as `scheme` says.

    With "first", "always" and "never", a text that starts with a space gets no other, as in transformers.
    "every" adds one in any case, at the start and after each special token, as llama.cpp does.
    """
    if scheme == "every":
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        )
        backend.pre_tokenizer = None
    else:
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps if scheme == "never" else [*steps, decoders.Strip(" ", left=1)])
