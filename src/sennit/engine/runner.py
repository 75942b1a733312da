"""Turns a step's chunks into one native call, and its results back into tokens and logprobs."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from sennit import _native
from sennit.cache.manager import CacheManager
from sennit.engine.outputs import LogprobRow
from sennit.engine.scheduler import Chunk
from sennit.plan.formats import Array
from sennit.plan.recorder import Recorder

# A chunk's new tokens, each with its logprobs if they were asked for. None, at the end, marks bad logits.
Result = list[tuple[int | None, LogprobRow | None]]


class Runner:
    def __init__(self, recorder: Recorder, cache: CacheManager, threads: int, vocab_size: int) -> None:
        self.pool = _native.ThreadPool(threads)
        self.native_seconds = 0.0
        self.num_outputs = 0  # rows of logits in the latest step
        self.plan = recorder.plan
        self._labels = recorder.labels
        self._pool_views = [pool.view() for pool in cache.pools]
        self._tap_pages, self._tap_ends = cache.tap_pool.view(), recorder.tap_ends
        self._vocab_size = vocab_size
        self._batch, self._acceptance_batch = _native.Batch(), _native.Batch()
        self._acceptance = recorder.acceptance

    def run(self, chunks: list[Chunk]) -> list[Result]:
        """Compute the chunks, and extend their requests' prompt logprobs."""
        batch = self._batch
        batch.clear()
        wanted = [self._add(chunk) for chunk in chunks]
        depths = {chunk.sequence.request.last_point for chunk in chunks}
        stop = None if None in depths else max(self._tap_ends[point or 0] for point in depths)
        self.native_seconds += self.plan.run(self.pool, batch, stop)
        outputs = batch.output_tokens()
        tokens, self.num_outputs = iter(outputs), len(outputs)
        results: list[Result] = []
        for chunk, (scored, sampled) in zip(chunks, wanted, strict=True):
            failed = None in [next(tokens) for _ in scored]
            if scored:
                prompt_logprobs = chunk.sequence.request.output.prompt_logprobs
                assert prompt_logprobs is not None
                prompt_logprobs.extend(scored)
            result = [(next(tokens), logprobs) for logprobs in sampled]
            agreed = 0
            while agreed < len(chunk.draft) and result[agreed][0] == chunk.draft[agreed]:
                agreed += 1
            results.append([(None, None)] if failed else result[: agreed + 1])
        return results

    def apply_accepted(self, chunks: list[Chunk]) -> None:
        """Bring recurrent state up to the ends of the chunks that were just run."""
        if self._acceptance is None or not any(chunk.num_accepted for chunk in chunks):
            return
        batch, row = self._acceptance_batch, 0
        batch.clear()
        for chunk in chunks:
            if count := chunk.num_accepted:
                tables = [holding.acceptance_table(count) for holding in chunk.lease.holdings]
                batch.add_sequence(chunk.draft[:count], chunk.end - count, tables)
                batch.pick(row, count)
            row += len(chunk.draft)
        self.native_seconds += self._acceptance.plan.run(self.pool, batch)

    @property
    def num_chunk_tables(self) -> int:
        return self._batch.num_chunk_tables

    @contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        totals: dict[str, float] = {}
        self.plan.set_profiling(True)
        try:
            yield totals
            for label, seconds in zip(self._labels, self.plan.seconds(), strict=True):
                totals[label] = totals.get(label, 0.0) + seconds
        finally:
            self.plan.set_profiling(False)

    def _add(self, chunk: Chunk) -> tuple[list[LogprobRow], list[LogprobRow | None]]:
        """Returns the rows that scoring will fill, and for each token to be sampled the row for its logprobs."""
        batch, sequence, start, end = self._batch, chunk.sequence, chunk.start, chunk.end
        request = sequence.request
        tables = []
        for track, holding in enumerate(chunk.lease.holdings):
            tables.append(holding.table)
            if holding.copy is not None:
                batch.copy(self._pool_views[track], *holding.copy)
        allowed = None
        if sequence.constraint is not None and end == len(sequence.tokens):
            allowed = sequence.constraint.allowed(chunk.draft)
            del chunk.draft[len(allowed) - 1 :]
        batch.add_sequence(sequence.tokens[start:end] + chunk.draft, start, tables)
        if chunk.draft:
            batch.pick(batch.num_rows - len(chunk.draft), len(chunk.draft))
        for point, tap in chunk.lease.taps.items():
            batch.tap(point, tap.table[start // _native.PAGE_TOKENS :])
            if tap.copy is not None:
                batch.copy(self._tap_pages, *tap.copy)

        scored: list[LogprobRow] = []
        if (
            request.params.prompt_logprobs is not None
            and (first := sequence.first_unscored) is not None
            and first < end
        ):
            targets = request.prompt.token_ids[first + 1 : end + 1]
            values, ids = self._logprob_arrays(len(targets), request.params.prompt_logprobs)
            batch.score(first - start, targets, values, ids)
            scored = [LogprobRow(*row, request.tokenizer) for row in zip(values, ids, strict=True)]
        if sequence.sampler is None or end < len(sequence.tokens):
            return scored, []
        count = 1 + len(chunk.draft)
        if request.params.logprobs is None:
            batch.sample(sequence.sampler, count, allowed=allowed)
            return scored, [None] * count
        values, ids = self._logprob_arrays(count, request.params.logprobs)
        batch.sample(sequence.sampler, count, values, ids, allowed)
        return scored, [LogprobRow(*row, request.tokenizer) for row in zip(values, ids, strict=True)]

    def _logprob_arrays(self, rows: int, num_top: int) -> tuple[Array, Array]:
        num_top = min(num_top, self._vocab_size)
        values = np.empty((rows, 1 + (self._vocab_size if num_top < 0 else num_top)), np.float32)
        return values, np.empty((rows, 2 + max(num_top, 0)), np.int32)
