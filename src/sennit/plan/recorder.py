"""Records a model's forward pass, once, as a plan."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from sennit import _native
from sennit._native import DType, Kernels, Matrix
from sennit.cache.specs import CacheLayer
from sennit.plan.arena import Arena
from sennit.plan.formats import CARRIERS, Array

_LINE_BYTES = 64
MAX_STEP_TOKENS = 1 << 16
# Logits exist for this many rows at a time, however many a step asks for.
HEAD_ROWS = 48
# Drafted tokens in one step, of all its sequences.
MAX_DRAFT_ROWS = 32


@dataclass
class Work:
    """What one token costs, for comparing a speed with the machine's limits."""

    weight_bytes: float = 0
    routed_bytes: float = 0  # those of the weights that are experts
    flops: float = 0
    head_flops: float = 0
    attention: Counter[int | None] = field(default_factory=Counter)  # FLOPs per key, by window

    def token_flops(self, context_length: int) -> float:
        """Without the output head."""
        return self.flops + sum(
            flops * min(context_length, window or context_length) for window, flops in self.attention.items()
        )


class Recorder:
    """Layers take buffers from here, and record their kernels with `ops`.

    A buffer is a NumPy array with a row for each token of the largest step; column slices are buffers too.
    """

    def __init__(self, kernels: Kernels, max_tokens: int, pools: Sequence[Array], tap_pages: Array) -> None:
        self.kernels = kernels
        self.max_rows = max_tokens
        self.plan = _native.Plan(kernels, max_tokens)
        self.labels: list[str] = []
        self.work = Work()
        self.tap_ends: list[int] = []  # by point: the ops that it takes to get there
        self.acceptance: Recorder | None = None  # applies accepted drafts to recurrent state
        self.input_squares: dict[Matrix, Array] | None = None  # if set, runs sum up each matrix's inputs
        self._pools, self._tap_pages = pools, tap_pages
        self._in_head = False
        self._arena = Arena()
        self._shared: dict[Hashable, Array] = {}
        self._spare: defaultdict[Hashable, list[Array]] = defaultdict(list)
        self._borrowed: list[tuple[Hashable, Array]] = []

    def op(self, label: str) -> _native.Plan:
        """The plan, for recording exactly one op, which profiles will show under `label`."""
        self.labels.append(label)
        return self.plan

    def buffer(self, width: int, dtype: DType = DType.float32, *, rows: int | None = None) -> Array:
        """A buffer that lasts until the enclosing `temporaries` block ends."""
        key = (rows or self.max_rows, width, dtype)
        buffer = self._spare[key].pop() if self._spare[key] else self._allocate(*key)
        self._borrowed.append((key, buffer))
        return buffer

    def shared(self, key: Hashable, width: int, record: Callable[[Array], object]) -> Array:
        """A buffer that the first layer to ask for it has `record` fill, and that later layers reuse."""
        if key not in self._shared:
            record(self._shared.setdefault(key, self._allocate(self.max_rows, width, DType.float32)))
        return self._shared[key]

    def workspace(self, num_floats: int) -> Array:
        """Room for use within one op. Only the part that is used costs memory."""
        if ("workspace", num_floats) not in self._shared:
            self._shared["workspace", num_floats] = (
                _native.Memory(4 * num_floats, False).view().view(np.float32)
            )
        return self._shared["workspace", num_floats]

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        first = len(self._borrowed)
        yield
        while len(self._borrowed) > first:
            key, buffer = self._borrowed.pop()
            self._spare[key].append(buffer)

    def cache(self, layer: CacheLayer) -> Array:
        """One layer's bytes in its pool, with a row per unit."""
        return self._pools[layer.track][:, layer.offset : layer.offset + layer.spec.layer_bytes]

    def input_dtype(self, matrix: Matrix) -> DType:
        return self.kernels.input_dtype(matrix.dtype)

    def cast(self, x: Array, dtype: DType) -> Array:
        if x.dtype == CARRIERS[dtype]:
            return x
        out = self.buffer(x.shape[1], dtype)
        self.op("cast").map(x, out)
        return out

    def count_matmul(self, matrix: Matrix, active_groups: int, x: Array | None = None) -> None:
        """`x` is what all of the matrix's groups read, if they read the same."""
        if self.input_squares is not None and x is not None:
            squares = self.input_squares.setdefault(matrix, np.zeros(matrix.inputs, np.float32))
            self.op("calibration").add_squares(x, squares)
        flops = 2 * matrix.inputs * matrix.outputs * (1 + matrix.gated) * active_groups
        num_bytes = matrix.nbytes * active_groups / matrix.groups
        self.work.weight_bytes += num_bytes
        self.work.routed_bytes += num_bytes if active_groups < matrix.groups else 0
        if self._in_head:
            self.work.head_flops += flops
        else:
            self.work.flops += flops

    def recur(self, record: Callable[..., Array], *inputs: Array) -> Array:
        """Record ops that change recurrent state, as `record(recorder, *inputs)`.

        A step keeps the inputs of its drafted rows in a journal, and leaves them out of the state. The
        acceptance plan then runs the same ops on the accepted ones.
        """
        if self.acceptance is None:
            self.acceptance = Recorder(self.kernels, MAX_DRAFT_ROWS, self._pools, self._tap_pages)
        later = self.acceptance
        with later.temporaries():
            accepted = [later.buffer(x.shape[1]) for x in inputs]
            for x, rows in zip(inputs, accepted, strict=True):
                journal = later._allocate(MAX_DRAFT_ROWS, x.shape[1], DType.float32)
                self.op("journal").gather_picked(x, journal)
                later.op("journal").gather_picked(journal, rows)
            record(later, *accepted)
        return record(self, *inputs)

    def tap(self, hidden: Array, prepare: Callable[[Array], Array] = lambda hidden: hidden) -> None:
        """The next tap point. A step without a tap there skips it, and what `prepare` records."""
        point = len(self.tap_ends)
        self.plan.set_condition(point)
        rows = prepare(hidden)
        self.op("tap").store_rows(rows, self._tap_pages.view(np.float32), point)
        self.plan.set_condition(None)
        self.tap_ends.append(len(self.plan))

    def begin_head(self, hidden: Array) -> Array:
        """From here on the rows are the step's outputs. Returns those rows of `hidden`."""
        self.max_rows = min(self.max_rows, HEAD_ROWS)
        self.plan.begin_head(self.max_rows)
        self._in_head = True
        rows = self.buffer(hidden.shape[1])
        self.op("gather").gather_outputs(hidden, rows)
        return rows

    def _allocate(self, rows: int, width: int, dtype: DType) -> Array:
        # A row ends in a line of zeros, which a padded matmul reads, and has an odd number of lines, so
        # that a tile's rows fall into different cache sets.
        carrier = CARRIERS[dtype]
        row_bytes = (-(-width * carrier.itemsize // _LINE_BYTES) + 1 | 1) * _LINE_BYTES
        return self._arena.take(rows * row_bytes).view(carrier).reshape(rows, -1)[:, :width]
