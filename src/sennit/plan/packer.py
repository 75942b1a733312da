"""Writes stored rows into packed matrices, a slice at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from sennit import _native
from sennit._native import Kernels, Matrix, ThreadPool
from sennit.checkpoint import TensorSource
from sennit.checkpoint.quantized import QuantizedSource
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
    kept: list[Blocks] | None = None  # receives each slice that is quantised

    def pack(
        self, source: TensorSource, matrix: Matrix, group: int = 0, first: int = 0, up: bool = False
    ) -> None:
        """Write the rows of `source` into the matrix, from output `first` on."""
        height = max(SLICE_BYTES // (matrix.inputs * source.dtype.itemsize * _PANEL_ROWS), 2) * _PANEL_ROWS
        for row in range(0, source.shape[0], height):
            span, place = (row, row + height), (matrix, group, first + row, up)
            if matrix.dtype not in QUANTIZED_TYPES:
                self._run(_native.Plan.pack, carried(source.read(*span)), *place)
            elif isinstance(source, QuantizedSource):
                self.pack_blocks(Blocks(*source.read_blocks(*span)), *place)
            else:
                self.pack_blocks(self.quantize(source.read(*span), matrix), *place)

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
        if self.kept is not None:
            self.kept.append(blocks)
        return blocks

    def _run(self, op: Callable[..., None], *arguments: object) -> None:
        plan = _native.Plan(self.kernels, 0)
        op(plan, *arguments)
        plan.run(self.pool, _native.Batch())
