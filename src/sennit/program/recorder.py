"""Records a model's forward pass, once, as programs."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from sennit.program import ops
from sennit.program.buffers import Buffer, CacheSlice, Storage
from sennit.program.formats import DType, Matrix
from sennit.program.limits import HEAD_ROWS, MAX_DRAFT_ROWS
from sennit.program.program import Program
from sennit.program.protocols import Backend


class Recorder:
    """Layers take buffers from here and add their ops, in the order in which they will run.

    A buffer is handed out again once its `temporaries` block has ended, so no op may read it after that.
    """

    def __init__(self, backend: Backend, max_rows: int, name: str = "main") -> None:
        self.max_rows = max_rows  # of new buffers; it shrinks when the head begins
        self.inputs: dict[Hashable, Buffer] = {}
        self.outputs: dict[Hashable, Buffer] = {}
        self._backend, self._name, self._step_rows = backend, name, max_rows
        self._body: list[ops.Op] = []
        self._head: list[ops.Op] = []
        self._ops = self._body  # that `add` appends to
        self._acceptance: Recorder | None = None
        self._serials = itertools.count()
        self._shared: dict[Hashable, Buffer] = {}
        self._spare: defaultdict[tuple[int, int, DType], list[Buffer]] = defaultdict(list)
        self._borrowed: list[Buffer] = []

    def add(self, op: ops.Op) -> None:
        self._ops.append(op)

    def program(self) -> Program:
        head_rows = self.max_rows if self._head else 0
        body, head = tuple(self._body), tuple(self._head)
        return Program(self._step_rows, body, head, head_rows, dict(self.inputs), dict(self.outputs))

    def programs(self) -> dict[str, Program]:
        """This program under its name, and "acceptance" if any of its layers is recurrent."""
        others = {} if self._acceptance is None else self._acceptance.programs()
        return {self._name: self.program(), **others}

    def buffer(self, width: int, dtype: DType = DType.float32, *, rows: int | None = None) -> Buffer:
        """A buffer that lasts until the enclosing `temporaries` block ends."""
        rows = rows or self.max_rows
        spare = self._spare[rows, width, dtype]
        buffer = spare.pop() if spare else self._new_buffer(rows, width, dtype)
        self._borrowed.append(buffer)
        return buffer

    def shared(self, key: Hashable, width: int, fill: Callable[[Buffer], object]) -> Buffer:
        """A buffer that `fill` records the ops for when `key` is first asked for, and that is never reused."""
        if key not in self._shared:
            self._shared[key] = self._new_buffer(self.max_rows, width)
            fill(self._shared[key])
        return self._shared[key]

    def input(self, name: Hashable, width: int) -> Buffer:
        """A buffer that the host writes before each step."""
        if name not in self.inputs:
            self.inputs[name] = self._new_buffer(self.max_rows, width)
        return self.inputs[name]

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        first = len(self._borrowed)
        yield
        while len(self._borrowed) > first:
            buffer = self._borrowed.pop()
            self._spare[buffer.storage.rows, buffer.width, buffer.dtype].append(buffer)

    def input_dtype(self, matrix: Matrix) -> DType:
        return self._backend.input_dtype(matrix.dtype)

    def cast(self, x: Buffer, dtype: DType) -> Buffer:
        if x.dtype == dtype:
            return x
        out = self.buffer(x.width, dtype)
        self.add(ops.Map(x, out, label="cast"))
        return out

    def recur(self, record: Callable[..., Buffer], *inputs: Buffer) -> Buffer:
        """Record ops that change recurrent state, as `record(recorder, *inputs)`.

        A step keeps the inputs of its drafted rows in a journal, and leaves them out of the state. The
        acceptance program then runs the same ops on the accepted ones.
        """
        if self._acceptance is None:
            self._acceptance = Recorder(self._backend, MAX_DRAFT_ROWS, "acceptance")
        acceptance = self._acceptance
        with acceptance.temporaries():
            accepted = [acceptance.buffer(x.width) for x in inputs]
            for x, rows in zip(inputs, accepted, strict=True):
                name = f"journal {len(acceptance.inputs)}"
                journal = self.outputs[name] = acceptance.input(name, x.width)
                self.add(ops.GatherPicked(x, journal))
                acceptance.add(ops.GatherPicked(journal, rows))
            record(acceptance, *accepted)
        return record(self, *inputs)

    def tap(
        self, pages: CacheSlice, hidden: Buffer, prepare: Callable[[Buffer], Buffer] | None = None
    ) -> None:
        """Store `hidden`, or what `prepare` records from it, for the sequences that ask."""
        first = len(self._ops)
        rows = hidden if prepare is None else prepare(hidden)
        self._ops[first:] = [ops.Tap(rows, pages, tuple(self._ops[first:]))]

    def begin_tail(self, hidden: Buffer) -> None:
        """From here on no layer stores anything, or reads an earlier buffer but `hidden` and the shared ones."""
        self.add(ops.BeginTail((hidden, *self._shared.values())))

    def begin_head(self, hidden: Buffer) -> Buffer:
        """From here on the rows are the step's outputs. Returns those rows of `hidden`."""
        self.max_rows = min(self.max_rows, HEAD_ROWS)
        self._ops = self._head
        rows = self.buffer(hidden.width)
        self.add(ops.GatherOutputs(hidden, rows))
        return rows

    def _new_buffer(self, rows: int, width: int, dtype: DType = DType.float32) -> Buffer:
        return Buffer(Storage(f"{self._name} {next(self._serials)}", rows, width, dtype), 0, width)
