"""A reply with choices, as both kinds of completion give."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from sennit.engine.connectors import HiddenStatesParams
from sennit.engine.engine import Engine
from sennit.engine.outputs import Delta
from sennit.engine.request import Request
from sennit.engine.tally import Tally
from sennit.server import hidden, wire
from sennit.server.bodies import GenerationBody
from sennit.server.call import Call
from sennit.server.settings import Settings
from sennit.server.wire import ApiError, Json, Lazy, settled


class ChoicesCall(Call):
    _ID_PREFIX: ClassVar[str]
    _OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, engine: Engine, settings: Settings, body: GenerationBody, taps: HiddenStatesParams | None
    ) -> None:
        super().__init__(engine, settings, body, taps)
        self._head = {
            "id": f"{self._ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self._CHUNK_OBJECT if body.stream else self._OBJECT,
            "created": int(time.time()),
            "model": settings.model_name,
        }
        self._num_streamed_tokens = 0

    def lazy_response(self) -> Lazy:
        samples = [(request, sample) for request in self.requests for sample in self.result(request).outputs]

        def choices() -> Iterator[Lazy]:
            for index, (request, sample) in enumerate(samples):
                whole = Delta(
                    sample.index, sample.text, sample.token_ids, sample.logprobs, sample.finish_reason
                )
                choice = self._choice(index, request, whole)
                assert choice is not None
                yield Lazy(choice | hidden.choice_fields(request, sample.hidden_states))

        num_tokens = sum(len(sample.token_ids) for _, sample in samples)
        reply = Lazy(self._head, choices=choices(), usage=self._usage(num_tokens), **self._top_fields())
        reply |= dict.fromkeys(("service_tier", "system_fingerprint"))
        path = samples[0][1].hidden_states
        reply["kv_transfer_params"] = {"hidden_states_path": str(path)} if isinstance(path, Path) else None
        if self._body.timings_per_token:
            reply["timings"] = _timings(Tally.of(self.requests))
        return reply

    def events(self, position: int, delta: Delta) -> bytes:
        self._num_streamed_tokens += len(delta.token_ids)
        choice = self._choice(position * self._body.n + delta.index, self.requests[position], delta)
        if choice is None:
            return b""
        chunk = {**self._head, "choices": [settled(Lazy(choice))], **self._top_fields()}
        if (options := self._body.stream_options).include_usage:
            chunk["usage"] = (
                self._usage(self._num_streamed_tokens) if options.continuous_usage_stats else None
            )
        if self._body.timings_per_token:
            chunk["timings"] = _timings(Tally.of([self.requests[position]]))
        return wire.event(chunk)

    def closing(self, error: ApiError | None) -> bytes:
        last = b""
        if error is not None:
            last = wire.event(error.body())
        elif self._body.stream_options.include_usage:
            last = wire.event({**self._head, "choices": [], "usage": self._usage(self._num_streamed_tokens)})
        return last + b"data: [DONE]\n\n"

    @abstractmethod
    def _choice(self, index: int, request: Request, delta: Delta) -> Json | None:
        """What a delta adds to a choice. Without streaming, one delta holds the whole sample."""

    def _top_fields(self) -> Json:
        """What the reply, or its next chunk, has beside the choices."""
        return {}

    def _ending(self, request: Request, delta: Delta) -> Json:
        stop_reason = delta.finish_reason and request.output.outputs[delta.index].stop_reason
        return {"finish_reason": delta.finish_reason, "stop_reason": stop_reason}

    def _usage(self, num_completion_tokens: int) -> Json:
        num_prompt_tokens = sum(request.num_prompt_tokens for request in self.requests)
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_completion_tokens,
            "total_tokens": num_prompt_tokens + num_completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(x.output.num_cached_tokens for x in self.requests)
            },
        }


def _timings(tally: Tally) -> Json:
    """Under llama-server's names."""
    num_computed, prompt_seconds = tally.prompt_tokens - tally.cached_tokens, tally.first_token_seconds or 0.0
    return {
        "cache_n": tally.cached_tokens,
        "prompt_n": num_computed,
        "prompt_ms": 1000 * prompt_seconds,
        "prompt_per_second": prompt_seconds and num_computed / prompt_seconds,
        "predicted_n": tally.generated_tokens,
        "predicted_ms": 1000 * tally.decode_seconds,
        "predicted_per_second": tally.tokens_per_second or 0.0,
        "draft_n": tally.drafted_tokens,
        "draft_n_accepted": tally.accepted_tokens,
    }
