"""Number formats, and the shapes of matrices and cache pages."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    ggml = enum.auto()  # one of GGML_TYPES

    @property
    def is_quantized(self) -> bool:
        return self in (DType.int8, DType.int4, DType.ggml)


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
    relu2 = enum.auto()  # relu, squared
    # The halves of gpt-oss's SwiGLU. A gated matrix with the first applies the second to its up half.
    clamped_gate = enum.auto()  # g * sigmoid(1.702 * g), with g = min(x, 7)
    clamped_up = enum.auto()  # clamp(x, -7, 7) + 1


@dataclass(frozen=True)
class Precision:
    """The matmul's input type isn't here: it follows from the weights' and the back end."""

    weights: DType
    kv: DType
    as_stored: bool = False  # a matrix that was saved in another type than `weights` isn't rounded
    quantization: DType | None = None  # of the large matrices
    quantized_kv: bool = False


class GgmlType(NamedTuple):
    id: int  # in a GGUF file
    block_inputs: int
    block_bytes: int


GGML_TYPES = {
    "Q4_0": GgmlType(2, 32, 18),
    "Q4_1": GgmlType(3, 32, 20),
    "Q5_0": GgmlType(6, 32, 22),
    "Q5_1": GgmlType(7, 32, 24),
    "Q8_0": GgmlType(8, 32, 34),
    "Q2_K": GgmlType(10, 256, 84),
    "Q3_K": GgmlType(11, 256, 110),
    "Q4_K": GgmlType(12, 256, 144),
    "Q5_K": GgmlType(13, 256, 176),
    "Q6_K": GgmlType(14, 256, 210),
    "IQ2_XXS": GgmlType(16, 256, 66),
    "IQ2_XS": GgmlType(17, 256, 74),
    "IQ3_XXS": GgmlType(18, 256, 98),
    "IQ1_S": GgmlType(19, 256, 50),
    "IQ4_NL": GgmlType(20, 32, 18),
    "IQ3_S": GgmlType(21, 256, 110),
    "IQ2_S": GgmlType(22, 256, 82),
    "IQ4_XS": GgmlType(23, 256, 136),
    "IQ1_M": GgmlType(29, 256, 56),
    "TQ1_0": GgmlType(34, 256, 54),
    "TQ2_0": GgmlType(35, 256, 66),
    "MXFP4": GgmlType(39, 32, 17),
    "NVFP4": GgmlType(40, 64, 36),
    "Q1_0": GgmlType(41, 128, 18),
    "Q2_0": GgmlType(42, 64, 18),
}


@dataclass(frozen=True)
class Encoding:
    """How a stored tensor or a matrix holds its weights."""

    dtype: DType
    wide: bool = False  # int4 or int8 with fp32 scales and any zero; else fp16 scales, and 128 as int8's zero
    ggml_type: str = ""

    @classmethod
    def ggml(cls, name: str) -> "Encoding":
        return cls(DType.ggml, ggml_type=name)

    @property
    def name(self) -> str:
        return self.ggml_type or self.dtype.name


class Blocks(NamedTuple):
    """Quantized rows, in a form that no back end has a say in. Each array has a row for each of them.

    A type of GGUF's has its blocks in `codes`, just as a file has them. NVFP4 may have a column of `scales`.

    In int8 and int4, each run of `BLOCK_INPUTS` inputs has a scale and a zero, and a row that ends inside a
    run is padded. A weight is scale * (code - zero) in int8, and scale * (code - zero / 8) in int4.
    """

    codes: Array  # uint8; int4 has two in a byte, the earlier in the low half
    scales: Any = None  # float32
    zeros: Any = None  # uint8; under 128 for int4

    @classmethod
    def join(cls, parts: Sequence["Blocks"]) -> "Blocks":
        """Rows of one encoding, one run after another."""
        codes = np.concatenate([part.codes for part in parts])
        if all(part.scales is None for part in parts):
            return cls(codes)
        scales = [
            np.ones((len(part.codes), 1), np.float32) if part.scales is None else part.scales
            for part in parts
        ]
        zeros = [part.zeros for part in parts if part.zeros is not None]
        return cls(codes, np.concatenate(scales), np.concatenate(zeros) if zeros else None)

    def take(self, rows: Array) -> "Blocks":
        scales, zeros = (None if part is None else part[rows] for part in (self.scales, self.zeros))
        return Blocks(self.codes[rows], scales, zeros)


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
