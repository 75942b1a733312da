"""Finds each quantized matrix among the stored tensors that make it up, and checks their types and shapes."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sennit.checkpoint.prequantized.matrices import Float4, Float8, Integers, Matrix
from sennit.checkpoint.prequantized.method import Method, Scheme
from sennit.checkpoint.prequantized.numbers import Grid, as_bytes, unpack, widen
from sennit.checkpoint.tensor import TensorSource
from sennit.checkpoint.weights import E4M3, E5M2, E8M0, type_name
from sennit.errors import CheckpointError
from sennit.program.formats import FLOAT_TYPES, Array

_INT32, _INT8, _BYTE = np.dtype(np.int32), np.dtype(np.int8), np.dtype(np.uint8)
_POWERS = (_BYTE, E8M0)
# The nibble of an AWQ word that holds each of its eight outputs.
_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])


@dataclass(frozen=True)
class Found:
    name: str
    matrices: list[Matrix]  # whose rows follow one another
    num_bytes: int
    stack: int = 0  # the number of experts, if the tensor has an axis for them


@dataclass
class Finder:
    method: Method
    tensors: dict[str, TensorSource]  # loses each one that is taken
    headers_only: bool
    _taken_bytes: int = field(default=0, init=False)

    def matrices(self) -> Iterator[Found]:
        for name, source in list(self.tensors.items()):
            self._taken_bytes, stack, matrices = 0, 0, list[Matrix]()
            if name.endswith(".qweight"):
                read = self._awq if self.method.name == "AWQ" else self._gptq
                module = name.removesuffix(".qweight")
                matrices, name = [read(module)], f"{module}.weight"
            elif name.endswith(".weight_packed"):
                name = name.removesuffix("_packed")
                matrices = [self._float4(name, "_packed") if source.dtype == _BYTE else self._packed(name)]
            elif name.endswith("_blocks") and source.dtype == _BYTE:
                stack = source.shape[0] if len(source.shape) == 4 else 0
                matrices = [self._mxfp4_blocks(name := name.removesuffix("_blocks"))]
            elif name.endswith(".weight") and source.dtype in (_INT8, _BYTE):
                matrices = [self._float4(name, "") if source.dtype == _BYTE else self._int8(name)]
            elif source.dtype in (E4M3, E5M2) and "_scale" not in name.rpartition(".")[2]:
                stack = source.shape[0] if len(source.shape) == 3 else 0
                matrices = self._float8(name, stack)
            if matrices:
                yield Found(name, matrices, self._taken_bytes, stack)

    def _gptq(self, module: str) -> Integers:
        """Codes are packed along the inputs, and zeros along the outputs."""
        if self.method.name != "GPTQ":
            raise self._refuse(f"{module}.qweight", "belongs to GPTQ or AWQ")
        codes = self._take(f"{module}.qweight", [_INT32], (None, None))
        rows = codes.shape[1]
        scales = self._take(f"{module}.scales", FLOAT_TYPES, (None, rows))
        zeros = self._take(f"{module}.qzeros", [_INT32], (scales.shape[0], None))
        # A model may give some layers other bits than its config's.
        candidates = (self.method.schemes[0].bits, 2, 3, 4, 8)
        if not (bits := next((n for n in candidates if zeros.shape[1] == _num_words(rows, n)), 0)):
            raise self._refuse(f"{module}.qzeros", f"doesn't hold {rows} zeros of 2, 3, 4 or 8 bits in a row")
        shape = (rows, codes.shape[0] * 32 // bits)
        grid = self._grid(f"{module}.scales", scales.transposed(), shape)
        groups = self._groups(f"{module}.g_idx", grid, shape[1])
        by_row, offset = codes.transposed(), np.uint8(self.method.zero_offset)

        def all_zeros() -> Array:
            return np.asarray(unpack(as_bytes(zeros.read()), bits, rows).T + offset & np.uint8(2**bits - 1))

        read_zeros = TensorSource.computed(grid.source.shape, _BYTE, all_zeros).read
        return Integers(shape, bits, lambda *span: as_bytes(by_row.read(*span)), grid, read_zeros, groups)

    def _awq(self, module: str) -> Integers:
        """Codes and zeros are both packed along the outputs, in an order of their own."""
        codes = self._take(f"{module}.qweight", [_INT32], (None, None))
        inputs, words = codes.shape
        scales = self._take(f"{module}.scales", FLOAT_TYPES, (None, rows := 8 * words))
        zeros = self._take(f"{module}.qzeros", [_INT32], (scales.shape[0], words))
        if inputs % 2:
            raise self._refuse(f"{module}.qweight", "has an odd number of inputs")

        def by_output(nibbles: Array) -> Array:
            order = 8 * np.arange(words)[:, None] + _AWQ_NIBBLES
            return np.asarray(nibbles.T[order.reshape(-1)])

        def all_codes() -> Array:
            stored = as_bytes(codes.read())
            even, odd = stored[0::2], stored[1::2]
            return by_output(np.stack([even & 15 | odd << 4, even >> 4 | odd & 0xF0], -1).reshape(-1, rows))

        def all_zeros() -> Array:
            return by_output(unpack(as_bytes(zeros.read()), 4, rows))

        grid = self._grid(f"{module}.scales", scales.transposed(), (rows, inputs))
        read_codes = TensorSource.computed((rows, inputs // 2), _BYTE, all_codes).read
        read_zeros = TensorSource.computed(grid.source.shape, _BYTE, all_zeros).read
        return Integers((rows, inputs), 4, read_codes, grid, read_zeros)

    def _packed(self, name: str) -> Integers:
        """compressed-tensors packs codes along the inputs, and zeros along the outputs."""
        codes = self._take(f"{name}_packed", [_INT32], (None, None))
        scales = self._take(f"{name}_scale", FLOAT_TYPES)
        stored_shape = self._take(f"{name}_shape", [np.dtype(np.int64), _INT32], (2,))
        rows, words = codes.shape
        for bits, _, block_inputs in self.method.schemes:
            if self.headers_only:
                shape = (rows, scales.shape[-1] * block_inputs if block_inputs else words * 32 // bits)
            else:
                shape = tuple(stored_shape.read().tolist())
            if (shape[0], _num_words(shape[1], bits)) == codes.shape:
                break
        else:
            raise self._refuse(f"{name}_packed", f"has shape {list(codes.shape)}, which fits no config group")
        grid, read_zeros = self._grid(f"{name}_scale", scales, shape), None
        if (zeros := self.tensors.get(f"{name}_zero_point")) is not None and zeros.dtype == _INT32:
            by_group = self._take(
                f"{name}_zero_point", [_INT32], (_num_words(rows, bits), grid.source.shape[1])
            )

            def all_zeros() -> Array:
                return unpack(as_bytes(by_group.read().T), bits, rows).T

            read_zeros = TensorSource.computed((rows, by_group.shape[1]), _BYTE, all_zeros).read
        groups = self._groups(f"{name}_g_idx", grid, shape[1])
        return Integers(
            shape,
            bits,
            lambda *span: as_bytes(codes.read(*span)),
            grid,
            read_zeros or self._signed_zeros(name, grid, bits),
            groups,
        )

    def _int8(self, name: str) -> Integers:
        codes = self._take(name, [_INT8], (None, None))
        shape = (codes.shape[0], codes.shape[1])
        grid = self._grid(f"{name}_scale", self._take(f"{name}_scale", FLOAT_TYPES), shape)
        zeros, groups = self._signed_zeros(name, grid, 8), self._groups(f"{name}_g_idx", grid, shape[1])
        return Integers(shape, 8, lambda *span: codes.read(*span).view(_BYTE) ^ 0x80, grid, zeros, groups)

    def _signed_zeros(self, name: str, scales: Grid, bits: int) -> Callable[[int, int], Array] | None:
        if (name := f"{name}_zero_point") not in self.tensors:
            return None
        if math.prod((source := self._take(name, [_INT8])).shape) != math.prod(scales.source.shape):
            raise self._refuse(name, f"has shape {list(source.shape)}; expected a zero for each scale")
        grid, middle = replace(scales, source=source.reshape(scales.source.shape)), 2 ** (bits - 1)

        def read(start: int, stop: int) -> Array:
            zeros = grid.read(start, stop).astype(np.int16) + middle
            if (zeros >> bits).any():
                raise self._refuse(name, f"has a zero that doesn't fit in {bits} bits")
            return np.asarray(zeros, np.uint8)

        return read

    def _float8(self, name: str, stack: int) -> list[Matrix]:
        codes = self._take(name, [E4M3, E5M2], (None,) * (3 if stack else 2))
        scale_name = f"{name}_scale_inv" if f"{name}_scale_inv" in self.tensors else f"{name}_scale"
        scales = self._take(scale_name, [*FLOAT_TYPES, *_POWERS])
        pairs = [(codes, scales)]
        if stack:
            is_shared = math.prod(scales.shape) == 1
            if not is_shared and scales.shape[0] != stack:
                raise self._refuse(scale_name, f"has shape {list(scales.shape)}; expected {stack} experts")
            pairs = [(codes.select(i), scales if is_shared else scales.select(i)) for i in range(stack)]
        return [Float8(each, self._grid(scale_name, grid, each.shape)) for each, grid in pairs]

    def _float4(self, name: str, suffix: str) -> Float4:
        codes = self._take(name + suffix, [_BYTE], (None, None))
        rows, inputs = codes.shape[0], 2 * codes.shape[1]
        # compressed-tensors divides by its global scale, and ModelOpt multiplies.
        divides = f"{name}_global_scale" in self.tensors
        if not divides and f"{name}_scale_2" not in self.tensors:
            scales = self._take(f"{name}_scale", _POWERS, (rows, -(-inputs // 32)))
            return Float4(name, codes, Grid(scales, 1, 32))
        scales = self._take(f"{name}_scale", [E4M3], (rows, -(-inputs // 16)))
        whole_name = f"{name}_global_scale" if divides else f"{name}_scale_2"
        if math.prod((whole := self._take(whole_name, FLOAT_TYPES)).shape) != 1:
            raise self._refuse(whole_name, f"has shape {list(whole.shape)}; expected one number")

        def read_global_scale() -> Array:
            value = widen(whole.reshape((1,)).read())
            if not 0 < value[0] < np.inf:
                raise self._refuse(whole_name, f"is {value[0]}; expected a positive number")
            return 1 / value if divides else value

        return Float4(name, codes, Grid(scales, 1, 16), read_global_scale)

    def _mxfp4_blocks(self, name: str) -> Float4:
        """transformers' own layout, which may have a first axis for the experts."""
        leading = (None,) * (3 if len(self.tensors[f"{name}_blocks"].shape) == 4 else 2)
        codes = self._take(f"{name}_blocks", [_BYTE], (*leading, 16))
        scales = self._take(f"{name}_scales", _POWERS, codes.shape[:-1])
        blocks = scales.shape[-1]
        return Float4(name, codes.reshape((-1, 16 * blocks)), Grid(scales.reshape((-1, blocks)), 1, 32))

    def _grid(self, name: str, scales: TensorSource, shape: tuple[int, ...]) -> Grid:
        """The blocks are one of the config's if the scales fit it, and else those that divide the matrix."""
        rows, inputs = shape
        stored = scales.shape[0::2] if scales.shape[1::2] == (1, 1) else scales.shape  # ModelOpt's four axes
        if len(stored) <= 2:
            down, across = (*stored, 1, 1)[:2]
            even = Scheme(0, max(rows // down, 1), max(inputs // across, 1))
            divides = rows % down == 0 and inputs % across == 0
            for _, block_rows, block_inputs in [*self.method.schemes, *[even] * divides]:
                grid = Grid(scales.reshape((down, across)), block_rows, block_inputs or inputs)
                if (-(-rows // grid.block_rows), -(-inputs // grid.block_inputs)) == (down, across):
                    return grid
        raise self._refuse(
            name, f"has shape {list(scales.shape)}, which doesn't tile {rows} by {inputs} weights"
        )

    def _groups(self, name: str, scales: Grid, inputs: int) -> Array | None:
        if name not in self.tensors:
            return None
        source, count = self._take(name, [_INT32, np.dtype(np.int64)], (inputs,)), scales.source.shape[1]
        if self.headers_only:
            return np.arange(inputs) % count if self.method.reorders_inputs else None
        groups = source.read()
        if (groups == -1).all():  # compressed-tensors' mark of an order that was never set
            return None
        if not 0 <= groups.min() <= groups.max() < count:
            raise self._refuse(
                name, f"names groups {groups.min()} to {groups.max()}; expected 0 to {count - 1}"
            )
        return None if np.array_equal(groups, np.arange(inputs) // scales.block_inputs) else groups

    def _take(
        self, name: str, dtypes: Collection[np.dtype[Any]], shape: tuple[int | None, ...] | None = None
    ) -> TensorSource:
        """None in `shape` is any size but zero."""
        if (source := self.tensors.pop(name, None)) is None:
            raise self._refuse(name, "is missing")
        if source.dtype not in dtypes:
            expected = " or ".join(map(type_name, dtypes))
            raise self._refuse(name, f"is {type_name(source.dtype)}; expected {expected}")
        sizes = source.shape if shape is None else shape
        fits = len(sizes) == len(source.shape) and all(
            found and size in (None, found) for size, found in zip(sizes, source.shape, strict=True)
        )
        if not fits:
            expected = ", ".join(str(size or "any") for size in sizes)
            raise self._refuse(name, f"has shape {list(source.shape)}; expected [{expected}]")
        self._taken_bytes += math.prod(source.shape) * source.dtype.itemsize
        return source

    def _refuse(self, name: str, reason: str) -> CheckpointError:
        return CheckpointError(
            f"The model is quantized with {self.method.name}, but its tensor {name} {reason}."
        )


def _num_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)
