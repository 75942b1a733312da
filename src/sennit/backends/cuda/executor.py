"""Runs a program: one copy to the device, a list of launches, and a wait only if tokens are wanted."""

import time
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from sennit.backends.cuda.builder import Builder
from sennit.backends.cuda.fusion import buffers, fuse
from sennit.backends.cuda.kernels import records, sample
from sennit.backends.cuda.launch import Call, Replay, Shape, bind_all
from sennit.backends.cuda.loop import CudaDecodeLoop
from sennit.backends.cuda.lowering import lower
from sennit.backends.cuda.memory import CudaPoolMemory, Memory, host_tensor
from sennit.backends.cuda.sampling import Reports, lower_sample
from sennit.backends.cuda.seats import Seats
from sennit.backends.cuda.tables import StepTables
from sennit.program import ops
from sennit.program.formats import BFLOAT16, Array
from sennit.program.program import Program
from sennit.program.step import NO_TOKEN, OK, Logprobs, Status, StepInput, StepResult

# Each run of a head reads its whole matrix, so it takes more rows at once than on a CPU.
_HEAD_ROWS = 128
_FIRST_STEP_WORDS = 1 << 18
_MAX_REPLAYS = 128


class CudaExecutor:
    def __init__(self, program: Program, memory: Memory, pools: Sequence[CudaPoolMemory]) -> None:
        self.program = program
        self.num_chunk_tables = 0
        self.replays: dict[Hashable, Replay] = {}  # the least recently used first
        self._memory, self._device, self._pools = memory, memory.device, pools
        self._seats = Seats(program, pools)
        self._is_recurrent = any(
            isinstance(op, ops.Convolve | ops.DeltaRule | ops.MambaScan) for op in program.body
        )
        self._profile: dict[str, float] | None = None
        self._step = self._device.zeros(_FIRST_STEP_WORDS, dtype=torch.int32)
        self._results = self._device.zeros(program.max_rows, records.RESULT_WORDS.value, dtype=torch.int32)
        self._body, self._head, self._loop = (
            Builder(memory, pools, self._step, rows)
            for rows in (program.max_rows, min(program.max_rows, _HEAD_ROWS), program.max_rows)
        )
        self._lower(program)

    def run(self, step: StepInput) -> StepResult:
        started = time.perf_counter()
        with self._device.current():
            self._seats.admit(step)
            if not step.tokens:
                self._copy_units(step)
                return StepResult([], [], {}, time.perf_counter() - started)
            shape = self._send(step)
            if not step.output_rows:
                self._replay(shape, lambda: self._body_calls(shape))
                return StepResult([], [], {}, time.perf_counter() - started)
            reports = self._run_with_head(step, shape)
            results = self._device.to_host(self._results[: len(step.output_rows)])
            self._device.synchronize()
        return self._result(step, results.numpy(), reports, started)

    def decode_loop(self, step: StepInput, max_tokens: int) -> CudaDecodeLoop:
        """The loop keeps its state in the step's tables, so it must end before another step runs."""
        rows = list(range(len(step.seats)))
        if not rows or step.output_rows != rows or len(step.tokens) != len(rows) or max_tokens < 1:
            raise ValueError(
                "a decode loop needs one row and one output for each sequence, and a token to sample"
            )
        with self._device.current():
            self._seats.admit(step, max_tokens - 1)
            shape = self._send(step, max_tokens)

        def calls() -> list[Call]:
            heads = [
                call for part in self._head_shapes(shape) for call in bind_all(self._head.launches, part)
            ]
            return [*self._body_calls(shape), *heads, *bind_all(self._loop.launches, shape)]

        return CudaDecodeLoop(
            self._device,
            self._step,
            self._tables,
            len(rows),
            max_tokens,
            lambda: self._replay((shape, "loop"), calls),
        )

    def write(self, name: Hashable, rows: Array) -> None:
        self._memory.rows(self.program.inputs[name])[: len(rows)].copy_(host_tensor(rows))

    def read(self, name: Hashable, num_rows: int) -> Array:
        rows = self._memory.rows(self.program.outputs[name])[:num_rows].cpu()
        array: Array = (
            rows.view(torch.int16).numpy().view(BFLOAT16) if rows.dtype == torch.bfloat16 else rows.numpy()
        )
        return array

    @contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        """Meanwhile each kernel is launched and waited for alone, so its time includes the launch."""
        self._profile = {}
        try:
            yield self._profile
        finally:
            self._profile = None

    def _lower(self, program: Program) -> None:
        for op in program.head:
            for _, buffer in buffers(op):
                self._memory.rows(buffer, self._head.max_rows)
        lower(self._body, fuse(program.body, program.head, list(program.outputs.values())))
        if program.head:
            *head, last = program.head
            if not isinstance(last, ops.Sample):
                raise ValueError("a program's head must end by sampling")
            lower(self._head, head)
            lower_sample(self._head, last, self._results)
            self._logits = self._memory.rows(last.logits)
            self._loop.label = last.label
            self._loop.add(sample.advance, lambda shape: (shape.outputs,), results=self._results, num_warps=1)

    def _send(self, step: StepInput, room: int = 0) -> Shape:
        self._tables = tables = StepTables(step, self._seats, self.program.max_rows, len(self._pools), room)
        self.num_chunk_tables += self._is_recurrent
        if (count := len(tables.words)) > len(self._step):
            self.replays.clear()  # their graphs hold the old address
            self._step.set_(self._device.zeros(2 * count, dtype=torch.int32))
        # PyTorch reuses pinned memory only once its copy has ended, so steps can queue behind each other.
        staged = torch.empty(count, dtype=torch.int32, device="cpu", pin_memory=self._device.is_real)
        staged.numpy()[:] = np.frombuffer(tables.words, np.int32)
        self._step[:count].copy_(staged, non_blocking=True)
        self._copy_units(step)
        return tables.shape

    def _copy_units(self, step: StepInput) -> None:
        for index in range(0, len(step.copies), 3):
            track, source, target = step.copies[index : index + 3]
            self._pools[track].copy(source, [target])

    def _body_calls(self, shape: Shape) -> list[Call]:
        end = None if shape.last_tap is None else self._body.tap_ends[shape.last_tap]
        return bind_all(self._body.launches[:end], shape)

    def _head_shapes(self, shape: Shape) -> list[Shape]:
        size = self._head.max_rows
        return [
            shape._replace(rows=min(size, shape.outputs - first), first_output=first)
            for first in range(0, shape.outputs, size)
        ]

    def _run_with_head(self, step: StepInput, shape: Shape) -> dict[int, Reports]:
        """Returns the reports by their first output."""
        reports = {}
        for part in self._head_shapes(shape):
            first, count = part.first_output, min(part.rows, len(step.output_rows) - part.first_output)
            if count <= 0:
                break

            def calls(part: Shape = part) -> list[Call]:
                return [
                    *([] if part.first_output else self._body_calls(shape)),
                    *bind_all(self._head.launches, part),
                ]

            self._replay((shape, first), calls)
            if wanted := {
                index - first: top for index, top in step.num_top.items() if 0 <= index - first < count
            }:
                reports[first] = Reports(
                    self._device, self._logits[:count], self._results[first : first + count], wanted
                )
        return reports

    def _replay(self, key: Hashable, calls: Callable[[], list[Call]]) -> None:
        replay = self.replays.pop(key) if key in self.replays else Replay(self._device, calls())
        self.replays[key] = replay
        if len(self.replays) > _MAX_REPLAYS:
            del self.replays[next(iter(self.replays))]
        if self._profile is None:
            return replay.run()
        for call in replay.calls:
            self._device.synchronize()
            started = time.perf_counter()
            call.run()
            self._device.synchronize()
            self._profile[call.label] = self._profile.get(call.label, 0.0) + time.perf_counter() - started

    def _result(
        self, step: StepInput, results: Array, reports: dict[int, Reports], started: float
    ) -> StepResult:
        tokens = results[:, records.RESULT_TOKEN.value].tolist()
        logprobs: dict[int, Logprobs] = {}
        for first, report in reports.items():
            logprobs |= {first + row: values for row, values in report.read(results[first:]).items()}
        statuses = [
            self._failure(step, index) if token == NO_TOKEN else OK for index, token in enumerate(tokens)
        ]
        return StepResult(tokens, statuses, logprobs, time.perf_counter() - started)

    def _failure(self, step: StepInput, index: int) -> Status:
        sequence = bisect_right(step.row_starts, step.output_rows[index]) - 1
        seated = self._seats[step.seats[sequence]].sampler
        if seated is None or step.output_targets[index] != NO_TOKEN:
            return Status.NOT_FINITE
        length = step.positions[sequence] + step.output_rows[index] - step.row_starts[sequence] + 1
        is_possible = seated.settings.allows_a_token(length, step.allowed.get(index), self._seats.vocab_size)
        return Status.NOT_FINITE if is_possible else Status.NOTHING_ALLOWED
