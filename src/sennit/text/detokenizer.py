"""Turning tokens into text as they are generated."""

from codecs import utf_8_decode
from collections.abc import Container, Iterable

from sennit.text.tokenizer import Tokenizer


class Detokenizer:
    """The text of one reply. What `push` and `flush` return, joined, is the whole of it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        skip_special_tokens: bool = True,
        kept_tokens: Container[int] = (),
        strip_leading_space: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._kept_tokens = kept_tokens
        self._strip_space = strip_leading_space and tokenizer.strips_leading_space
        self._partial_character = b""

    def push(self, token_id: int) -> str:
        """Add a token and return the characters that it completes."""
        return self.extend((token_id,))

    def extend(self, token_ids: Iterable[int]) -> str:
        tokenizer, data = self._tokenizer, self._partial_character
        for token_id in token_ids:
            is_skipped = self._skip_special_tokens and tokenizer.is_special(token_id)
            if not is_skipped or token_id in self._kept_tokens:
                data += tokenizer.token_bytes(token_id)
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        new, num_used = utf_8_decode(data, "replace", False)
        self._partial_character = data[num_used:]
        return new

    def flush(self) -> str:
        """Return U+FFFD if a character is unfinished."""
        text = self._partial_character.decode(errors="replace")
        self._partial_character = b""
        return text
