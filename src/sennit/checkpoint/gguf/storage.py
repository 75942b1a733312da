"""The types that a GGUF file stores tensors in, and reading a tensor of each."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sennit.checkpoint.tensor import TensorSource
from sennit.checkpoint.weights import read_elements
from sennit.program.formats import BFLOAT16


@dataclass(frozen=True)
class StoredType:
    name: str
    block_inputs: int
    block_bytes: int


_FLOATS: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": BFLOAT16,
}
TYPES = {
    0: StoredType("F32", 1, 4),
    1: StoredType("F16", 1, 2),
    30: StoredType("BF16", 1, 2),
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    start: int  # in the file, in bytes
    shape: tuple[int, ...]  # outermost axis first
    type: StoredType

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) // self.type.block_inputs * self.type.block_bytes

    def source(self) -> TensorSource:
        dtype = _FLOATS[self.type.name]
        return TensorSource(self.shape, dtype, partial(read_elements, self.path, self.start, dtype))
