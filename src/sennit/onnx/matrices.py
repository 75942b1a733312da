"""The matrices of a graph, as floats or in quantized blocks, and packing them for the kernels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from sennit.checkpoint import TensorSource, to_float32
from sennit.checkpoint.tensor import QuantizedSource
from sennit.onnx.graph import Constant
from sennit.program.formats import FLOAT_TYPES, Array, Blocks, DType, Encoding, Matrix, MatrixRows
from sennit.program.limits import BLOCK_INPUTS
from sennit.weights.weights import Weights


def _unpack(packed: Array, bits: int) -> Array:
    """The fields of each byte along the last axis, lowest first."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return fields.reshape(*packed.shape[:-1], -1)


@dataclass(frozen=True)
class OnnxBlocks:
    """ONNX's layout of weight = scale * (code - zero), with a scale and a zero for each block of a row."""

    codes: Constant
    scales: Constant
    zeros: Constant | None
    outputs: int
    inputs: int
    bits: int
    block_size: int

    def __post_init__(self) -> None:
        if min(self.outputs, self.inputs) < 1 or self.block_size < 8 or self.block_size % 8:
            raise ValueError(f"it has {self.outputs} by {self.inputs} weights in blocks of {self.block_size}")
        if self.codes.type not in ("uint8", "int4", "uint4") or self.scales.source.dtype not in FLOAT_TYPES:
            raise ValueError(f"it has {self.codes.type} weights with {self.scales.type} scales")
        row_bits = {self.inputs * self.bits, self._num_blocks * self.block_size * self.bits}
        if 8 * self._by_row(self.codes).shape[1] not in row_bits:
            raise ValueError(f"{self.codes.name!r} doesn't hold {self.outputs} by {self.inputs} weights")
        self.scales.source.reshape((self.outputs, self._num_blocks))
        if self.zeros is not None:
            is_packed = self.zeros.type == "uint8"
            width = -(-self._num_blocks * self.bits // 8) if is_packed else self._num_blocks
            if math.prod(self.zeros.shape) != self.outputs * width or not (
                self.zeros.type == self.codes.type or self.zeros.source.dtype in FLOAT_TYPES
            ):
                raise ValueError(f"{self.zeros.name!r} doesn't hold a zero point for each block")

    @property
    def fits_kernels(self) -> bool:
        has_whole_zeros = self.zeros is None or self.zeros.type == self.codes.type
        return (
            self.bits in (4, 8)
            and has_whole_zeros
            and not (self.block_size % BLOCK_INPUTS or self.inputs % BLOCK_INPUTS)
        )

    def weight(self, *, stays_quantized: bool) -> "Weight":
        parts = [part.name for part in (self.codes, self.scales, self.zeros) if part is not None]
        name, shape = f"{' '.join(parts)} {self.bits}x{self.block_size}", (self.outputs, self.inputs)
        if stays_quantized and self.fits_kernels:
            encoding = Encoding(DType[f"int{self.bits}"], wide=True)
            return Weight(name, 0, self.outputs, QuantizedSource.of_blocks(shape, encoding, self._blocks))
        floats = TensorSource(shape, np.dtype(np.float32), self._fetch)
        return Weight(f"{name} as floats", 0, self.outputs, floats)

    def _blocks(self, start: int, stop: int) -> Blocks:
        codes, scales, zeros = self._read(start, stop)
        spread = np.arange(self.inputs // BLOCK_INPUTS) * BLOCK_INPUTS // self.block_size
        step = 8 if self.bits == 4 else 1  # the kernels count 4-bit zeros in eighths
        return Blocks(
            np.ascontiguousarray(codes[:, : self.inputs * self.bits // 8]),
            scales.take(spread, axis=1),
            zeros.take(spread, axis=1) * np.uint8(step),
        )

    @property
    def _num_blocks(self) -> int:
        return -(-self.inputs // self.block_size)

    def _by_row(self, constant: Constant) -> TensorSource:
        return constant.source.reshape((self.outputs, -1))

    def _read(self, start: int, stop: int) -> tuple[Array, Array, Array]:
        """Packed unsigned codes, then the scales and the zeros of the blocks."""
        codes = self._by_row(self.codes).read(start, stop)
        scales = to_float32(self._by_row(self.scales).read(start, stop))
        if self.zeros is None:
            zeros = np.full(scales.shape, 2 ** (self.bits - 1) if self.codes.type == "uint8" else 0, np.uint8)
        elif self.zeros.type == "uint8":
            zeros = _unpack(self._by_row(self.zeros).read(start, stop), self.bits)[:, : self._num_blocks]
        elif self.zeros.type == self.codes.type:  # the 4-bit types don't pad their rows to whole bytes
            first = start * self._num_blocks
            flat = _unpack(self.zeros.source.read(first // 2, (first + scales.size + 1) // 2), 4)
            zeros = flat[first % 2 :][: scales.size].reshape(scales.shape)
        else:
            return codes, scales, to_float32(self._by_row(self.zeros).read(start, stop))
        if self.codes.type == "int4":  # flipping the sign bit adds 8
            return codes ^ np.uint8(0x88), scales, zeros ^ np.uint8(8)
        return codes, scales, zeros

    def _fetch(self, first: int, count: int) -> Array:
        codes, scales, zeros = self._read(first // self.inputs, -(-(first + count) // self.inputs))
        spread = np.arange(self.inputs) // self.block_size
        levels = _unpack(codes, self.bits)[:, : self.inputs].astype(np.float32)
        values: Array = (levels - zeros[:, spread]) * scales[:, spread]
        return values.reshape(-1)[first % self.inputs :][:count]


@dataclass(frozen=True)
class Weight:
    """Some outputs of a matrix. Equal weights are packed once, which is how a tied head shares its memory."""

    name: str
    first: int
    outputs: int
    _whole: TensorSource = field(compare=False)  # [all outputs, inputs]

    @classmethod
    def of_rows(cls, constant: Constant) -> "Weight":
        if len(constant.shape) != 2 or not min(constant.shape) or constant.source.dtype not in FLOAT_TYPES:
            raise ValueError(f"{constant.name!r} is not a matrix of floats")
        return cls(f"{constant.name} {list(constant.shape)}", 0, constant.shape[0], constant.source)

    @property
    def inputs(self) -> int:
        return self._whole.shape[1]

    @property
    def label(self) -> str:
        return f"{self.name}[{self.first}:{self.first + self.outputs}]"

    @property
    def source(self) -> TensorSource:
        return self._whole.narrow(self.first, self.first + self.outputs)

    @property
    def encoding(self) -> Encoding | None:
        """Of its blocks, unless it is in floats."""
        return self._whole.encoding if isinstance(self._whole, QuantizedSource) else None

    def narrow(self, first: int, outputs: int) -> "Weight":
        return replace(self, first=self.first + first, outputs=outputs)


Parts = tuple[Weight, ...]  # of one packed matrix: a weight, or a gate's and then its up half's


def tensor_name(parts: Parts, half: int) -> str:
    return f"{' * '.join(part.label for part in parts)} #{half}"


def tensors_of(matrices: Iterable[Parts]) -> dict[str, TensorSource]:
    return {tensor_name(parts, half): part.source for parts in matrices for half, part in enumerate(parts)}


def declare_matrix(weights: Weights, parts: Parts) -> Matrix:
    names = [tensor_name(parts, half) for half in range(len(parts))]
    shape, is_gated = (parts[0].outputs, parts[0].inputs), len(parts) == 2
    encoding = parts[0].encoding or weights.matrix_encoding(names)
    matrix = weights.new_matrix(encoding, *shape, gated=is_gated)
    for half, name in enumerate(names):
        weights.declare_rows(name, shape[0], MatrixRows(matrix, up=bool(half)))
    return matrix
