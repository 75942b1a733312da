"""The memory of weights, buffers and cache pools."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from sennit import _native
from sennit.program.buffers import Storage
from sennit.program.formats import FLOAT_TYPES, Array, DType

_CHUNK_BYTES = 256 << 20
_ALIGNMENT = 128
_LINE_BYTES = 64
# Split-KV needs about 0.4% of one layer's keys and values per query head in a group; 64 MB of address
# space covers decoding beyond a million tokens.
_PARTIAL_BYTES = 64 << 20
# NumPy can't export bf16 to native code, so it travels as uint16.
CARRIERS: dict[DType, np.dtype[Any]] = {
    DType.float32: np.dtype(np.float32),
    DType.float16: np.dtype(np.float16),
    DType.bfloat16: np.dtype(np.uint16),
    DType.int32: np.dtype(np.int32),
}


def carried(array: Array) -> Array:
    """A float array as the kernels take it."""
    return array.view(CARRIERS[FLOAT_TYPES[array.dtype]])


def new_partials() -> Array:
    """Room for attention to split its keys among threads. Only the part that is used costs memory."""
    return _native.Memory(_PARTIAL_BYTES, huge_pages=False).view().view(np.float32)


class Arena:
    """Zeroed bytes on huge pages, which cost memory only once written. They live as long as their views."""

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, num_bytes: int) -> NDArray[np.uint8]:
        if num_bytes > self._rest.size:
            self._rest = _native.Memory(max(num_bytes, _CHUNK_BYTES), huge_pages=True).view()
        piece = self._rest[:num_bytes]
        self._rest = self._rest[-(-num_bytes // _ALIGNMENT) * _ALIGNMENT :]
        return piece

    def rows(self, storage: Storage) -> Array:
        # A row ends in a line of zeros, which a padded matmul reads, and has an odd number of lines, so
        # that a tile's rows fall into different cache sets.
        carrier = CARRIERS[storage.dtype]
        num_lines = -(-storage.width * carrier.itemsize // _LINE_BYTES) + 1
        memory = self.take(storage.rows * (num_lines | 1) * _LINE_BYTES)
        return memory.view(carrier).reshape(storage.rows, -1)[:, : storage.width]


Storages = WeakKeyDictionary[Storage, Array]


class CpuPoolMemory:
    """Address space for a whole pool, so that it can grow to the whole budget without moving."""

    def __init__(self, num_units: int, unit_bytes: int, slab_bytes: int) -> None:
        num_bytes = num_units * unit_bytes
        self._memory = _native.Memory(
            -(-num_bytes // slab_bytes) * slab_bytes, huge_pages=slab_bytes == _native.HUGE_PAGE_BYTES
        )
        self.units = self._memory.view()[:num_bytes].reshape(num_units, unit_bytes)

    def read(self, unit: int) -> Array:
        return self.units[unit, :]

    def copy(self, source: int, targets: Sequence[int]) -> None:
        self.units[list(targets)] = self.units[source]

    def zero(self, units: Sequence[int]) -> None:
        self.units[list(units)] = 0

    def release(self, offset: int, num_bytes: int) -> None:
        self._memory.release(offset, num_bytes)
