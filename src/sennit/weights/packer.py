"""Writes stored rows into packed matrices, a slice at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sennit.checkpoint import TensorSource
from sennit.checkpoint.tensor import QuantizedSource
from sennit.program.formats import Array, Blocks, Matrix, MatrixRows
from sennit.program.protocols import Backend

# Read this much at a time: it bounds the memory of loading, and stays in cache until it is packed.
SLICE_BYTES = 2 << 20
_PANEL_ROWS = 32


@dataclass(frozen=True)
class Packer:
    backend: Backend
    importance: Mapping[Matrix, Array] = field(default_factory=dict)  # of each input, when quantizing
    search: bool = True  # for the best scales
    kept: list[Blocks] | None = None  # receives each slice that is quantized

    def pack(self, source: TensorSource, place: MatrixRows) -> None:
        """Write all rows of `source`. Blocks go in as they are, and floats are converted or quantized."""
        matrix = place.matrix
        num_panels = SLICE_BYTES // (matrix.inputs * source.dtype.itemsize * _PANEL_ROWS)
        height = max(num_panels, 2) * _PANEL_ROWS
        for row in range(0, source.shape[0], height):
            rows = self._read(source.narrow(row, row + height), matrix)
            self.backend.pack(rows, place._replace(first=place.first + row))

    def _read(self, source: TensorSource, matrix: Matrix) -> Array | Blocks:
        if not matrix.dtype.is_quantized:
            return source.read()
        if isinstance(source, QuantizedSource):
            return source.read_blocks()
        importance = self.importance.get(matrix)
        blocks = self.backend.quantize(source.read(), matrix.dtype, importance, search=self.search)
        if self.kept is not None:
            self.kept.append(blocks)
        return blocks
