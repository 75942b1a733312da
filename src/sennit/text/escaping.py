"""Keeping special-token strings in a user's text from becoming control tokens.

Before rendering, each is masked by a random name, so that those left in the result are the template's own.
These get an alias in a copy of the tokenizer that matches no special token, and the masks are lifted.
The prompt is still encoded in one piece, so spaces and merges come out as they would for any other text.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import tokenizers

from sennit.text.windows import Watch, WindowEncoder


class Escaper:
    def __init__(self, backend: tokenizers.Tokenizer, special: Mapping[int, tokenizers.AddedToken]) -> None:
        self._backend = backend
        self._windows = WindowEncoder(backend)
        self._special = special
        self._ids = {token.content: token_id for token_id, token in special.items()}
        self._mask, self._alias = secrets.token_hex(16), secrets.token_hex(16)

    def masker(self, watch: Watch) -> Callable[[Any], Any]:
        """What copies one chat's JSON data with every special-token string masked."""
        rename = self._renamer(self._mask, watch)

        def mask(value: Any) -> Any:
            if isinstance(value, str):
                return self._pattern.sub(rename, value)
            if isinstance(value, list):
                return [mask(item) for item in value]
            if isinstance(value, dict):
                return {mask(key): mask(item) for key, item in value.items()}
            return value

        return mask

    def unmask(self, text: str) -> str:
        return re.sub(rf"{self._mask}(\d+)x", lambda match: self._special[int(match[1])].content, text)

    def encode(self, text: str, positions: list[int], watch: Watch) -> tuple[list[int], list[int]]:
        """The ids of masked text, and how many of them end by each of the character `positions`."""
        if self._mask not in text:
            return self._windows.encode(text, watch, positions=positions)
        windows, real_ids = self._aliased
        positions = [len(self._with_aliases(text[:position], watch)) for position in positions]
        ids, counts = windows.encode(self._with_aliases(text, watch), watch, positions=positions)
        return [real_ids.get(token_id, token_id) for token_id in ids], counts

    def _with_aliases(self, text: str, watch: Watch) -> str:
        return self.unmask(self._pattern.sub(self._renamer(self._alias, watch), text))

    def _renamer(self, prefix: str, watch: Watch) -> Callable[[re.Match[str]], str]:
        """A name is far longer than its string. Each string is a token at least, so `watch` gets their count."""
        counter = itertools.count(1)

        def rename(match: re.Match[str]) -> str:
            watch(next(counter))
            return f"{prefix}{self._ids[match[0]]}x"

        return rename

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._ids, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def _aliased(self) -> tuple[WindowEncoder, dict[int, int]]:
        """The copy, which shares the vocabulary, and the real id for each added token's id in it."""
        backend = tokenizers.Tokenizer(self._backend.model)
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(backend, step, getattr(self._backend, step))
        backend.encode_special_tokens = True
        added = sorted(self._backend.get_added_tokens_decoder().items())
        for token_id, token in self._special.items():
            options = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": token.normalized}
            added.append((token_id, tokenizers.AddedToken(f"{self._alias}{token_id}x", **options)))
        backend.add_tokens([token for _, token in added])
        real_ids = {backend.token_to_id(token.content): token_id for token_id, token in added}
        return WindowEncoder(backend), {own: real for own, real in real_ids.items() if own is not None}
