"""Writes stored rows into packed matrices, a slice at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from sennit import _native
from sennit._native import Kernels, Matrix, ThreadPool
from sennit.checkpoint import TensorSource
from sennit.plan.blocks import Blocks
from sennit.plan.formats import QUANTIZED_TYPES, Array, carried

# Read this much at a time: it bounds the memory of loading, and stays in cache until it is packed.
SLICE_BYTES = 2 << 20
_PANEL_ROWS = 32


@dataclass(frozen=True)
class Packer:
    kernels: Kernels
    pool: ThreadPool
    importance: Mapping[Matrix, Array] = field(default_factory=dict)  # of each input, when quantising
    search: bool = True  # for the best scales

    def pack(
        self, source: TensorSource, matrix: Matrix, group: int = 0, first: int = 0, up: bool = False
    ) -> None:
        """Write the rows of `source` into the matrix, from output `first` on."""
        height = max(SLICE_BYTES // (matrix.inputs * source.dtype.itemsize * _PANEL_ROWS), 2) * _PANEL_ROWS
        for row in range(0, source.shape[0], height):
            rows = source.read(row, row + height)
            if matrix.dtype in QUANTIZED_TYPES:
                self.pack_blocks(self.quantize(rows, matrix), matrix, group, first + row, up)
            else:
                self._run(_native.Plan.pack, carried(rows), matrix, group, first + row, up)

    def pack_blocks(
        self, blocks: Blocks, matrix: Matrix, group: int = 0, first: int = 0, up: bool = False
    ) -> None:
        self._run(_native.Plan.pack_blocks, *blocks, matrix, group, first, up)

    def quantize(self, rows: Array, matrix: Matrix) -> Blocks:
        shape = len(rows), -(-rows.shape[1] // _native.BLOCK_INPUTS)
        code_bytes = shape[1] * _native.BLOCK_INPUTS // (2 if matrix.dtype == _native.DType.int4 else 1)
        blocks = Blocks(
            np.empty((len(rows), code_bytes), np.uint8),
            np.empty(shape, np.float32),
            np.empty(shape, np.uint8),
        )
        self._run(
            _native.Plan.quantize,
            carried(rows),
            matrix.dtype,
            *blocks,
            self.importance.get(matrix),
            self.search,
        )
        return blocks

    def _run(self, op: Callable[..., None], *arguments: object) -> None:
        plan = _native.Plan(self.kernels, 0)
        op(plan, *arguments)
        plan.run(self.pool, _native.Batch())
