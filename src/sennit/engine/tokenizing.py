"""Tokenizes text at a cost in proportion to the tokens that are allowed, however long the text is.

A tokenizer takes hundreds of bytes for each token. So long text is first counted piece by piece.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sennit.engine.allowance import allowance
from sennit.errors import InvalidArgumentError
from sennit.text import ChatPrompt, Tokenizer
from sennit.text.escaping import Escaper
from sennit.text.messages import check_text

# No vocabulary has tokens this long on average, so longer text is refused without looking at it.
_MAX_CHARACTERS_PER_TOKEN = 256
_PIECE_CHARACTERS = 1 << 14
_TOKENS_PER_CUT = 64  # more than cutting a word or an added token in two can add
_CHARACTERS_PER_VALUE = 16  # what a template writes around a value of a message or a tool, roughly


@dataclass(frozen=True)
class BoundedTokenizer:
    """Gives the tokenizer's own ids, or raises `too_long(size)`. Text that is only a little too long may pass."""

    tokenizer: Tokenizer
    max_tokens: int
    too_long: Callable[[str], InvalidArgumentError]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        self.require_short(text)
        return self.tokenizer.encode(text, add_special_tokens)

    def encode_chat(self, messages: Any, **options: Any) -> ChatPrompt:
        self.require_small([messages, *options.values()])
        # A template may drop or repeat what it is given, so it is the rendered text that is counted.
        tokenizer = copy.copy(self.tokenizer)
        encoder = tokenizer._chat = copy.copy(tokenizer._chat)
        encoder._escaper = _CountingEscaper(encoder._escaper, self)  # type: ignore[assignment]
        return tokenizer.encode_chat(messages, **options)

    def require_short(self, text: str) -> None:
        if len(text) > self._max_characters:
            raise self.too_long(f"{len(text)} characters")
        if len(text) <= max(_PIECE_CHARACTERS, self.max_tokens):
            return
        check_text(text, "The prompt")
        num_tokens = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            allowance.get().check()
            piece = text[start : start + _PIECE_CHARACTERS]
            num_tokens += max(len(self.tokenizer.encode(piece, False)) - _TOKENS_PER_CUT, 0)
            if num_tokens > self.max_tokens:
                raise self.too_long(f"at least {num_tokens} tokens")

    def require_small(self, data: Any) -> None:
        """Refuses messages and tools that are too large to be worth copying and rendering."""
        num_characters, pending, most = 0, [data], self._max_characters
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                num_characters += len(value)
            elif isinstance(value, list | tuple | Mapping):
                num_characters += _CHARACTERS_PER_VALUE * len(value)
                if num_characters <= most:
                    pending += [*value, *value.values()] if isinstance(value, Mapping) else value
            if num_characters > most:
                raise self.too_long(f"about {num_characters} characters or more")

    @property
    def _max_characters(self) -> int:
        return _MAX_CHARACTERS_PER_TOKEN * self.max_tokens


class _CountingEscaper:
    """Stands between a chat's rendering and its tokenizing."""

    def __init__(self, escaper: Escaper, bounds: BoundedTokenizer) -> None:
        self._escaper, self._bounds = escaper, bounds

    def __getattr__(self, name: str) -> Any:
        return getattr(self._escaper, name)

    def encode(self, text: str, positions: list[int]) -> tuple[list[int], list[int]]:
        self._bounds.require_short(self._escaper.unmask(text))
        return self._escaper.encode(text, positions)
