"""One step after another. Not thread-safe: `EngineThread` gives it a thread of its own."""

import time
from dataclasses import dataclass
from typing import Any

from sennit.cache.archive import Archive
from sennit.cache.manager import held_bytes
from sennit.engine.constraint import Constraint
from sennit.engine.outputs import LogprobRow
from sennit.engine.pacer import Pacer
from sennit.engine.queue import Share
from sennit.engine.request import Request, Sequence
from sennit.engine.scheduler import Chunk, Scheduler
from sennit.engine.speculation import Speculator
from sennit.engine.steps import build_acceptance, build_step, count_gained
from sennit.engine.taps import Courier
from sennit.errors import DeadEndError, GenerationError
from sennit.fingerprint import installation_fingerprint
from sennit.load.loader import LoadedModel
from sennit.program.step import NO_TOKEN, OK, Status, StepResult
from sennit.proposers import PromptLookup

# With only connectors or the disk to wait for, new commands are still seen this often.
_BACKLOG_WAIT_SECONDS = 0.01


@dataclass(frozen=True)
class Stats:
    """Counters run from the engine's start."""

    num_running: int
    num_waiting: int
    num_steps: int
    num_prompt_tokens: int  # of the requests received
    num_cached_tokens: int  # those of them that came from the prefix cache
    num_restored_tokens: int  # that were read into it from prefix_cache_dir
    num_computed_tokens: int  # that went through the model, apart from rejected drafts
    num_generated_tokens: int
    num_drafted_tokens: int  # that were verified
    num_accepted_tokens: int
    num_preemptions: int
    num_chunk_tables: int  # one a step for a model with recurrent layers, and none for others
    step_seconds: float
    native_seconds: float  # the part of step_seconds inside the executors
    weight_bytes: int
    cache_bytes: int  # committed
    cache_budget_bytes: int
    cache_group_bytes: dict[str, int]  # in use by sequences or by the prefix tree
    running_cache_bytes: int = 0  # in use by running sequences, so not to be evicted


def _constrained(chunk: Chunk, constraint: Constraint) -> Chunk:
    """The chunk with its grammar's masks, and with only as much of its draft as the grammar allows."""
    allowed = constraint.allowed(chunk.draft)
    return chunk._replace(allowed=allowed, draft=chunk.draft[: len(allowed) - 1])


def _failure(sequence: Sequence, status: Status, num_tokens: int) -> GenerationError:
    failed = f"the request failed by token {num_tokens}"
    if status is Status.NOTHING_ALLOWED:
        if sequence.constraint is not None and (limit := sequence.constraint.passed_limit):
            return DeadEndError(f"{failed}: its constraint passed a limit ({limit}); simplify it")
        return DeadEndError(f"{failed}: no token is allowed; loosen its grammar, min_tokens or logit_bias")
    return GenerationError(f"{failed}: its logits are NaN or infinite; check the weights")


class EngineCore:
    """Owns a loaded model, its scheduler and every unfinished request.

    Only the commit of a step writes to outputs. Between steps nothing is half done, so any other method may
    be called then. A request's own fault fails that request, and whatever `step` raises is a fault of Sennit's.
    """

    def __init__(self, model: LoadedModel) -> None:
        options = model.options
        self.model = model
        self.archive = None
        if options.prefix_cache_dir is not None:
            self.archive = model.cache.backing = Archive(
                model.cache,
                str(options.prefix_cache_dir),
                int(options.prefix_cache_disk),
                installation_fingerprint(),
            )
        self.scheduler = Scheduler(
            model.cache,
            model.provenance,
            options.max_num_seqs,
            prefix_caching=options.enable_prefix_caching,
            archive=self.archive,
        )
        self._executor, self._acceptance = model.executors["main"], model.executors.get("acceptance")
        self._num_steps = self._num_prompt_tokens = self._num_computed_tokens = self._num_generated_tokens = 0
        self._step_start_time = self._step_seconds = self._native_seconds = 0.0
        self._courier, self._array_courier = Courier(), Courier()  # arrays never wait for a slow connector
        self._pacer = Pacer(model.work, options.max_step_seconds) if options.max_step_seconds else None
        self._speculator = self._feed_track = None
        if options.speculation is not False:
            proposer = PromptLookup() if options.speculation is True else options.speculation
            self._speculator = Speculator(proposer, model)
            self._feed_track = None if model.drafter is None else model.drafter.feed_track

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting.length)

    def add(self, request: Request, share: Share | None = None) -> None:
        self._num_prompt_tokens += request.num_prompt_tokens
        if request.taps is not None:
            courier = self._array_courier if request.taps.returns_arrays else self._courier
            request.open_streams(request.taps, courier)
        self.scheduler.add(request, share)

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
        started = self._step_start_time = time.perf_counter()
        chunks = self._schedule(max_tokens or self.model.options.max_num_batched_tokens)
        if not chunks:
            if self.archive is not None and self.archive.is_awaited:
                return self.archive.wait(_BACKLOG_WAIT_SECONDS)
            courier = self._courier if self._courier.is_behind else self._array_courier
            return courier.wait(_BACKLOG_WAIT_SECONDS)
        step = build_step(chunks, self._feed_track)
        result = self._executor.run(step)
        if self._pacer is not None:
            self._pacer.observe(chunks, len(step.output_rows), time.perf_counter() - started)
        before = self._native_seconds
        self._commit(chunks, result)
        if self._speculator is not None:
            self._speculator.end_step(chunks, self._native_seconds - before)
        self._num_steps += 1
        self._step_seconds += time.perf_counter() - started

    def load_weights(self, weights: Any) -> None:
        """Running requests go on from their tokens so far, as if on a fresh engine."""
        tensors = self.model.checked_update(weights)
        try:
            self.model.update(tensors)
        finally:
            self.scheduler.forget(self.model.provenance)

    def close(self) -> None:
        """Finish saving the cache, and return its memory to the system."""
        if self.archive is not None:
            self.archive.close()
        self.model.cache.release()
        self.model.cache.backing = self.model.cache.guest = (
            None  # a cycle would keep the pools until a collection
        )

    def stats(self) -> Stats:
        scheduler, cache, drafter = self.scheduler, self.model.cache, self.model.drafter
        guesser = self._speculator and self._speculator.guesser
        group_bytes: dict[str, int] = {}
        for group, pool in cache.group_pools.items():
            kind = group.spec.kind if group in cache.layout.groups else "draft"
            group_bytes[kind] = group_bytes.get(kind, 0) + pool.num_live * pool.unit_bytes
        return Stats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_steps=self._num_steps,
            num_prompt_tokens=self._num_prompt_tokens,
            num_cached_tokens=scheduler.num_cached_tokens,
            num_restored_tokens=self.archive.num_restored_tokens if self.archive else 0,
            num_computed_tokens=self._num_computed_tokens,
            num_generated_tokens=self._num_generated_tokens,
            num_drafted_tokens=self._speculator.num_drafted if self._speculator else 0,
            num_accepted_tokens=self._speculator.num_accepted if self._speculator else 0,
            num_preemptions=scheduler.num_preemptions,
            num_chunk_tables=self._executor.num_chunk_tables,
            step_seconds=self._step_seconds,
            native_seconds=self._native_seconds + (guesser.drafter.native_seconds if guesser else 0),
            weight_bytes=self.model.weights.num_bytes + (drafter.weights.num_bytes if drafter else 0),
            cache_bytes=cache.budget.committed_bytes,
            cache_budget_bytes=cache.budget.limit_bytes,
            cache_group_bytes=group_bytes,
            running_cache_bytes=held_bytes(each.lease for each in scheduler.running if each.lease),
        )

    def _schedule(self, max_tokens: int) -> list[Chunk]:
        if self._pacer is not None:
            max_tokens = self._pacer.limit(self.scheduler, max_tokens)
        chunks = self.scheduler.schedule(max_tokens)
        if self._speculator is not None:
            chunks = self._speculator.draft(chunks, max_tokens)
        for index, chunk in enumerate(chunks):
            if chunk.samples and chunk.sequence.constraint is not None:
                chunks[index] = _constrained(chunk, chunk.sequence.constraint)
        return chunks

    def _commit(self, chunks: list[Chunk], result: StepResult) -> None:
        """Outputs first, since a stop may cut a draft short; then the cache; then whoever is done."""
        self._native_seconds += result.seconds
        accepted: list[int] = []  # by chunk
        endings: list[tuple[Sequence, BaseException | None]] = []
        first_output = 0
        tokens, speculator = result.tokens, self._speculator
        is_observed = speculator is not None and speculator.is_observing
        is_plain = not (result.logprobs or is_observed or NO_TOKEN in tokens)
        for chunk in chunks:
            sequence, _, _, is_first, _, _, scored, samples, draft, _ = chunk
            if is_plain and samples and not (is_first or draft or scored or sequence.stream is not None):
                # Nearly every chunk of a large batch is of this kind, which gains one token and nothing else.
                sequence.append(tokens[first_output], None)
                self._num_generated_tokens += 1
                first_output += 1
                num_accepted, error = 0, None
            else:
                num_accepted, error = self._deliver(chunk, result, first_output)
                first_output += len(scored) + samples + len(draft)
            accepted.append(num_accepted)
            if error is not None or sequence.output.finish_reason is not None:
                endings.append((sequence, error))

        if self._acceptance is not None and any(accepted):
            self._native_seconds += self._acceptance.run(build_acceptance(chunks, accepted)).seconds
        for chunk, num_accepted in zip(chunks, accepted, strict=True):
            if chunk.sequence.stream is not None:
                chunk.sequence.stream.send_rows(chunk.lease, chunk.end + num_accepted)
            self.scheduler.commit(chunk, num_accepted)
            self._num_computed_tokens += chunk.end + num_accepted - chunk.start

        for sequence, error in endings:
            if sequence.lease is None:  # another sample of its request has just failed
                continue
            if error is None:
                self._finish(sequence)
            else:
                self.abort(sequence.request, error)

    def _deliver(
        self, chunk: Chunk, result: StepResult, first_output: int
    ) -> tuple[int, BaseException | None]:
        """Write a chunk's gains to its output. Returns how many drafted tokens stay, and any error."""
        sequence, request = chunk.sequence, chunk.sequence.request
        if sequence.stream is not None and sequence.stream.error is not None:
            return 0, sequence.stream.error
        if chunk.is_first:
            request.output.num_cached_tokens = request.num_cached_tokens
            metrics = request.output.metrics
            metrics.first_scheduled_time = metrics.first_scheduled_time or self._step_start_time
        num_gained, status = count_gained(chunk, result, first_output)
        first_sampled = first_output + len(chunk.scored)
        if chunk.scored and request.output.prompt_logprobs is not None:
            for output in range(first_output, first_sampled):
                request.output.prompt_logprobs.append(LogprobRow(*result.logprobs[output], request.tokenizer))

        num_appended = 0
        while num_appended < num_gained and sequence.output.finish_reason is None:
            output = first_sampled + num_appended
            row = (
                LogprobRow(*result.logprobs[output], request.tokenizer) if output in result.logprobs else None
            )
            sequence.append(result.tokens[output], row)
            num_appended += 1
        self._num_generated_tokens += num_appended
        if status is not OK and sequence.output.finish_reason is None:
            return num_appended, _failure(sequence, status, chunk.end + num_appended)
        if not request.generates and chunk.end == request.max_length:
            sequence.emit("", [], None, "length")
        num_accepted = num_appended - 1 if num_appended else 0  # the last token hasn't been through the model
        if self._speculator is not None:
            self._speculator.observe(chunk, num_accepted)
        return num_accepted, None

    def _finish(self, sequence: Sequence) -> None:
        request = sequence.request
        self.scheduler.finish(sequence)
        sequence.constraint = None  # its copy of the grammar may be large, and other samples may run long
        if sequence.stream is not None:
            sequence.stream.finish(sequence.tokens)
        if request.num_unfinished:
            return
        if request.streams:
            request.streams[0].courier.send(request.succeed)  # after the rows that it still has to write
        else:
            request.succeed()
