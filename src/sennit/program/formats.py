"""Number formats, and the shapes of matrices and cache pages."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sennit.program.limits import BLOCK_INPUTS

Array = NDArray[Any]

# The bits alone. Importing ml_dtypes takes longer than loading a small model, so loading does without it.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


class DType(enum.Enum):
    float32 = enum.auto()
    bfloat16 = enum.auto()
    float16 = enum.auto()
    int32 = enum.auto()
    int8 = enum.auto()
    int4 = enum.auto()

    @property
    def is_quantized(self) -> bool:
        return self in (DType.int8, DType.int4)


FLOAT_TYPES: dict[np.dtype[Any], DType] = {
    np.dtype(np.float32): DType.float32,
    np.dtype(np.float16): DType.float16,
    BFLOAT16: DType.bfloat16,
}


class Activation(enum.Enum):
    none = enum.auto()
    silu = enum.auto()
    sigmoid = enum.auto()
    gelu = enum.auto()
    gelu_tanh = enum.auto()
    relu = enum.auto()
    tanh = enum.auto()


@dataclass(frozen=True)
class Precision:
    """The matmul's input type isn't here: it follows from the weights' and the back end."""

    weights: DType
    kv: DType
    as_stored: bool = False  # a matrix that was saved in another type than `weights` isn't rounded
    quantization: DType | None = None  # of the large matrices
    quantized_kv: bool = False


@dataclass(frozen=True)
class Encoding:
    """How a matrix holds its weights."""

    dtype: DType
    wide: bool = False  # quantized, with fp32 scales and any zero; else fp16 scales, and 128 as int8's zero

    @property
    def name(self) -> str:
        return self.dtype.name


class Blocks(NamedTuple):
    """Quantized rows, in a plain form that no back end has a say in.

    Each run of `BLOCK_INPUTS` inputs has a scale and a zero, and a row that ends inside a run is padded.
    A weight is scale * (code - zero) in int8, and scale * (code - zero / 8) in int4.
    """

    codes: Array  # uint8; int4 has two in a byte, the earlier in the low half
    scales: Array  # float32 [rows, runs]
    zeros: Array  # uint8 [rows, runs]; under 128 for int4

    def expand(self, dtype: DType) -> NDArray[np.float32]:
        """The weights as [rows, padded inputs]."""
        codes, zeros = self.codes, self.zeros
        if dtype == DType.int4:
            codes = np.stack([codes & 15, codes >> 4], axis=-1)
            zeros = zeros / np.float32(8)
        levels = codes.reshape(*self.scales.shape, BLOCK_INPUTS).astype(np.float32) - zeros[..., None]
        weights: NDArray[np.float32] = levels * self.scales[..., None]
        return weights.reshape(len(weights), -1)


@dataclass(frozen=True, eq=False)
class Matrix:
    """`groups` matrices of [outputs, inputs], such as one for each expert, packed as a back end likes.

    A gated matrix has two halves of that shape: the gate, and the up projection that it multiplies.
    """

    dtype: DType
    outputs: int
    inputs: int
    groups: int
    gated: bool
    num_bytes: int
    packed: Any = field(repr=False)  # the back end's own


class MatrixRows(NamedTuple):
    """Where some stored rows go: into one group of a matrix, from output `first` on."""

    matrix: Matrix
    group: int = 0
    first: int = 0
    up: bool = False  # into that half of a gated matrix


@dataclass(frozen=True)
class PageLayout:
    """What one layer keeps of each token. The back end decides how a page of them lies in memory."""

    dtype: DType
    heads: int
    key_dim: int
    value_dim: int
    latent: bool = False  # only keys are stored, and their first `value_dim` channels serve as the values
    quantized: bool = False  # in int8, with a scale for each token and head


@dataclass(frozen=True)
class Window:
    """Which earlier keys a query sees: the last `sliding`, or those of its own `chunk`. Zero is no limit."""

    sliding: int = 0
    chunk: int = 0

    @property
    def size(self) -> int | None:
        return min(filter(None, (self.sliding, self.chunk)), default=None)

    def first_key(self, position: int) -> int:
        earliest = position + 1 - self.sliding if self.sliding else 0
        return max(earliest, position - position % self.chunk if self.chunk else 0)
