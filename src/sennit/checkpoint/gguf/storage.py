"""The types that a GGUF file stores tensors in, and reading a tensor of each."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from sennit.checkpoint.prequantized.numbers import of_rows, widen
from sennit.checkpoint.tensor import QuantizedSource, TensorSource, to_float32
from sennit.checkpoint.weights import E4M3, read_elements
from sennit.errors import CheckpointError
from sennit.program.formats import BFLOAT16, GGML_TYPES, Array, Blocks, Encoding

_BYTE, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)
# Scales for activations and for the cache, which Sennit doesn't round to their types.
_UNUSED_SCALES = (".input_scale", ".k_scale", ".v_scale")


@dataclass(frozen=True)
class StoredType:
    name: str
    block_inputs: int
    block_bytes: int
    dtype: np.dtype[Any] | None = None  # if it is a float


TYPES = {
    0: StoredType("F32", 1, 4, _FLOAT32),
    1: StoredType("F16", 1, 2, np.dtype(np.float16)),
    30: StoredType("BF16", 1, 2, BFLOAT16),
    43: StoredType("F8_E4M3", 1, 1, E4M3),
    **{kind.id: StoredType(name, kind.block_inputs, kind.block_bytes) for name, kind in GGML_TYPES.items()},
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    start: int  # in the file, in bytes
    shape: tuple[int, ...]  # outermost axis first
    type: StoredType

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block_inputs * self.type.block_bytes

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def num_bytes(self) -> int:
        return self.num_rows * self.row_bytes

    def source(self) -> TensorSource:
        if self.type.dtype == E4M3:
            return self._computed(lambda first, end: widen(self._read_rows(first, end).view(E4M3)))
        if (dtype := self.type.dtype) is not None:
            return TensorSource(self.shape, dtype, partial(read_elements, self.path, self.start, dtype))
        return QuantizedSource.of_blocks(
            self.shape, Encoding.ggml(self.type.name), lambda first, end: Blocks(self._read_rows(first, end))
        )

    def scaled_source(self, scales: "StoredTensor") -> TensorSource:
        """With a factor for each of its matrices. Only NVFP4's blocks have a place for it."""
        read_scales = cache(lambda: to_float32(scales.source().read()).reshape(-1, 1))
        plain, height = self.source().reshape((-1, self.shape[-1])), self.shape[-2]

        def factors(first: int, end: int) -> Array:
            return read_scales()[np.arange(first, end) // height]

        def fetch_blocks(first: int, end: int) -> Blocks:
            return Blocks(self._read_rows(first, end), factors(first, end))

        if self.type.name == "NVFP4":
            return QuantizedSource.of_blocks(self.shape, Encoding.ggml("NVFP4"), fetch_blocks)
        return self._computed(lambda first, end: to_float32(plain.read(first, end)) * factors(first, end))

    def _computed(self, read_rows: Callable[[int, int], Array]) -> TensorSource:
        return of_rows((self.num_rows, self.shape[-1]), read_rows).reshape(self.shape)

    def _read_rows(self, first: int, end: int) -> Array:
        width = self.row_bytes
        return read_elements(self.path, self.start, _BYTE, first * width, (end - first) * width).reshape(
            -1, width
        )


def list_sources(
    stored: Mapping[str, StoredTensor], own_scales: tuple[str, ...] = ()
) -> dict[str, TensorSource]:
    """Each tensor, with the `.scale` tensor beside it applied, unless that ends with one of `own_scales`."""
    beside = {name: name.removesuffix("weight") + "scale" for name in stored if name.endswith(".weight")}
    scales = {name: stored.get(other) for name, other in beside.items() if not other.endswith(own_scales)}
    sources = {}
    for name, tensor in stored.items():
        is_applied = name.endswith(".scale") and name.removesuffix("scale") + "weight" in scales
        if is_applied or name.endswith(_UNUSED_SCALES):
            continue
        if (scale := scales.get(name)) is None:
            sources[name] = tensor.source()
        elif len(tensor.shape) > 1 and math.prod(scale.shape) == math.prod(tensor.shape[:-2]):
            sources[name] = tensor.scaled_source(scale)
        else:
            raise CheckpointError(
                f"In {tensor.path}, the scales of {name!r:.100} have shape {list(scale.shape)}; "
                "expected one for each matrix. Convert the model again."
            )
    return sources
