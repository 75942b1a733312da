"""Address space on a GPU that gets memory a piece at a time, through the driver's virtual memory calls.

PyTorch has no such tensor. With it any pool can grow to the whole budget, and captured graphs stay valid.
"""

import ctypes
import functools
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

from sennit.backends.cuda.device import Device
from sennit.errors import GenerationError

_PINNED, _ON_DEVICE, _READ_WRITE, _OUT_OF_MEMORY = 1, 1, 3, 2
_NO_FLAGS = c_uint64(0)


class _Properties(ctypes.Structure):  # CUmemAllocationProp
    _fields_ = (
        ("kind", c_int),
        ("handle_kinds", c_int),
        ("location_kind", c_int),
        ("location", c_int),
        ("windows_metadata", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):  # CUmemAccessDesc
    _fields_ = (("location_kind", c_int), ("location", c_int), ("flags", c_int))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if (status := getattr(_driver(), name)(*arguments)) == _OUT_OF_MEMORY:
        raise MemoryError(name)
    if status:
        raise GenerationError(f"the GPU's driver answered {name} with error {status}; check nvidia-smi")


def _free(device: Device, address: int, num_bytes: int, piece_bytes: int, pieces: set[int]) -> None:
    torch.cuda.synchronize(device.place)
    for piece in pieces:
        _call("cuMemUnmap", c_uint64(address + piece * piece_bytes), c_size_t(piece_bytes))
    _call("cuMemAddressFree", c_uint64(address), c_size_t(num_bytes))


class AddressSpace:
    """`torch.as_tensor` views it as bytes, and keeps it alive. Only pieces that are mapped may be touched."""

    def __init__(self, device: Device, num_bytes: int) -> None:
        self._device, index = device, device.place.index
        self._properties = _Properties(_PINNED, 0, _ON_DEVICE, index)
        self._access = _Access(_ON_DEVICE, index, _READ_WRITE)
        self._pieces: set[int] = set()
        torch.cuda.synchronize(device.place)  # which gives this thread a context
        granularity, address = c_size_t(), c_uint64()
        _call("cuMemGetAllocationGranularity", byref(granularity), byref(self._properties), 0)
        self.piece_bytes = granularity.value
        size = -(-num_bytes // self.piece_bytes) * self.piece_bytes
        _call("cuMemAddressReserve", byref(address), c_size_t(size), c_size_t(0), c_uint64(0), _NO_FLAGS)
        self._address = address.value
        self.__cuda_array_interface__ = {
            "shape": (num_bytes,),
            "typestr": "|u1",
            "data": (self._address, False),
            "version": 3,
        }
        weakref.finalize(
            self, _free, device, self._address, size, self.piece_bytes, self._pieces
        ).atexit = False

    def map(self, piece: int) -> None:
        if piece in self._pieces:
            return
        handle, size = c_uint64(), c_size_t(self.piece_bytes)
        address = c_uint64(self._address + piece * self.piece_bytes)
        try:
            _call("cuMemCreate", byref(handle), size, byref(self._properties), _NO_FLAGS)
        except MemoryError:
            torch.cuda.empty_cache()
            _call("cuMemCreate", byref(handle), size, byref(self._properties), _NO_FLAGS)
        try:
            _call("cuMemMap", address, size, c_size_t(0), handle, _NO_FLAGS)
        finally:
            _call("cuMemRelease", handle)  # the mapping keeps the memory
        _call("cuMemSetAccess", address, size, byref(self._access), c_size_t(1))
        self._pieces.add(piece)

    def unmap(self, piece: int) -> None:
        if piece in self._pieces:
            torch.cuda.synchronize(self._device.place)
            _call(
                "cuMemUnmap", c_uint64(self._address + piece * self.piece_bytes), c_size_t(self.piece_bytes)
            )
            self._pieces.remove(piece)
