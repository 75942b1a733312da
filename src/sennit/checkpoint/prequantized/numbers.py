"""Codes of a few bits, small floats, and the scales that blocks of them share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sennit.checkpoint.tensor import TensorSource, to_float32
from sennit.checkpoint.weights import E4M3, E5M2, E8M0
from sennit.program.formats import Array

E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@functools.cache
def _values(dtype: np.dtype[Any]) -> Array:
    """Of each byte. Importing ml_dtypes for these would take longer than loading a small model."""
    codes = np.arange(256, dtype=np.int32)
    if dtype == E5M2:  # the high byte of an fp16
        return (codes << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    if dtype == E4M3:
        exponent, fraction = codes >> 3 & 15, codes & 7
        magnitude = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
        values = np.where(codes & 127 == 127, np.nan, np.where(codes & 128, -magnitude, magnitude))
    else:
        values = np.where(codes == 255, np.nan, np.ldexp(1.0, codes - 127))
    return values.astype(np.float32)


def widen(stored: Array) -> Array:
    """Floats of any width as float32. A plain byte is a power of two, as E8M0 is."""
    if stored.dtype in (E4M3, E5M2, E8M0, np.dtype(np.uint8)):
        return _values(stored.dtype).take(stored.view(np.uint8))
    return to_float32(stored)


def as_bytes(words: Array) -> Array:
    """Rows of words as rows of bytes, lowest first."""
    return np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8)


def unpack(rows: Array, bits: int, count: int) -> Array:
    """The first `count` codes in each row of bytes, which holds them end to end from its lowest bit on."""
    if 8 % bits == 0:
        fields = [rows >> shift & np.uint8(2**bits - 1) for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(len(rows), -1)[:, :count]
    stream = np.unpackbits(rows, axis=1, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(len(rows), count, bits), axis=-1, bitorder="little")[..., 0]


def of_rows(shape: tuple[int, int], read_rows: Callable[[int, int], Array]) -> TensorSource:
    """A float32 matrix whose rows are computed as they are read."""
    inputs = shape[1]

    def fetch(first: int, count: int) -> Array:
        rows = read_rows(first // inputs, -(-(first + count) // inputs))
        return rows.reshape(-1)[first % inputs :][:count]

    return TensorSource(shape, np.dtype(np.float32), fetch)


@dataclass(frozen=True)
class Grid:
    """A value for each block of a matrix."""

    source: TensorSource  # [blocks of rows, blocks of inputs]
    block_rows: int
    block_inputs: int

    def read(self, start: int, stop: int) -> Array:
        """[rows, blocks of inputs], as stored."""
        first = start // self.block_rows
        values = self.source.read(first, -(-stop // self.block_rows))
        return values if self.block_rows == 1 else values[np.arange(start, stop) // self.block_rows - first]

    def spread(self, start: int, stop: int, inputs: int) -> Array:
        """Floats that broadcast over those rows."""
        values = widen(self.read(start, stop))
        return values if values.shape[1] == 1 else values.repeat(self.block_inputs, axis=1)[:, :inputs]
