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

# A chunk's sampled token, if it has one, with that token's logprobs if they were asked for.
Result = tuple[int | None, LogprobRow | None]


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
        self._batch = _native.Batch()

    def run(self, chunks: list[Chunk]) -> list[Result | None]:
        """Compute the chunks, and extend their requests' prompt logprobs. None marks logits gone wrong."""
        batch = self._batch
        batch.clear()
        wanted = [self._add(chunk) for chunk in chunks]
        depths = {chunk.sequence.request.last_point for chunk in chunks}
        stop = None if None in depths else max(self._tap_ends[point or 0] for point in depths)
        self.native_seconds += self.plan.run(self.pool, batch, stop)
        outputs = batch.output_tokens()
        tokens, self.num_outputs = iter(outputs), len(outputs)
        results: list[Result | None] = []
        for chunk, (scored, samples, logprobs) in zip(chunks, wanted, strict=True):
            failed = False
            if scored:
                failed = None in [next(tokens) for _ in scored]
                prompt_logprobs = chunk.sequence.request.output.prompt_logprobs
                assert prompt_logprobs is not None
                prompt_logprobs.extend(scored)
            token = next(tokens) if samples else None
            results.append(None if failed or (samples and token is None) else (token, logprobs))
        return results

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

    def _add(self, chunk: Chunk) -> tuple[list[LogprobRow], bool, LogprobRow | None]:
        """Returns the rows that scoring will fill, whether a token is sampled, and the row for its logprobs."""
        batch, sequence, start, end = self._batch, chunk.sequence, chunk.start, chunk.end
        request = sequence.request
        tables = []
        for track, holding in enumerate(chunk.lease.holdings):
            tables.append(holding.table)
            if holding.copy is not None:
                batch.copy(self._pool_views[track], *holding.copy)
        batch.add_sequence(sequence.tokens[start:end], start, tables)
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
            return scored, False, None
        allowed = None if sequence.constraint is None else sequence.constraint.allowed()
        if request.params.logprobs is None:
            batch.sample(sequence.sampler, allowed=allowed)
            return scored, True, None
        values, ids = self._logprob_arrays(1, request.params.logprobs)
        batch.sample(sequence.sampler, 1, values, ids, allowed)
        return scored, True, LogprobRow(values[0], ids[0], request.tokenizer)

    def _logprob_arrays(self, rows: int, num_top: int) -> tuple[Array, Array]:
        num_top = min(num_top, self._vocab_size)
        values = np.empty((rows, 1 + (self._vocab_size if num_top < 0 else num_top)), np.float32)
        return values, np.empty((rows, 2 + max(num_top, 0)), np.int32)
