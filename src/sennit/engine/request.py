"""A request and its sequences, one per sample."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sennit.cache.key import CacheKey, Provenance
from sennit.cache.manager import Lease
from sennit.engine.connectors import RowsHeader
from sennit.engine.constraint import Constraint
from sennit.engine.outputs import CompletionOutput, Delta, LogprobRow, RequestMetrics, RequestOutput
from sennit.engine.params import SamplingParams
from sennit.engine.stops import StopFinder, Stops
from sennit.engine.taps import Courier, RowStream, Taps
from sennit.program.step import Sampler
from sennit.text import Detokenizer, Tokenizer

if TYPE_CHECKING:
    from sennit.engine.queue import Share

# Below this, 1 / temperature overflows fp32, and sampling is greedy in effect.
_MIN_TEMPERATURE = 1e-30
# A step leaves the CPU's caches cold. So text that nobody waits for is made for many tokens at a time.
_DECODED_TOGETHER = 32
_serial = itertools.count()


def make_sampler(
    params: SamplingParams,
    tokens: list[int],
    *,
    num_prompt_tokens: int,
    seed: int,
    sample_index: int,
    end_tokens: frozenset[int],
) -> Sampler:
    is_greedy = params.temperature <= _MIN_TEMPERATURE or params.top_k == 1
    return Sampler(
        tokens=tokens,
        num_prompt_tokens=num_prompt_tokens,
        temperature=0 if is_greedy else params.temperature,
        top_p=max(params.top_p, 1e-30),
        min_p=params.min_p,
        top_k=params.top_k,
        repetition_penalty=min(max(params.repetition_penalty, 1e-30), 1e30),  # else fp32 makes NaN
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        seed=seed,
        sample_index=sample_index,
        processed_logprobs=params.logprobs_mode == "processed_logprobs",
        min_tokens=params.min_tokens,
        end_tokens=end_tokens,
        logit_bias=params.logit_bias or {},
    )


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None
    boundaries: tuple[int, ...] = ()  # where later prompts are likely to part from this one
    cache_salt: str | None = None
    is_chat: bool = False
    kept_tokens: frozenset[int] = frozenset()  # special tokens that the reply's text never skips
    token_types: list[int] | None = None  # for an encoder, unless all are 0


class Request:
    """One prompt and its samples. Once it is submitted, only the engine's thread changes it.

    `future` settles exactly once, when `num_unfinished` has fallen to zero or the request has failed.
    `on_delta` runs on the engine's thread, so it must be quick.
    """

    cache_key: CacheKey  # once a scheduler has it
    share: Share  # likewise

    # A step finds the CPU's caches cold, and slots save a miss for each object.
    __slots__ = (
        "__weakref__", "_sequences", "cache_key", "constraint", "future", "generates", "last_tap",
        "max_chunk_tokens", "max_length", "num_accepted_tokens", "num_cached_tokens",
        "num_drafted_tokens", "num_prompt_tokens", "num_unfinished", "on_delta", "output", "params",
        "prompt", "seed", "share", "stop_tokens", "stops", "streams", "taps", "tokenizer",
    )  # fmt: skip

    def __init__(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        max_length: int,
        end_tokens: frozenset[int],
        tokenizer: Tokenizer | None,
        on_delta: Callable[[Delta], object] | None = None,
        constraint: Constraint | None = None,
        taps: Taps | None = None,
        stops: Stops | None = None,
    ) -> None:
        self.prompt = prompt
        self.params = params
        self.num_prompt_tokens = len(prompt.token_ids)
        self.max_length = max_length  # of prompt and reply together
        self.stop_tokens = frozenset(params.stop_token_ids or ()) | (
            frozenset() if params.ignore_eos else end_tokens
        )
        self.tokenizer = tokenizer if params.detokenize else None
        self.on_delta = on_delta
        self.constraint = constraint
        self.stops = stops
        self.seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self.generates = max_length > self.num_prompt_tokens
        self.num_cached_tokens = 0  # when its first sample started
        self.num_drafted_tokens = self.num_accepted_tokens = 0
        self.taps = taps
        self.max_chunk_tokens = max_length if taps is None else taps.max_chunk_tokens
        self.last_tap: int | None = None  # a track, if nothing after its tap is needed
        if taps is not None and not self.generates and params.prompt_logprobs is None:
            self.last_tap = max(taps.tracks)
        self.streams: list[RowStream] = []  # by sample, once an engine has it
        self.future: Future[RequestOutput] = Future()
        self.num_unfinished = params.n
        self._sequences: list[Sequence] | None = None
        self.output = RequestOutput(
            request_id=str(next(_serial)),
            prompt=prompt.text,
            prompt_token_ids=prompt.token_ids,
            outputs=[
                CompletionOutput(index, logprobs=None if params.logprobs is None else [])
                for index in range(params.n)
            ],
            metrics=RequestMetrics(time.perf_counter()),
            prompt_logprobs=None if params.prompt_logprobs is None else [None],
        )

    @property
    def sequences(self) -> list[Sequence]:
        """Made at first use. They point back here, and that cycle would keep a refused request in memory."""
        if self._sequences is None:
            self._sequences = [Sequence(self, index) for index in range(self.params.n)]
        return self._sequences

    def key_under(self, provenance: Provenance, *, is_shared: bool) -> CacheKey:
        """Unless it `is_shared` with other requests, only its own samples can find what it caches."""
        skips_layers = self.taps is not None and self.taps.skips_layers
        return CacheKey(
            provenance,
            salt=self.prompt.cache_salt,
            last_tap=self.last_tap if skips_layers else None,
            request_id=None if is_shared else self.output.request_id,
        )

    def open_streams(self, taps: Taps, courier: Courier) -> None:
        for sequence in self.sequences:
            header = RowsHeader(
                self.output.request_id,
                sequence.index,
                taps.layers,
                taps.hidden_size,
                taps.dtype,
                self.num_prompt_tokens,
            )
            sequence.stream = RowStream(taps, header, courier)
            self.streams.append(sequence.stream)

    def succeed(self) -> None:
        for output, stream in zip(self.output.outputs, self.streams, strict=False):
            if stream.error is not None:
                return self.fail(stream.error)
            output.hidden_states = stream.result
        self.output.finished = True
        self.output.metrics.finished_time = time.perf_counter()
        self._sequences = []  # they point back here, and a cycle would keep them until a collection
        self.future.set_result(self.output)

    def fail(self, error: BaseException | None) -> None:
        """Without an error, the future is cancelled."""
        self.num_unfinished, self._sequences = 0, []
        for stream in self.streams:
            stream.abort()
        if error is None:
            self.future.cancel()
        elif not self.future.done():
            self.future.set_exception(error)


class Sequence:
    """One sample of a request: its tokens so far, and its output.

    It has a lease exactly while it is running. `tokens` only grows, so a preempted sequence loses nothing
    but time. While it generates, its last token has not yet been through the model.
    """

    __slots__ = (
        "__weakref__", "_detokenizer", "_num_undecoded", "_pieces", "_stops", "constraint",
        "has_started", "index", "lease", "needs_empty_cache", "output", "request", "seat", "stalled_at",
        "stream", "tokens",
    )  # fmt: skip

    def __init__(self, request: Request, index: int) -> None:
        params = request.params
        self.request = request
        self.index = index
        self.output = request.output.outputs[index]
        self.tokens = request.prompt.token_ids  # shared until `start`
        self.lease: Lease | None = None  # while running
        self.seat = 0  # in the executor, likewise
        self.constraint: Constraint | None = None  # once started, if it generates
        self.stream: RowStream | None = None
        self.has_started = False
        self.stalled_at = -1  # the position at which it last ran out of memory with nothing else running
        self.needs_empty_cache = False  # that happened twice with no gain, so it starts over and runs alone
        self._pieces: list[str] = []
        self._num_undecoded = 0  # of the latest tokens
        self._detokenizer = (
            None
            if request.tokenizer is None
            else Detokenizer(
                request.tokenizer,
                skip_special_tokens=params.skip_special_tokens,
                kept_tokens=request.prompt.kept_tokens,
                # A grammar has the last word on how the text starts.
                strip_leading_space=request.prompt.is_chat and request.constraint is None,
            )
        )
        self._stops: StopFinder | None = None
        if request.stops is not None:
            self._stops = StopFinder(request.stops, include_stop=params.include_stop_str_in_output)

    @property
    def is_decoding(self) -> bool:
        """It has begun its reply, and only its last token is still to compute."""
        return (
            self.lease is not None
            and self.lease.num_computed + 1 == len(self.tokens) > self.request.num_prompt_tokens
        )

    @property
    def is_held(self) -> bool:
        return self.stream is not None and self.stream.must_wait

    @property
    def first_unscored(self) -> int | None:
        """The first position whose logits the prompt's logprobs still need. The first sample gives them."""
        scored = self.request.output.prompt_logprobs
        if scored is None or self.index or len(scored) == self.request.num_prompt_tokens:
            return None
        return len(scored) - 1

    def start(self) -> None:
        """Called at first admission, so that a long queue holds little memory."""
        request = self.request
        self.has_started = True
        self.tokens = list(self.tokens)
        if request.generates and request.constraint is not None:
            self.constraint = request.constraint.copy()

    def sampler(self) -> Sampler | None:
        request = self.request
        if not request.generates:
            return None
        return make_sampler(
            request.params,
            self.tokens,
            num_prompt_tokens=request.num_prompt_tokens,
            seed=request.seed,
            sample_index=self.index,
            end_tokens=request.stop_tokens,
        )

    def append(self, token: int, logprobs: LogprobRow | None) -> None:
        """Add a sampled token. Sets `output.finish_reason` if it is the last."""
        request, output = self.request, self.output
        if not output.token_ids and request.output.metrics.first_token_time is None:
            request.output.metrics.first_token_time = time.perf_counter()
        self.tokens.append(token)
        output.token_ids.append(token)
        if output.logprobs is not None and logprobs is not None:
            output.logprobs.append(logprobs)
        if self.constraint is not None:
            self.constraint.accept(token)
        is_stop_token = token in request.stop_tokens
        self._num_undecoded += 1
        is_watched = request.on_delta is not None or self._stops is not None
        text = self._detokenize() if is_watched or self._num_undecoded >= _DECODED_TOGETHER else ""
        reason = None
        if self._stops is not None and self._stops.found is not None:
            reason = "stop"
            output.stop_reason = self._stops.found
        elif is_stop_token:
            reason = "stop"
            output.stop_reason = token if token in (request.params.stop_token_ids or ()) else None
        elif self.constraint is not None and self.constraint.is_complete:
            reason = "stop"
        elif len(self.tokens) >= request.max_length:
            reason = "length"
        if is_watched or text or reason is not None:
            self.emit(text, [token], logprobs, reason)

    def emit(
        self, text: str, token_ids: list[int], logprobs: LogprobRow | None, finish_reason: str | None
    ) -> None:
        if finish_reason is not None:
            stops = self._stops
            if self._detokenizer is not None and (stops is None or stops.found is None):
                text += self._detokenize() + (stops.flush() if stops else "") + self._detokenizer.flush()
            self.output.text = "".join(self._pieces) + text
            self.output.finish_reason = finish_reason
        self._pieces.append(text)
        if self.request.on_delta is not None:
            rows = None if logprobs is None else [logprobs]
            self.request.on_delta(Delta(self.index, text, token_ids, rows, finish_reason))

    def _detokenize(self) -> str:
        """The text that the tokens since the last call make safe to show."""
        request, detokenizer, stops = self.request, self._detokenizer, self._stops
        tokens, self._num_undecoded = self.tokens[len(self.tokens) - self._num_undecoded :], 0
        if detokenizer is None:
            return ""
        if tokens and tokens[-1] in request.stop_tokens and not request.params.include_stop_str_in_output:
            tokens.pop()
        if stops is None:
            return detokenizer.extend(tokens)
        may_stop = len(self.output.token_ids) > request.params.min_tokens
        return "".join(stops.push(token, detokenizer.push(token), may_stop=may_stop) for token in tokens)
