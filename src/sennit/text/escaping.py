"""Keeping special-token strings in a user's text from becoming control tokens.

Before rendering, each is masked by a random name, so that those left in the result are the template's own.
These get an alias in a copy of the tokenizer that matches no special token, and the masks are lifted.
The prompt is still encoded in one piece, so spaces and merges come out as they would for any other text.
"""

import re
import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tokenizers


class Escaper:
    def __init__(self, backend: tokenizers.Tokenizer, special: Mapping[int, tokenizers.AddedToken]) -> None:
        self._backend = backend
        self._special = special
        self._ids = {token.content: token_id for token_id, token in special.items()}
        self._mask, self._alias = secrets.token_hex(16), secrets.token_hex(16)

    def mask(self, value: Any) -> Any:
        """A copy of JSON data with every special-token string masked."""
        if isinstance(value, str):
            return self._rename(value, self._mask)
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        if isinstance(value, dict):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        return value

    def unmask(self, text: str) -> str:
        return re.sub(rf"{self._mask}(\d+)x", lambda match: self._special[int(match[1])].content, text)

    def encode(self, text: str, positions: list[int]) -> tuple[list[int], list[int]]:
        """The ids of masked text, and how many of them end by each of the character `positions`."""
        backend, real_ids = self._backend, None
        if self._mask in text:
            backend, real_ids = self._aliased_backend
            positions = [len(self._with_aliases(text[:position])) for position in positions]
            text = self._with_aliases(text)
        [encoding] = backend.encode_batch([text], add_special_tokens=False)
        ids = encoding.ids if real_ids is None else [real_ids.get(i, i) for i in encoding.ids]
        ends = [end for _, end in encoding.offsets] if positions else []
        return ids, [sum(end <= position for end in ends) for position in positions]

    def _with_aliases(self, text: str) -> str:
        return self.unmask(self._rename(text, self._alias))

    def _rename(self, text: str, prefix: str) -> str:
        return self._pattern.sub(lambda match: f"{prefix}{self._ids[match[0]]}x", text)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._ids, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def _aliased_backend(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The copy, and the special token's id for each alias's id in it."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        aliases = {
            token_id: tokenizers.AddedToken(
                f"{self._alias}{token_id}x",
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in self._special.items()
        }
        backend.add_tokens(list(aliases.values()))
        real_ids = {backend.token_to_id(alias.content): token_id for token_id, alias in aliases.items()}
        return backend, {alias: real for alias, real in real_ids.items() if alias is not None}
