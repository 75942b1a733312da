"""What a request returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from sennit.text import Tokenizer


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None


class LogprobRow(Mapping[int, Logprob]):
    """One position's logprobs by token id: the chosen token first, then the others that were asked for."""

    __slots__ = ("_ids", "_tokenizer", "_values")

    def __init__(
        self, values: NDArray[np.float32], ids: NDArray[np.int32], tokenizer: Tokenizer | None
    ) -> None:
        self._values = values  # the chosen token's, then the top tokens' or the whole vocabulary's
        self._ids = ids  # the chosen token, its rank, then the top tokens
        self._tokenizer = tokenizer

    @property
    def chosen(self) -> tuple[int, float]:
        return int(self._ids[0]), float(self._values[0])

    @property
    def top(self) -> list[tuple[int, float]]:
        """The top tokens that were asked for, likeliest first; or all tokens, by id."""
        return list(zip(self._others(), self._values[1:].tolist(), strict=True))

    @property
    def top_logprobs(self) -> NDArray[np.float32]:
        """The logprobs of `top`, as an array."""
        return self._values[1:]

    def __getitem__(self, token_id: int) -> Logprob:
        if token_id == self._ids[0]:
            value, rank = self._values[0], int(self._ids[1])
        elif isinstance(token_id, int | np.integer) and int(token_id) in (others := self._others()):
            value = self._values[1 + others.index(int(token_id))]
            rank = 1 + int(np.count_nonzero(self._values[1:] > value))
        else:
            raise KeyError(token_id)
        data = None if self._tokenizer is None else self._tokenizer.token_bytes(int(token_id))
        return Logprob(float(value), rank, None if data is None else data.decode(errors="replace"))

    def __iter__(self) -> Iterator[int]:
        yield (chosen := int(self._ids[0]))
        yield from (token for token in self._others() if token != chosen)

    def __len__(self) -> int:
        others = self._others()
        return len(others) + (int(self._ids[0]) not in others)

    def __repr__(self) -> str:
        return repr(dict(self)) if len(self) <= 32 else f"<logprobs of {len(self)} tokens>"

    def __reduce__(self) -> tuple[type["LogprobRow"], tuple[object, ...]]:
        return LogprobRow, (self._values, self._ids, None)

    def _others(self) -> list[int] | range:
        top: list[int] = self._ids[2:].tolist()
        return top or range(len(self._values) - 1)


@dataclass
class CompletionOutput:
    """One sample. `token_ids` keeps the end token, and `text` leaves it out."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[LogprobRow] | None = None
    finish_reason: str | None = None  # "stop" or "length"
    stop_reason: str | int | None = None  # the stop string or stop token that ended it
    hidden_states: Any = field(default=None, compare=False)  # an array, or what the connector returned
    # From `LLM.chat`: the text as the assistant's message. Its calls' ids are random.
    message: dict[str, Any] | None = field(default=None, compare=False)

    @property
    def cumulative_logprob(self) -> float | None:
        return None if self.logprobs is None else sum(row.chosen[1] for row in self.logprobs)


@dataclass
class RequestMetrics:
    """Readings of `time.perf_counter`."""

    arrival_time: float
    first_token_time: float | None = None
    finished_time: float | None = None
    first_scheduled_time: float | None = None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    metrics: RequestMetrics = field(compare=False)
    prompt_logprobs: list[LogprobRow | None] | None = None
    num_cached_tokens: int = 0
    finished: bool = False


@dataclass(frozen=True, slots=True)
class Delta:
    """What one sample gained in one step. Its last delta has a `finish_reason`."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[LogprobRow] | None
    finish_reason: str | None


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class ScoringOutput:
    score: float


Pooled = TypeVar("Pooled", EmbeddingOutput, ScoringOutput)


@dataclass(frozen=True)
class PoolingRequestOutput(Generic[Pooled]):
    """What `embed` gives for a text, or `score` for a document."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: Pooled
