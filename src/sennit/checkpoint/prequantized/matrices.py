"""Quantized matrices, in the kernels' formats where one holds them without loss, and else in float32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sennit.checkpoint.prequantized.numbers import E2M1_VALUES, Grid, of_rows, unpack, widen
from sennit.checkpoint.tensor import QuantizedSource, TensorSource
from sennit.errors import CheckpointError
from sennit.program.formats import Array, Blocks, DType, Encoding
from sennit.program.limits import BLOCK_INPUTS

_INT8_ZERO = 128
_NVFP4_INPUTS = 64  # in a block of GGUF's, which has four scales
_E4M3_NAN = 0x7F


class Matrix(Protocol):
    @property
    def kind(self) -> str:
        """The stored type, for a reader."""

    def needs_wide(self, *, headers_only: bool) -> bool:
        """Whether fp16 scales, with 128 as int8's zero, would lose something."""

    def source(self, *, wide: bool) -> TensorSource: ...


@dataclass(frozen=True)
class Integers:
    """weight = scale * (code - zero), with unsigned codes and zeros."""

    shape: tuple[int, int]
    bits: int
    read_codes: Callable[[int, int], Array]  # rows of bytes, as `unpack` takes them
    scales: Grid
    read_zeros: Callable[[int, int], Array] | None  # uint8 [rows, groups]; None is the middle code
    groups: Array | None = None  # of each input, if they aren't the scales' blocks

    @property
    def kind(self) -> str:
        return f"int{self.bits}"

    def needs_wide(self, *, headers_only: bool) -> bool:
        scales, (rows, _) = self.scales.source, self.shape
        if headers_only:
            return scales.dtype == np.float32
        if self.bits > 4 and self.read_zeros and (self.read_zeros(0, rows) != 2 ** (self.bits - 1)).any():
            return True
        if scales.dtype == np.float16:
            return False
        with np.errstate(over="ignore"):
            values = widen(scales.read())
            return not np.array_equal(values, values.astype(np.float16))

    def source(self, *, wide: bool) -> TensorSource:
        groups = self._input_groups()
        if not np.array_equal(groups, groups[::BLOCK_INPUTS].repeat(BLOCK_INPUTS)[: len(groups)]):
            return of_rows(self.shape, self._floats)
        encoding = Encoding(DType.int4 if self.bits <= 4 else DType.int8, wide=wide)
        return QuantizedSource.of_blocks(self.shape, encoding, self._blocks)

    def _input_groups(self) -> Array:
        return np.arange(self.shape[1]) // self.scales.block_inputs if self.groups is None else self.groups

    def _scales_and_zeros(self, start: int, stop: int, groups: Array) -> tuple[Array, Array]:
        scales = widen(self.scales.read(start, stop)).take(groups, axis=1)
        if self.read_zeros is None:
            return scales, np.full(scales.shape, 2 ** (self.bits - 1), np.uint8)
        return scales, self.read_zeros(start, stop).take(groups, axis=1)

    def _floats(self, start: int, stop: int) -> Array:
        scales, zeros = self._scales_and_zeros(start, stop, self._input_groups())
        codes = unpack(self.read_codes(start, stop), self.bits, self.shape[1])
        weights: Array = (codes.astype(np.float32) - zeros) * scales
        return weights

    def _blocks(self, start: int, stop: int) -> Blocks:
        scales, zeros = self._scales_and_zeros(start, stop, self._input_groups()[::BLOCK_INPUTS])
        codes, inputs = self.read_codes(start, stop), self.shape[1]
        if self.bits not in (4, 8) or inputs % BLOCK_INPUTS:
            codes = np.pad(unpack(codes, self.bits, inputs), ((0, 0), (0, -inputs % BLOCK_INPUTS)))
            if self.bits <= 4:
                codes = codes[:, 0::2] | codes[:, 1::2] << 4
            else:  # moves the middle code to int8's
                shift = np.uint8(_INT8_ZERO - 2 ** (self.bits - 1))
                codes, zeros = codes + shift, zeros + shift
        # The kernels count 4-bit zeros in eighths.
        return Blocks(np.ascontiguousarray(codes), scales, zeros * np.uint8(8) if self.bits <= 4 else zeros)


@dataclass(frozen=True)
class Float8:
    """weight = scale * code. No kernel format holds it."""

    codes: TensorSource
    scales: Grid
    kind = "FP8"

    def needs_wide(self, *, headers_only: bool) -> bool:
        return False

    def source(self, *, wide: bool) -> TensorSource:
        rows, inputs = self.codes.shape

        def read_rows(start: int, stop: int) -> Array:
            weights: Array = widen(self.codes.read(start, stop)) * self.scales.spread(start, stop, inputs)
            return weights

        return of_rows((rows, inputs), read_rows)


@dataclass(frozen=True)
class Float4:
    """weight = scale * code, in MXFP4. NVFP4's scales are in FP8, and are multiplied by one for the whole."""

    name: str
    codes: TensorSource  # E2M1, with neighbours in one byte and the earlier in the low half
    scales: Grid
    read_global_scale: Callable[[], Array] | None = None

    @property
    def kind(self) -> str:
        return "NVFP4" if self.read_global_scale else "MXFP4"

    def needs_wide(self, *, headers_only: bool) -> bool:
        return False

    def source(self, *, wide: bool) -> TensorSource:
        shape = (self.codes.shape[0], 2 * self.codes.shape[1])
        if shape[1] % (_NVFP4_INPUTS if self.read_global_scale else self.scales.block_inputs):
            return of_rows(shape, self._floats)
        return QuantizedSource.of_blocks(shape, Encoding.ggml(self.kind), self._blocks)

    def _floats(self, start: int, stop: int) -> Array:
        inputs = 2 * self.codes.shape[1]
        scales = self.scales.spread(start, stop, inputs)
        if self.read_global_scale:
            scales = scales * self.read_global_scale()
        weights: Array = E2M1_VALUES.take(unpack(self.codes.read(start, stop), 4, inputs)) * scales
        return weights

    def _blocks(self, start: int, stop: int) -> Blocks:
        """GGUF puts a block's scales first, and then pairs each code with the one half a scale's run later."""
        rows, scales = stop - start, self.scales.read(start, stop).view(np.uint8)
        if scales.max(initial=0) >= (_E4M3_NAN if self.read_global_scale else 0xFF):
            raise CheckpointError(
                f"weight {self.name!r} has a scale that is negative or NaN. Download it again."
            )
        halves = self.codes.read(start, stop).reshape(rows, -1, 2, self.scales.block_inputs // 4)
        first, second = halves[:, :, 0], halves[:, :, 1]
        codes = np.stack([first & 15 | second << 4, first >> 4 | second & 0xF0], axis=-1)
        num_blocks = scales.shape[1] // (
            _NVFP4_INPUTS // self.scales.block_inputs if self.read_global_scale else 1
        )
        parts = [part.reshape(rows, num_blocks, -1) for part in (scales, codes)]
        raw = np.concatenate(parts, axis=-1).reshape(rows, -1)
        if self.read_global_scale is None:
            return Blocks(raw)
        return Blocks(raw, np.full((rows, 1), self.read_global_scale(), np.float32))
