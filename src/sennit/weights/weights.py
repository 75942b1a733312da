"""The tensors that a model declares, and filling them from a checkpoint."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from sennit.checkpoint import TensorSource, to_float32
from sennit.checkpoint.tensor import QuantizedSource
from sennit.errors import CheckpointError
from sennit.program.formats import FLOAT_TYPES, Array, Blocks, DType, Encoding, Matrix, MatrixRows, Precision
from sennit.program.protocols import Backend, DeviceBackend
from sennit.weights.packer import SLICE_BYTES, Packer

# A smaller model loads in less time than a second thread would save.
_OVERLAP_BYTES = 32 << 20
_FLOAT16_MAX = 65504.0
# The largest magnitude that each type holds. A block of integers has an fp16 scale.
_LIMITS = {
    DType.float32: float(np.finfo(np.float32).max),
    DType.bfloat16: (2 - 2**-7) * 2.0**127,
    DType.float16: _FLOAT16_MAX,
    DType.int8: 127 * _FLOAT16_MAX,
    DType.int4: 7 * _FLOAT16_MAX,
}

# Writes a stored tensor of the declared shape into the memory that was set aside for it. It must give the
# packer the tensor's rows first to last, because `Weights.quantize` saves them in the order that it sees.
Fill = Callable[[TensorSource, Packer], None]
# Is told the weights that are done, and their total.
Progress = Callable[[int, int], None]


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
    if source.is_on_device:
        return float(source.read_on_device().norm(math.inf))
    size = source.dtype.itemsize
    bits, unsigned = np.dtype(f"u{size}"), (1 << 8 * size - 1) - 1
    height = max(SLICE_BYTES // (math.prod(source.shape[1:]) * size * 8), 1)
    slices = (source.read(row, row + height).view(bits) for row in range(0, source.shape[0], height))
    largest = np.array([max((rows & unsigned).max() for rows in slices)], bits)
    return float(to_float32(largest.view(source.dtype))[0])


class Weights:
    """A model's weights, by the names that its layers declare.

    Memory is set aside when a weight is declared, and first touched when it is loaded. It never moves, so
    programs stay valid over any number of loads. Each name has exactly one place.
    """

    def __init__(self, backend: Backend, precision: Precision, stored: Mapping[str, TensorSource]) -> None:
        self.backend = backend
        self.precision = precision
        self.num_bytes = 0
        # Runs the model as it is loaded so far, and says how much each input of a matrix matters.
        self.calibrate: Callable[[], Mapping[Matrix, Array]] | None = None
        self._importance: Mapping[Matrix, Array] = {}
        self._stored = {name: FLOAT_TYPES.get(source.dtype) for name, source in stored.items()}
        self._blocks = {name: x.encoding for name, x in stored.items() if isinstance(x, QuantizedSource)}
        self._slots: dict[str, _Slot] = {}
        self._is_loaded = False
        self._num_weights: Counter[str] = Counter()  # of the matrices, by encoding
        self._num_bytes: Counter[str] = Counter()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: slot.shape for name, slot in self._slots.items()}

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(slot.shape) for slot in self._slots.values())

    @property
    def quantization(self) -> str | None:
        """The encoding that most bytes of quantized matrices have. A file may mix several."""
        floats = {dtype.name for dtype in FLOAT_TYPES.values()}
        return next((name for name, _ in self._num_bytes.most_common() if name not in floats), None)

    def encodings(self) -> dict[str, tuple[int, int]]:
        """By the name of an encoding: how many weights of matrices have it, and their bytes in memory."""
        return {name: (self._num_weights[name], size) for name, size in self._num_bytes.most_common()}

    def block_encoding(self, name: str, *, is_precise: bool = False) -> Encoding | None:
        """How a matrix is quantized, if it is: as it is stored, or else as was asked unless it `is_precise`."""
        asked = None if is_precise else self.precision.quantization
        return self._blocks.get(name) or (Encoding(asked) if asked else None)

    def matrix_encoding(self, names: Iterable[str]) -> Encoding:
        """How to hold these tensors, as one matrix. Blocks that don't agree become floats."""
        names = list(names)
        first, *others = {self.block_encoding(name) for name in names}
        return first if first is not None and not others else self.float_encoding(names)

    def float_encoding(self, names: Iterable[str]) -> Encoding:
        """The same, in floats. Only float32 holds stored blocks without rounding them again."""
        names = list(names)
        if not self.precision.as_stored and not any(name in self._blocks for name in names):
            return Encoding(self.precision.weights)
        stored = {self._stored.get(name) or self.precision.weights for name in names}
        return Encoding(stored.pop() if len(stored) == 1 else DType.float32)

    def new_matrix(
        self, encoding: Encoding, outputs: int, inputs: int, groups: int = 1, *, gated: bool = False
    ) -> Matrix:
        matrix = self.backend.new_matrix(encoding, outputs, inputs, groups, gated=gated)
        self.num_bytes += matrix.num_bytes
        self._num_bytes[encoding.name] += matrix.num_bytes
        self._num_weights[encoding.name] += groups * outputs * inputs * (1 + gated)
        return matrix

    def new_floats(self, *shape: int) -> Array:
        floats = self.backend.new_floats(math.prod(shape))
        self.num_bytes += floats.nbytes
        return floats.reshape(shape)

    def declare(self, name: str, shape: tuple[int, ...], dtype: DType, fill: Fill) -> None:
        if name in self._slots:
            raise CheckpointError(
                f"the model declares the weight {name!r} twice; expected once. "
                "To share a weight, build its layer once and use that object in both places"
            )
        self._slots[name] = _Slot(shape, dtype, fill)

    def declare_rows(self, name: str, count: int, place: MatrixRows) -> None:
        """Declare a tensor that holds `count` of a matrix's outputs."""
        matrix = place.matrix
        self.declare(
            name, (count, matrix.inputs), matrix.dtype, lambda source, packer: packer.pack(source, place)
        )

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
            held = self._blocks.get(name)
            if held and self._slots[name].dtype is DType.ggml and getattr(source, "encoding", None) != held:
                raise CheckpointError(
                    f"weight {name!r} is held in {held.name}, which Sennit reads but doesn't write; "
                    "load a model in floats to replace its weights"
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
            if largest > _LIMITS.get(dtype, math.inf):
                raise CheckpointError(
                    f"weight {name!r} reaches {largest:g}, and {dtype.name} holds at most {_LIMITS[dtype]:g}, "
                    f"so it needs a wider type; {outcome}"
                )

    def load(self, tensors: Mapping[str, TensorSource], on_progress: Progress | None = None) -> None:
        """Fill checked tensors in place."""
        self._weigh_inputs(tensors)
        packer = Packer(self.backend, self._importance)
        # An update comes from memory, so only the first load has reading to overlap.
        with (
            packer.overlapping() if self.num_bytes > _OVERLAP_BYTES and not self._is_loaded else nullcontext()
        ):
            self._fill(tensors, packer, on_progress)
        self._finish()

    def quantize(self, tensors: Mapping[str, TensorSource]) -> Iterator[tuple[str, list[Blocks]]]:
        """Like `load`, and yields each tensor's name and slices. One that stays in floats has none."""
        self._weigh_inputs(tensors)
        for name, slot in self._slots.items():
            slices: list[Blocks] = []
            slot.fill(tensors[name], Packer(self.backend, self._importance, kept=slices))
            yield name, slices

    def load_random(self) -> None:
        """Fill everything with small seeded values, for timing a config without its weights."""
        generator = np.random.default_rng(0)
        for name, slot in self._slots.items():
            values = (generator.random(slot.shape, dtype=np.float32) - 0.5) * 0.07
            source = TensorSource.from_array(values + 1 if "norm" in name else values)
            slot.fill(source, Packer(self.backend, search=False))
        self._finish()

    def _finish(self) -> None:
        if isinstance(self.backend, DeviceBackend):
            self.backend.finish_loading()
        self._is_loaded = True

    def _weigh_inputs(self, tensors: Mapping[str, TensorSource]) -> None:
        """Only a whole model in floats is measured. Anything else keeps the importance that there is."""
        has_blocks = any(isinstance(source, QuantizedSource) for source in tensors.values())
        if self.calibrate is not None and tensors.keys() == self._slots.keys() and not has_blocks:
            self._fill(tensors, Packer(self.backend, search=False))
            self._importance = self.calibrate()

    def _fill(
        self, tensors: Mapping[str, TensorSource], packer: Packer, on_progress: Progress | None = None
    ) -> None:
        done, total = 0, sum(math.prod(source.shape) for source in tensors.values())
        for name, source in tensors.items():
            self._slots[name].fill(source, packer)
            done += math.prod(source.shape)
            if on_progress is not None:
                on_progress(done, total)
