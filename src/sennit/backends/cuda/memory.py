"""The device's memory: matrices, constants, buffers and cache pools."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch

from sennit.backends.cuda.device import Device
from sennit.backends.cuda.virtual import AddressSpace
from sennit.errors import GenerationError
from sennit.program.buffers import Buffer, CacheSlice, Storage
from sennit.program.formats import BFLOAT16, Array, DType

TORCH_TYPES = {
    DType.float32: torch.float32,
    DType.bfloat16: torch.bfloat16,
    DType.float16: torch.float16,
    DType.int32: torch.int32,
}
# Triton uses wide loads only where it knows that a stride divides by this.
_ROW_ALIGNMENT = 16


def padded(width: int) -> int:
    return -(-width // _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def host_tensor(array: Array) -> torch.Tensor:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class DeviceMatrix:
    """[group, output, half, padded input]. Its memory is taken at first use."""

    def __init__(self, device: Device, dtype: DType, shape: tuple[int, int, int, int]) -> None:
        self._device, self._dtype, self._shape = device, TORCH_TYPES[dtype], shape
        self.num_bytes: int = int(np.prod(shape, dtype=object)) * self._dtype.itemsize

    @cached_property
    def tensor(self) -> torch.Tensor:
        return self._device.zeros(*self._shape, dtype=self._dtype)


class Memory:
    """What the programs of one back end share."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._storages: WeakKeyDictionary[Storage, torch.Tensor] = WeakKeyDictionary()
        self._constants: dict[int, tuple[Array, torch.Tensor]] = {}  # by the identity of the host's array

    def rows(self, buffer: Buffer, least_rows: int = 0) -> torch.Tensor:
        storage = buffer.storage
        if (rows := self._storages.get(storage)) is None:
            shape = max(storage.rows, least_rows), padded(storage.width)
            rows = self._storages[storage] = self.device.zeros(*shape, dtype=TORCH_TYPES[storage.dtype])
        return rows[:, buffer.first : buffer.first + buffer.width]

    def constant(self, array: Array) -> torch.Tensor:
        """The device's flat copy of a host array, as of the latest `upload_constants`."""
        if id(array) not in self._constants:
            copy = self.device.zeros(array.size).copy_(host_tensor(array).view(-1))
            self._constants[id(array)] = array, copy
        return self._constants[id(array)][1]

    def upload_constants(self) -> None:
        for array, copy in self._constants.values():
            copy.copy_(host_tensor(array).view(-1), non_blocking=True)


class CudaPoolMemory:
    """A unit gets memory when a step or a call first names it, and its address never changes.

    The first unit always has memory, because PyTorch and Triton look up the address at which a view starts.
    """

    def __init__(self, device: Device, num_units: int, unit_bytes: int, slab_bytes: int) -> None:
        self.num_units = num_units
        self._device, self._unit_bytes, self._slab_bytes = device, unit_bytes, slab_bytes
        self._space = AddressSpace(device, num_units * unit_bytes) if device.is_real else None
        self._committed: set[int] = set()  # units
        self._slabs: defaultdict[int, set[int]] = defaultdict(set)  # those in use, by piece of the space
        if self._space is None:
            memory = torch.empty(num_units * unit_bytes, dtype=torch.uint8, device=device.place)
        else:
            self._num_lasting = -(-unit_bytes // self._space.piece_bytes)
            for piece in range(self._num_lasting):
                self._space.map(piece)
            with torch.inference_mode(False):
                memory = torch.as_tensor(self._space, device=device.place)
        self.units = memory.view(num_units, unit_bytes)

    def view(self, part: CacheSlice, dtype: DType) -> torch.Tensor:
        return self.units[:, part.offset : part.offset + part.num_bytes].view(TORCH_TYPES[dtype])

    def commit(self, units: Iterable[int]) -> None:
        """Negative entries name no unit."""
        if self._space is None:
            return
        for unit in units:
            if unit < 0 or unit in self._committed:
                continue
            start, stop = unit * self._unit_bytes, (unit + 1) * self._unit_bytes
            for piece in _covering(start, stop, self._space.piece_bytes):
                try:
                    self._space.map(piece)
                except MemoryError:
                    raise GenerationError(
                        "the GPU has no memory left for the cache; free some, or lower cache_memory"
                    ) from None
                low, high = piece * self._space.piece_bytes, (piece + 1) * self._space.piece_bytes
                self._slabs[piece].update(_covering(max(start, low), min(stop, high), self._slab_bytes))
            self._committed.add(unit)

    def read(self, unit: int) -> Array:
        self.commit([unit])
        values: Array = self.units[unit].cpu().numpy()
        return values

    def copy(self, source: int, targets: Sequence[int]) -> None:
        self.commit([source, *targets])
        for target in targets:
            self.units[target].copy_(self.units[source])

    def zero(self, units: Sequence[int]) -> None:
        self.commit(units)
        for unit in units:
            self.units[unit].zero_()

    def release(self, offset: int, num_bytes: int) -> None:
        if self._space is None:
            return
        stop = offset + num_bytes
        self._committed.difference_update(_covering(offset, stop, self._unit_bytes))
        for piece in _covering(offset, stop, self._space.piece_bytes):
            self._slabs[piece].difference_update(_covering(offset, stop, self._slab_bytes))
            if not self._slabs[piece] and piece >= self._num_lasting:
                self._space.unmap(piece)


def _covering(start: int, stop: int, size: int) -> range:
    return range(start // size, -(-stop // size))
