"""Collects launches, and turns the values that ops hold into the device's tensors."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from sennit.backends.cuda import tiles
from sennit.backends.cuda.launch import Kernel, Launch, Shape, parameters
from sennit.backends.cuda.memory import CudaPoolMemory, Memory
from sennit.program.buffers import Bound, Buffer, CacheSlice
from sennit.program.formats import Activation, DType


def _always(_: Shape) -> bool:
    return True


class Builder:
    """For one part of a program, the body or the head, which takes up to `max_rows` rows."""

    def __init__(
        self, memory: Memory, pools: Sequence[CudaPoolMemory], step: torch.Tensor, max_rows: int
    ) -> None:
        self.launches: list[Launch] = []
        self.max_rows, self.device = max_rows, memory.device
        self.label = ""  # of the launches that are added next
        self.tap_ends: dict[int, int] = {}  # by track: the launches that it takes to store its rows
        self._is_needed: Callable[[Shape], bool] = _always
        self._memory, self._pools, self._step = memory, pools, step
        self._scratch: dict[Hashable, torch.Tensor] = {}

    def add(self, kernel: Kernel, grid: Callable[[Shape], tuple[int, ...]], **values: Any) -> None:
        """Fills in the step's tables, the strides and whether kernels overlap, if the kernel takes them."""
        arguments = {name: self._lower(value) for name, value in values.items()}
        implied = {"step": self._step, "OVERLAP": self.device.overlaps}
        for name in parameters(kernel):
            if name in implied:
                arguments[name] = implied[name]
            elif name.endswith("_stride"):
                rows = arguments[name.removesuffix("_stride")]
                arguments[name] = 0 if rows is None else rows.stride(0)
        self.launches.append(Launch(kernel, grid, arguments, self.label, self._is_needed))

    @contextmanager
    def only_if(self, is_needed: Callable[[Shape], bool]) -> Iterator[None]:
        """Other steps skip the launches that the block adds."""
        self._is_needed = is_needed
        yield
        self._is_needed = _always

    def add_rowwise(
        self,
        kernel: Kernel,
        width: int,
        count: Callable[[Shape], int] = lambda shape: shape.rows,
        **values: Any,
    ) -> None:
        """With a program for each block of each row."""
        block = min(next_power_of_2(width), tiles.ROW_BLOCK)
        self.add(kernel, lambda shape: (count(shape), cdiv(width, block)), WIDTH=width, BLOCK=block, **values)

    def cache(self, part: CacheSlice | Bound, name: str, dtype: DType = DType.float32) -> dict[str, Any]:
        """The arguments for a layer's share of a pool, which the kernel calls `name`."""
        if isinstance(part, Bound):
            raise ValueError("a GPU can't attend over a caller's own buffers; use device='cpu'")
        return {name: self._pools[part.track].view(part, dtype), "track": part.track}

    def scratch(self, name: str, width: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Contiguous rows, which all who ask for the same ones share."""
        if (key := (name, width, dtype)) not in self._scratch:
            self._scratch[key] = self.device.zeros(self.max_rows, width, dtype=dtype)
        return self._scratch[key]

    def _lower(self, value: object) -> Any:
        match value:
            case Buffer():
                return self._memory.rows(value)
            case np.ndarray():
                return self._memory.constant(value)
            case Activation():
                return value.name
        return value
