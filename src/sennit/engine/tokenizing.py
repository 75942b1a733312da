"""Tokenizes text at a cost in proportion to the tokens that are allowed, however long the text is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sennit.engine.allowance import allowance
from sennit.errors import InvalidArgumentError
from sennit.text import ChatPrompt, Tokenizer

# No vocabulary has tokens this long on average, so longer text is refused without looking at it.
_MAX_CHARACTERS_PER_TOKEN = 256
# Rendering copies a chat several times, at up to four bytes a character. So long text has a tighter limit.
_LONG_TEXT_CHARACTERS, _CHARACTERS_PER_CONTEXT_TOKEN = 1 << 20, 16
_CHARACTERS_PER_VALUE = 16  # what a template writes around a value of a message or a tool, roughly


@dataclass(frozen=True)
class BoundedTokenizer:
    """Gives the tokenizer's own ids, or raises `too_long(size)`. Text that is only a little too long may pass."""

    tokenizer: Tokenizer
    max_tokens: int
    too_long: Callable[[str], InvalidArgumentError]
    max_model_len: int | None = None  # if `max_tokens` is more than the context

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self._max_characters:
            raise self.too_long(f"{len(text)} characters (over {self._max_characters})")
        return self.tokenizer.encode(text, add_special_tokens, watch=self._watch)

    def encode_chat(self, messages: Any, **options: Any) -> ChatPrompt:
        self.require_small([messages, *options.values()])
        return self.tokenizer.encode_chat(messages, watch=self._watch, **options)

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
                raise self.too_long(f"about {num_characters} characters or more (over {most})")

    @property
    def _max_characters(self) -> int:
        long_text = max(
            _LONG_TEXT_CHARACTERS, _CHARACTERS_PER_CONTEXT_TOKEN * (self.max_model_len or self.max_tokens)
        )
        return min(_MAX_CHARACTERS_PER_TOKEN * self.max_tokens, long_text)

    def _watch(self, num_tokens: int) -> None:
        allowance.get().check()
        if num_tokens > self.max_tokens:
            raise self.too_long(f"at least {num_tokens} tokens")
