"""One step after another. Not thread-safe: `EngineThread` gives it a thread of its own."""

import time
from dataclasses import dataclass
from typing import Any

from sennit.engine.loader import LoadedModel
from sennit.engine.pacer import Pacer
from sennit.engine.proposers import PromptLookup
from sennit.engine.request import Request, Sequence
from sennit.engine.runner import Result
from sennit.engine.scheduler import Chunk, Scheduler
from sennit.engine.speculation import Speculator
from sennit.engine.taps import Courier
from sennit.errors import DeadEndError, GenerationError

# With only connectors to wait for, new commands are still seen this often.
_BACKLOG_WAIT_SECONDS = 0.01


@dataclass(frozen=True)
class Stats:
    """Counters run from the engine's start."""

    num_running: int
    num_waiting: int
    num_steps: int
    num_prompt_tokens: int  # of the requests received
    num_cached_tokens: int  # those of them that came from the prefix cache
    num_computed_tokens: int  # that went through the model, apart from rejected drafts
    num_generated_tokens: int
    num_drafted_tokens: int  # that were verified
    num_accepted_tokens: int
    num_preemptions: int
    num_chunk_tables: int  # one a step for a model with recurrent layers, and none for others
    step_seconds: float
    native_seconds: float  # the part of step_seconds inside the plan's replay
    weight_bytes: int
    cache_bytes: int  # committed
    cache_budget_bytes: int
    cache_group_bytes: dict[str, int]  # in use by sequences or by the prefix tree


class EngineCore:
    def __init__(self, model: LoadedModel) -> None:
        options = model.options
        self.model = model
        self.scheduler = Scheduler(
            model.cache, options.max_num_seqs, prefix_caching=options.enable_prefix_caching
        )
        self._num_steps = self._num_prompt_tokens = self._num_computed_tokens = self._num_generated_tokens = 0
        self._step_seconds = 0.0
        self._courier, self._array_courier = Courier(), Courier()  # arrays never wait for a slow connector
        self._pacer = Pacer(model.work, options.max_step_seconds) if options.max_step_seconds else None
        self._speculator = None
        if options.speculation is not False:
            proposer = PromptLookup() if options.speculation is True else options.speculation
            self._speculator = Speculator(
                proposer, model.cache, model.work, model.decoder.vocab_size, model.limits.max_model_len
            )

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        self._num_prompt_tokens += request.num_prompt_tokens
        if request.taps is not None:
            courier = self._array_courier if request.taps.returns_arrays else self._courier
            request.open_streams(request.taps, courier, self.model.decoder.num_layers)
        self.scheduler.add(request)

    def abort(self, request: Request, error: BaseException | None = None) -> None:
        """Stop a request, unless it is done. Its future is cancelled, or fails with `error`."""
        if not request.num_unfinished:
            return
        for sequence in request.sequences:
            if sequence.output.finish_reason is None or sequence.lease is not None:
                sequence.output.finish_reason = sequence.output.finish_reason or "abort"
                self.scheduler.finish(sequence)
        request.fail(error)

    def step(self, max_tokens: int | None = None) -> None:
        started = time.perf_counter()
        scheduler, runner = self.scheduler, self.model.runner
        max_tokens = max_tokens or self.model.options.max_num_batched_tokens
        if self._pacer is not None:
            max_tokens = self._pacer.limit(scheduler, max_tokens)
        chunks = scheduler.schedule(max_tokens)
        if not chunks:
            courier = self._courier if self._courier.is_behind else self._array_courier
            return courier.wait(_BACKLOG_WAIT_SECONDS)
        if self._speculator is not None:
            self._speculator.draft(chunks, max_tokens)
        results = runner.run(chunks)
        if self._pacer is not None:
            self._pacer.observe(chunks, runner.num_outputs, time.perf_counter() - started)
        errors = [self._append(chunk, result) for chunk, result in zip(chunks, results, strict=True)]
        runner.apply_accepted(chunks)
        for chunk in chunks:
            if chunk.sequence.stream is not None:
                chunk.sequence.stream.send_rows(chunk.lease, chunk.end)
            scheduler.commit(chunk)
            self._num_computed_tokens += chunk.end - chunk.start
        for chunk, error in zip(chunks, errors, strict=True):
            sequence = chunk.sequence
            if sequence.lease is None:  # another sample of its request has just failed
                continue
            if error is not None:
                self.abort(sequence.request, error)
            elif sequence.output.finish_reason is not None:
                self._finish(sequence)
        self._num_steps += 1
        self._step_seconds += time.perf_counter() - started

    def load_weights(self, weights: Any) -> None:
        """Running requests go on from their tokens so far, as if on a fresh engine."""
        tensors = self.model.checked_update(weights)
        self.scheduler.forget()
        self.model.weights.load(tensors, self.model.runner.pool)

    def stats(self) -> Stats:
        scheduler, cache = self.scheduler, self.model.cache
        group_bytes: dict[str, int] = {}
        for group, pool in zip(cache.layout.groups, cache.pools, strict=True):
            group_bytes[group.spec.kind] = (
                group_bytes.get(group.spec.kind, 0) + pool.num_live * pool.unit_bytes
            )
        group_bytes["hidden"] = cache.tap_pool.num_live * cache.tap_pool.unit_bytes
        return Stats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_steps=self._num_steps,
            num_prompt_tokens=self._num_prompt_tokens,
            num_cached_tokens=scheduler.num_cached_tokens,
            num_computed_tokens=self._num_computed_tokens,
            num_generated_tokens=self._num_generated_tokens,
            num_drafted_tokens=self._speculator.num_drafted if self._speculator else 0,
            num_accepted_tokens=self._speculator.num_accepted if self._speculator else 0,
            num_preemptions=scheduler.num_preemptions,
            num_chunk_tables=self.model.runner.num_chunk_tables,
            step_seconds=self._step_seconds,
            native_seconds=self.model.runner.native_seconds,
            weight_bytes=self.model.weights.num_bytes,
            cache_bytes=cache.budget.committed_bytes,
            cache_budget_bytes=cache.budget.limit_bytes,
            cache_group_bytes=group_bytes,
        )

    def _append(self, chunk: Chunk, result: Result) -> BaseException | None:
        """Give a sequence its new tokens, and move the chunk's end past the drafted ones among them."""
        sequence = chunk.sequence
        if sequence.stream is not None and sequence.stream.error is not None:
            return sequence.stream.error
        if not result and chunk.end == sequence.request.max_length:
            sequence.emit("", [], None, "length")
        for index, (token, logprobs) in enumerate(result):
            chunk.num_accepted, chunk.end = index, chunk.end + (index > 0)
            if token is None:
                failure = f"the request failed by token {chunk.end}"
                if sequence.has_a_choice(self.model.decoder.vocab_size):
                    return GenerationError(f"{failure}: its logits are NaN or infinite; check the weights")
                return DeadEndError(
                    f"{failure}: no token is allowed; loosen its grammar, min_tokens or logit_bias"
                )
            metrics = sequence.request.output.metrics
            metrics.first_token_time = metrics.first_token_time or time.perf_counter()
            self._num_generated_tokens += 1
            sequence.append(token, logprobs)
            if sequence.output.finish_reason is not None:
                break
        if self._speculator is not None:
            self._speculator.observe(chunk)
        return None

    def _finish(self, sequence: Sequence) -> None:
        request = sequence.request
        self.scheduler.finish(sequence)
        if sequence.stream is not None:
            sequence.stream.finish(sequence.tokens)
        if not request.num_unfinished:
            request.streams[0].courier.send(request.succeed) if request.streams else request.succeed()
