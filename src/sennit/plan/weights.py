"""The tensors that a model declares, and filling them from a checkpoint."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from sennit._native import DType, Kernels, Matrix, ThreadPool
from sennit.checkpoint import TensorSource, to_float32
from sennit.checkpoint.quantized import QuantizedSource
from sennit.errors import CheckpointError
from sennit.plan.arena import Arena
from sennit.plan.blocks import Blocks
from sennit.plan.formats import FLOAT_TYPES, QUANTIZED_TYPES, Array, Precision
from sennit.plan.packer import SLICE_BYTES, Packer

_FLOAT16_MAX = 65504.0
# The largest magnitude that each type holds. A block of integers has an fp16 scale.
_LIMITS = {
    DType.float32: float(np.finfo(np.float32).max),
    DType.bfloat16: (2 - 2**-7) * 2.0**127,
    DType.float16: _FLOAT16_MAX,
    DType.int8: 127 * _FLOAT16_MAX,
    DType.int4: 7 * _FLOAT16_MAX,
}

# It packs the rows in order.
Fill = Callable[[TensorSource, Packer], None]


@dataclass(frozen=True)
class _Slot:
    shape: tuple[int, ...]
    dtype: DType  # that it is held in
    fill: Fill


def _listed(names: Iterable[str]) -> str:
    first, *rest = sorted(names)
    return f"{first!r} and {len(rest)} more" if rest else repr(first)


def _largest_magnitude(source: TensorSource) -> float:
    """Compares the bits, since NumPy is slow with 16-bit floats. Without the sign, NaN's are the highest."""
    size = source.dtype.itemsize
    bits, unsigned = np.dtype(f"u{size}"), (1 << 8 * size - 1) - 1
    height = max(SLICE_BYTES // (math.prod(source.shape[1:]) * size * 8), 1)
    slices = (source.read(row, row + height).view(bits) for row in range(0, source.shape[0], height))
    largest = np.array([max((rows & unsigned).max() for rows in slices)], bits)
    return float(to_float32(largest.view(source.dtype))[0])


class Weights:
    """Memory is set aside when a layer declares a weight, and first touched when the weight is loaded."""

    def __init__(self, kernels: Kernels, precision: Precision, stored: Mapping[str, TensorSource]) -> None:
        self.kernels = kernels
        self.precision = precision
        self.num_bytes = 0
        # Runs the model as it is loaded so far, and says how much each input of a matrix matters.
        self.calibrate: Callable[[ThreadPool], Mapping[Matrix, Array]] | None = None
        self._importance: Mapping[Matrix, Array] = {}
        self._stored = {name: FLOAT_TYPES.get(source.dtype) for name, source in stored.items()}
        self._slots: dict[str, _Slot] = {}
        self._arena = Arena()
        self._quantized_bytes: Counter[DType] = Counter()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: slot.shape for name, slot in self._slots.items()}

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(slot.shape) for slot in self._slots.values())

    @property
    def quantization(self) -> str | None:
        """The commonest integer type of the matrices. An ONNX graph brings its own, and may mix them."""
        return next((dtype.name for dtype, _ in self._quantized_bytes.most_common(1)), None)

    def matrix_dtype(self, names: Iterable[str]) -> DType:
        """The type to hold these tensors in, as one matrix."""
        return self.precision.quantization or self.float_dtype(names)

    def float_dtype(self, names: Iterable[str]) -> DType:
        """The same, for tensors that are never quantised."""
        stored = {self._stored.get(name) or self.precision.weights for name in names}
        if not self.precision.as_stored:
            return self.precision.weights
        return stored.pop() if len(stored) == 1 else DType.float32

    def new_matrix(
        self,
        dtype: DType,
        outputs: int,
        inputs: int,
        groups: int = 1,
        gated: bool = False,
        wide: bool = False,
    ) -> Matrix:
        matrix = Matrix(self.kernels, dtype, outputs, inputs, groups, gated, wide)
        matrix.attach(self._take(matrix.nbytes))
        if dtype in QUANTIZED_TYPES:
            self._quantized_bytes[dtype] += matrix.nbytes
        return matrix

    def new_floats(self, *shape: int) -> Array:
        return self._take(4 * math.prod(shape)).view(np.float32).reshape(shape)

    def declare(self, name: str, shape: tuple[int, ...], dtype: DType, fill: Fill) -> None:
        self._slots[name] = _Slot(shape, dtype, fill)

    def check(self, tensors: Mapping[str, TensorSource], *, partial: bool = False) -> None:
        """Refuse tensors that don't fit the declared ones exactly. With `partial`, some may be absent."""
        if not partial and (missing := self._slots.keys() - tensors.keys()):
            raise CheckpointError(f"the weights are missing {_listed(missing)}, which the config calls for")
        if surplus := tensors.keys() - self._slots.keys():
            raise CheckpointError(
                f"the weights have a surplus tensor {_listed(surplus)}, which the config has no place for"
            )
        for name, source in tensors.items():
            if source.shape != (shape := self._slots[name].shape):
                raise CheckpointError(
                    f"weight {name!r} has shape {list(source.shape)}; the config calls for {list(shape)}"
                )
            if source.dtype not in FLOAT_TYPES:
                raise CheckpointError(
                    f"weight {name!r} has dtype {source.dtype}; expected bfloat16, float16 or float32"
                )

    def check_values(self, tensors: Mapping[str, TensorSource], outcome: str) -> None:
        """Read checked tensors through, and refuse a value that would not survive loading."""
        for name, source in tensors.items():
            largest, dtype = _largest_magnitude(source), self._slots[name].dtype
            if not math.isfinite(largest):
                raise CheckpointError(f"weight {name!r} holds NaN or infinity; {outcome}")
            if largest > _LIMITS[dtype]:
                raise CheckpointError(
                    f"weight {name!r} reaches {largest:g}, and {dtype.name} holds at most {_LIMITS[dtype]:g}, "
                    f"so it needs a wider type; {outcome}"
                )

    def load(self, tensors: Mapping[str, TensorSource], pool: ThreadPool) -> None:
        """Fill checked tensors in place, so that a recorded plan stays valid."""
        self._weigh_inputs(tensors, pool)
        self._fill(tensors, Packer(self.kernels, pool, self._importance))

    def quantize(
        self, tensors: Mapping[str, TensorSource], pool: ThreadPool
    ) -> Iterator[tuple[str, list[Blocks]]]:
        """Like `load`, and yields each tensor's name and slices. One that stays in floats has none."""
        self._weigh_inputs(tensors, pool)
        for name, slot in self._slots.items():
            slices: list[Blocks] = []
            slot.fill(tensors[name], Packer(self.kernels, pool, self._importance, kept=slices))
            yield name, slices

    def load_random(self, pool: ThreadPool) -> None:
        """Fill everything with small seeded values, for timing a config without its weights."""
        generator = np.random.default_rng(0)
        for name, slot in self._slots.items():
            values = (generator.random(slot.shape, dtype=np.float32) - 0.5) * 0.07
            source = TensorSource.from_array(values + 1 if "norm" in name else values)
            slot.fill(source, Packer(self.kernels, pool, search=False))

    def _weigh_inputs(self, tensors: Mapping[str, TensorSource], pool: ThreadPool) -> None:
        """Only a whole model in floats is measured. Anything else keeps the importance that there is."""
        is_saved = any(isinstance(source, QuantizedSource) for source in tensors.values())
        if self.calibrate is not None and tensors.keys() == self._slots.keys() and not is_saved:
            self._fill(tensors, Packer(self.kernels, pool, search=False))
            self._importance = self.calibrate(pool)

    def _fill(self, tensors: Mapping[str, TensorSource], packer: Packer) -> None:
        for name, source in tensors.items():
            self._slots[name].fill(source, packer)

    def _take(self, num_bytes: int) -> Array:
        self.num_bytes += num_bytes
        return self._arena.take(num_bytes)
