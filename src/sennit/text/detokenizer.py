"""Turning tokens into text as they are generated."""

from codecs import utf_8_decode
from collections.abc import Container, Sequence

from sennit.errors import InvalidArgumentError
from sennit.text.tokenizer import Tokenizer


class Detokenizer:
    """The text of one reply. What `push` and `flush` return, joined, is the whole of it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        include_stop: bool = False,
        skip_special_tokens: bool = True,
        kept_tokens: Container[int] = (),
        strip_leading_space: bool = False,
    ) -> None:
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(self._stops):
            raise InvalidArgumentError("A stop string is empty; expected at least one character.")
        self._tokenizer = tokenizer
        self._include_stop = include_stop
        self._skip_special_tokens = skip_special_tokens
        self._kept_tokens = kept_tokens
        self._strip_space = strip_leading_space and tokenizer.strips_leading_space
        self._partial_character = b""
        self._held = ""  # the end of the text, while it may be the start of a stop string
        self.stopped: str | None = None

    def push(self, token_id: int, check_stop: bool = True) -> str:
        """Add a token and return the text that is now safe to emit.

        Without `check_stop`, a stop string that ends in this token is ordinary text.
        """
        is_skipped = self._skip_special_tokens and self._tokenizer.is_special(token_id)
        if self.stopped is not None or (is_skipped and token_id not in self._kept_tokens):
            return ""
        data = self._partial_character + self._tokenizer.token_bytes(token_id)
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        new, num_used = utf_8_decode(data, "replace", False)
        self._partial_character = data[num_used:]
        if not self._stops:
            return new
        text = self._held + new
        if check_stop and (match := self._find_stop(text)) is not None:
            start, end = match
            self.stopped, self._held, self._partial_character = text[start:end], "", b""
            return text[: end if self._include_stop else start]
        num_safe = self._safe_length(text)
        self._held = text[num_safe:]
        return text[:num_safe]

    def flush(self) -> str:
        """Return what is still held, with U+FFFD for an unfinished character."""
        text = self._held + self._partial_character.decode(errors="replace")
        self._held, self._partial_character = "", b""
        return text

    def _find_stop(self, text: str) -> tuple[int, int] | None:
        """The span of the earliest stop string that ends past the held text."""
        best = None
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0 and (best is None or (start, start + len(stop)) < best):
                best = (start, start + len(stop))
        return best

    def _safe_length(self, text: str) -> int:
        """Where the longest ending of `text` that could grow into a stop string starts."""
        length = len(text)
        for stop in self._stops:
            start = text.find(stop[0], max(0, len(text) - len(stop) + 1), length)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, length)
            if start >= 0:
                length = start
        return length
