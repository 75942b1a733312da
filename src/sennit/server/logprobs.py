"""Logprobs in the shapes of the two endpoints."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sennit.engine.outputs import LogprobRow
from sennit.server.wire import Json, Lazy
from sennit.text import Tokenizer

FLOOR = -9999.0  # JSON has no minus infinity


def _finite(logprob: float) -> float:
    return logprob if logprob > FLOOR else FLOOR


@dataclass(frozen=True)
class Speller:
    tokenizer: Tokenizer | None
    as_ids: bool

    def bytes(self, token: int) -> bytes:
        return b"" if self.tokenizer is None else self.tokenizer.token_bytes(token)

    def name(self, token: int) -> str:
        """Names are keys in `top_logprobs`, so tokens that aren't text can't all be U+FFFD."""
        if self.as_ids or not (data := self.bytes(token)):
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(speller: Speller, rows: Sequence[LogprobRow]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {
            "token": speller.name(token),
            "logprob": _finite(logprob),
            "bytes": list(speller.bytes(token)),
        }

    return Lazy(
        content=({**entry(*row.chosen), "top_logprobs": [entry(*x) for x in row.top]} for row in rows)
    )


def legacy_logprobs(
    speller: Speller, tokens: Sequence[int], rows: Sequence[LogprobRow | None], offsets: list[int]
) -> Json:
    def top(row: LogprobRow) -> dict[str, float]:
        by_name: dict[str, float] = {}
        for token, logprob in (*row.top, row.chosen):
            by_name.setdefault(speller.name(token), _finite(logprob))
        return by_name

    return Lazy(
        tokens=[speller.name(token) for token in tokens],
        token_logprobs=[None if row is None else _finite(row.chosen[1]) for row in rows],
        top_logprobs=(None if row is None else top(row) for row in rows),
        text_offset=offsets,
    )


def ranked_logprobs(rows: Sequence[LogprobRow | None]) -> Iterator[Json | None]:
    """vLLM's `prompt_logprobs`."""
    return (
        None
        if row is None
        else {str(token): {**vars(entry), "logprob": _finite(entry.logprob)} for token, entry in row.items()}
        for row in rows
    )


class Offsets:
    """Where each token of a choice starts in its text, in characters."""

    def __init__(self, tokenizer: Tokenizer | None, skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip_special_tokens = tokenizer, skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._position = 0

    def of_prompt(self, tokens: Sequence[int], text: str) -> list[int]:
        if self._tokenizer is None:
            return [0] * len(tokens)
        offsets = []
        for token in tokens:
            offsets.append(min(self._position, len(text)))
            piece = self._decoder.decode(self._tokenizer.token_bytes(token))
            if not text.startswith(piece, self._position):  # the tokenizer added a BOS or a space
                piece = "" if self._tokenizer.is_special(token) else piece.removeprefix(" ")
            self._position += len(piece)
        self._decoder.reset()
        self._position = len(text)
        return offsets

    def of_reply(self, tokens: Sequence[int]) -> list[int]:
        offsets, tokenizer = [], self._tokenizer
        for token in tokens:
            offsets.append(self._position)
            if tokenizer is not None and not (self._skip_special_tokens and tokenizer.is_special(token)):
                self._position += len(self._decoder.decode(tokenizer.token_bytes(token)))
        return offsets
