"""Where a grammar leaves one way to go on, llguidance forces the tokens that spell it as the model is used to."""

import re
from collections.abc import Container
from functools import cached_property

from sennit.text import Tokenizer

NO_FORCING = '\n%llguidance {"no_forcing": true}'
# llguidance works out all the forced text at once, and tokenizes what is left of it again at every step.
MAX_FORCED_CHARACTERS = 4096
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_REPEAT = re.compile(r'(?:\{(?:\s|\\[tnrf]|\\u\w{4})*+|"minLength": )([\d.e+]++)')
_FREE_SPACING = re.compile(r"\(\?[a-zA-Z]{0,8}x")  # in which a comment may hide a count


def may_force_much(text: str, longest: int = 1) -> bool:
    """Of a schema or regex: an upper bound from its longest string, as if all its repeats were nested."""
    length = max(longest, *map(len, _STRING.findall(text)), 1)
    has_pattern = '"pattern"' in text
    for repeat in _REPEAT.finditer(text):
        if has_pattern or repeat[0].startswith("{"):
            length *= max(int(repeat[1][:9]), 1) if repeat[1].isdecimal() else MAX_FORCED_CHARACTERS
        if length > MAX_FORCED_CHARACTERS:
            return True
    return length > MAX_FORCED_CHARACTERS or _FREE_SPACING.search(text) is not None


class Speller:
    """Gives tokens whose bytes are just the text's, and that a grammar takes for text.

    The tokenizer alone may not: it normalizes, puts a space in front, and finds added tokens.
    """

    def __init__(self, tokenizer: Tokenizer, tokens: list[bytes], special: Container[int]) -> None:
        self._tokenizer, self._tokens, self._special = tokenizer, tokens, special

    def __call__(self, text: str) -> list[int]:
        data = text.encode()
        for lead in ("", "\n"):  # a line break takes the space that some tokenizers put in front
            ids = self._tokenizer.backend.encode(lead + text, add_special_tokens=False).ids
            start, num_bytes = len(ids), 0
            while start and num_bytes < len(data):
                start -= 1
                num_bytes += len(self._tokens[ids[start]])
            spelled = b"".join(
                b"\xff" if token in self._special else self._tokens[token] for token in ids[start:]
            )
            if spelled == data:
                return list(ids[start:])
        return self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        ids, start = [], 0
        while start < len(data):
            pieces = (data[start:end] for end in range(min(start + 16, len(data)), start, -1))
            if (piece := next((piece for piece in pieces if piece in self._ids), None)) is None:
                break  # no token has this byte, so the reply will find nothing allowed there
            ids.append(self._ids[piece])
            start += len(piece)
        return ids

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self._tokens) if token not in self._special}
