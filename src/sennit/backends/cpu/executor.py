"""Runs a lowered program: one native call a step, with the GIL released."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from sennit import _native
from sennit.backends.cpu.lowering import Lowered
from sennit.program import ops
from sennit.program.formats import Array
from sennit.program.program import Program
from sennit.program.step import (
    ALL_TOKENS,
    NO_TOKEN,
    OK,
    Logprobs,
    Reply,
    Sampler,
    Status,
    StepInput,
    StepResult,
)


def _native_sampler(sampler: Sampler) -> _native.Sampler:
    settings = dict(vars(sampler))
    tokens, num_prompt_tokens = settings.pop("tokens"), settings.pop("num_prompt_tokens")
    bias = settings.pop("logit_bias")
    settings["end_tokens"] = sorted(sampler.end_tokens)
    return _native.Sampler(
        tokens[:num_prompt_tokens],
        reply=tokens[num_prompt_tokens:],
        bias_tokens=list(bias),
        bias_values=list(bias.values()),
        **settings,
    )


class CpuExecutor:
    def __init__(
        self, program: Program, lowered: Lowered, pools: Sequence[Array], threads: _native.ThreadPool
    ) -> None:
        self.program = program
        self._lowered, self._plan, self._threads = lowered, lowered.plan, threads
        self._seats = _native.Seats(pools)
        self._samplers: dict[int, Sampler | None] = {}  # by seat
        self._vocab_size = next((op.logits.width for op in program.head if isinstance(op, ops.Sample)), 0)

    @property
    def num_chunk_tables(self) -> int:
        return self._seats.num_chunk_tables

    def run(self, step: StepInput) -> StepResult:
        if step.arrivals:
            self._seat(step)
        logprobs = self._new_logprobs(step) if step.num_top else {}
        tokens, seconds = self._seats.run(
            self._plan,
            self._threads,
            step,
            logprobs,
            None if step.last_tap is None else self._lowered.tap_ends[step.last_tap],
        )
        statuses = [OK] * len(tokens)
        if NO_TOKEN in tokens:
            statuses = [self._status(step, index, token) for index, token in enumerate(tokens)]
        return StepResult(tokens, statuses, logprobs, seconds)

    def decode_loop(self, step: StepInput, max_tokens: int) -> "CpuDecodeLoop":
        return CpuDecodeLoop(self._plan, self._threads, step, max_tokens)

    def write(self, name: Hashable, rows: Array) -> None:
        self._lowered.array(self.program.inputs[name])[: len(rows)] = rows

    def read(self, name: Hashable, num_rows: int) -> Array:
        return self._lowered.array(self.program.outputs[name])[:num_rows]

    @contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        totals: dict[str, float] = {}
        self._plan.set_profiling(on=True)
        try:
            yield totals
            for label, seconds in zip(self._lowered.labels, self._plan.seconds(), strict=True):
                totals[label] = totals.get(label, 0.0) + seconds
        finally:
            self._plan.set_profiling(on=False)

    def _seat(self, step: StepInput) -> None:
        self._samplers.update(step.arrivals)
        for seat, sampler in step.arrivals.items():
            self._seats.arrive(seat, None if sampler is None else _native_sampler(sampler))

    def _new_logprobs(self, step: StepInput) -> dict[int, Logprobs]:
        logprobs = {}
        for index, wanted in step.num_top.items():
            num_top = 0 if wanted == ALL_TOKENS else min(wanted, self._vocab_size)
            num_others = self._vocab_size if wanted == ALL_TOKENS else num_top
            logprobs[index] = Logprobs(np.empty(1 + num_others, np.float32), np.empty(2 + num_top, np.int32))
        return logprobs

    def _status(self, step: StepInput, index: int, token: int) -> Status:
        """The kernel only says that it found no token. If the settings allowed one, the logits are at fault."""
        if token != NO_TOKEN:
            return Status.OK
        row = step.output_rows[index]
        sequence = bisect_right(step.row_starts, row) - 1
        sampler = self._samplers.get(step.seats[sequence])
        if sampler is None or step.output_targets[index] != NO_TOKEN:
            return Status.NOT_FINITE
        length = step.positions[sequence] + row - step.row_starts[sequence] + 1
        if sampler.allows_a_token(length, step.allowed.get(index), self._vocab_size):
            return Status.NOT_FINITE
        return Status.NOTHING_ALLOWED


class CpuDecodeLoop:
    """Its steps follow each other in native code."""

    def __init__(
        self, plan: _native.Plan, threads: _native.ThreadPool, step: StepInput, max_tokens: int
    ) -> None:
        self._plan, self._threads = plan, threads
        self._tokens = np.empty((len(step.seats), max_tokens), np.int32)
        self._logprobs = np.empty(self._tokens.shape, np.float32)
        self._loop = _native.DecodeLoop()
        tables: dict[int, dict[int, list[int]]] = {seat: {} for seat in step.seats}
        for seat, track, _, entries in step.each_table_change():
            tables[seat][track] = entries
        for index, (seat, position) in enumerate(zip(step.seats, step.positions, strict=True)):
            sampler = step.arrivals[seat]
            assert sampler is not None
            by_track = [tables[seat].get(track, []) for track in range(max(tables[seat], default=-1) + 1)]
            self._loop.add(
                _native_sampler(sampler), by_track, position, self._tokens[index], self._logprobs[index]
            )

    @property
    def num_steps(self) -> int:
        return self._loop.num_steps

    @property
    def num_computed_tokens(self) -> int:
        return self._loop.num_computed_tokens

    def run(self, max_steps: int) -> int:
        return self._loop.run(self._plan, self._threads, max_steps)

    def replies(self) -> list[Reply]:
        return [
            Reply([], [], Status.NOT_FINITE)
            if length is None
            else Reply(tokens[:length].tolist(), logprobs[:length].tolist(), Status.OK)
            for tokens, logprobs, length in zip(
                self._tokens, self._logprobs, self._loop.lengths(), strict=True
            )
        ]
