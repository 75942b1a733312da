"""The memory of weights and buffers."""

import numpy as np
from numpy.typing import NDArray

from sennit import _native

_CHUNK_BYTES = 256 << 20
_ALIGNMENT = 128


class Arena:
    """Zeroed bytes on huge pages, which cost memory only once written. They live as long as their views."""

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, num_bytes: int) -> NDArray[np.uint8]:
        if num_bytes > self._rest.size:
            self._rest = _native.Memory(max(num_bytes, _CHUNK_BYTES), True).view()
        piece = self._rest[:num_bytes]
        self._rest = self._rest[-(-num_bytes // _ALIGNMENT) * _ALIGNMENT :]
        return piece
