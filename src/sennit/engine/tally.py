"""The counts and times of some requests, for logs and for people to see."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from sennit.engine.request import Request


@dataclass(frozen=True)
class Tally:
    """It holds no text. Any thread may take one, also of requests that are still running."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    first_token_seconds: float | None
    decode_seconds: float  # from the first token on
    tokens_per_second: float | None  # of those after each sample's first

    @classmethod
    def of(cls, requests: Sequence[Request]) -> Self:
        now = time.perf_counter()
        times = [request.output.metrics for request in requests]
        lengths = [len(sample.token_ids) for request in requests for sample in request.output.outputs]
        first = min((each.first_token_time for each in times if each.first_token_time), default=None)
        decode_seconds = max(each.finished_time or now for each in times) - first if first else 0.0
        num_decoded = sum(length - 1 for length in lengths if length)
        return cls(
            prompt_tokens=sum(request.num_prompt_tokens for request in requests),
            cached_tokens=sum(request.num_cached_tokens for request in requests),
            generated_tokens=sum(lengths),
            drafted_tokens=sum(request.num_drafted_tokens for request in requests),
            accepted_tokens=sum(request.num_accepted_tokens for request in requests),
            first_token_seconds=first and first - times[0].arrival_time,
            decode_seconds=max(decode_seconds, 0.0),
            tokens_per_second=num_decoded / decode_seconds if num_decoded and decode_seconds > 0 else None,
        )
