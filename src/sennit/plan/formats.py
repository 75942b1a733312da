"""Number formats, and the arrays that carry them to the kernels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sennit._native import DType
from sennit.checkpoint import BFLOAT16

Array = NDArray[Any]

FLOAT_TYPES: dict[np.dtype[Any], DType] = {
    np.dtype(np.float32): DType.float32,
    np.dtype(np.float16): DType.float16,
    BFLOAT16: DType.bfloat16,
}
QUANTIZED_TYPES = (DType.int8, DType.int4)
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


@dataclass(frozen=True)
class Precision:
    """The matmul's input type isn't here: it follows from the weights' and the instruction set."""

    weights: DType
    kv: DType
    as_stored: bool = False  # a matrix that was saved in another type than `weights` isn't rounded
    quantization: DType | None = None  # of the large matrices
    quantized_kv: bool = False
