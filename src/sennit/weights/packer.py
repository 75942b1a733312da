"""Writes stored rows into packed matrices, a slice at a time."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from sennit.checkpoint import TensorSource
from sennit.checkpoint.tensor import QuantizedSource
from sennit.program.formats import Array, Blocks, Matrix, MatrixRows
from sennit.program.protocols import Backend, DeviceBackend

# Read this much at a time: it bounds the memory of loading, and stays in cache until it is packed.
SLICE_BYTES = 2 << 20
_SLICES_AHEAD = 2
_PANEL_ROWS = 32


@dataclass
class Packer:
    backend: Backend
    importance: Mapping[Matrix, Array] = field(default_factory=dict)  # of each input, when quantizing
    search: bool = True  # for the best scales
    kept: list[Blocks] | None = None  # receives each slice that is quantized
    _writer: ThreadPoolExecutor | None = None
    _pending: deque[Future[None]] = field(default_factory=deque)

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Within the block, slices are packed on another thread while the next ones are read."""
        with ThreadPoolExecutor(1, "sennit-packer") as self._writer:
            try:
                yield
                self._wait(0)
            finally:
                self._writer = None

    def pack(self, source: TensorSource, place: MatrixRows) -> None:
        """Write all rows of `source`. Blocks go in as they are, and floats are converted or quantized."""
        if source.is_on_device and isinstance(self.backend, DeviceBackend):
            return self.backend.pack_tensor(source.read_on_device(), place)
        matrix = place.matrix
        blocks = source if matrix.dtype.is_quantized and isinstance(source, QuantizedSource) else None
        row_bytes = matrix.inputs * (1 if blocks else source.dtype.itemsize)
        height = max(SLICE_BYTES // (row_bytes * _PANEL_ROWS), 2) * _PANEL_ROWS
        for row in range(0, source.shape[0], height):
            end = min(row + height, source.shape[0])
            rows = blocks.read_blocks(row, end) if blocks else source.read(row, end)
            target = place._replace(first=place.first + row)
            if self._writer is None:
                self._write(rows, target)
            else:
                self._pending.append(self._writer.submit(self._write, rows, target))
                self._wait(_SLICES_AHEAD)

    def _write(self, rows: Array | Blocks, place: MatrixRows) -> None:
        matrix = place.matrix
        if matrix.dtype.is_quantized and not isinstance(rows, Blocks):
            rows = self.backend.quantize(rows, matrix.dtype, self.importance.get(matrix), search=self.search)
            if self.kept is not None:
                self.kept.append(rows)
        self.backend.pack(rows, place)

    def _wait(self, num_left: int) -> None:
        while len(self._pending) > num_left:
            self._pending.popleft().result()
