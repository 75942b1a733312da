"""Tensors that are read a slice at a time."""

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sennit.backends.cpu.backend import expand_blocks
from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.program.formats import BFLOAT16, Blocks, Encoding


def to_float32(array: NDArray[Any]) -> NDArray[np.float32]:
    if array.dtype == BFLOAT16:
        return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32, copy=False)


@dataclass(frozen=True, eq=False)
class TensorSource:
    """A run of elements in row-major storage. Only `read` touches the storage."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    _fetch: Callable[[int, int], NDArray[Any]] = field(repr=False)  # (first element, count) -> flat array
    _offset: int = field(default=0, repr=False)
    # For storage on a GPU: the same as a PyTorch tensor there.
    _fetch_on_device: Callable[[int, int], Any] | None = field(default=None, repr=False, kw_only=True)

    @classmethod
    def on_device(
        cls, shape: tuple[int, ...], dtype: np.dtype[Any], fetch: Callable[[int, int], Any]
    ) -> "TensorSource":
        """`fetch` gives flat PyTorch tensors. `read` copies them to the host."""
        return cls(
            shape, dtype, lambda first, count: as_numpy(fetch(first, count).cpu()), _fetch_on_device=fetch
        )

    @property
    def is_on_device(self) -> bool:
        return self._fetch_on_device is not None

    def read_on_device(self) -> Any:
        """All of it, as a PyTorch tensor where it lies."""
        assert self._fetch_on_device is not None
        return self._fetch_on_device(self._offset, math.prod(self.shape)).reshape(self.shape)

    @classmethod
    def from_array(cls, value: Any) -> "TensorSource":
        """Wrap a NumPy array or a CPU torch tensor without copying it."""
        array = as_numpy(value)
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        rows = np.atleast_1d(array)
        return cls.of_rows(
            array.shape, dtype, lambda start, stop: np.ascontiguousarray(rows[start:stop], dtype)
        )

    @classmethod
    def of_rows(
        cls, shape: tuple[int, ...], dtype: np.dtype[Any], rows: Callable[[int, int], NDArray[Any]]
    ) -> "TensorSource":
        """`rows` gives those from a start to a stop, each time that any part of them is read."""
        width = math.prod(shape[1:])

        def fetch(first: int, count: int) -> NDArray[Any]:
            return rows(first // width, -(-(first + count) // width)).reshape(-1)[first % width :][:count]

        return cls(shape, dtype, fetch)

    @classmethod
    def join(cls, parts: Sequence["TensorSource"]) -> "TensorSource":
        """Pieces of one tensor, one after another along the first axis. Equal encodings survive."""
        if len(parts) > 1 and (joined := QuantizedSource.joined(parts)):
            return joined
        ends = list(itertools.accumulate(math.prod(part.shape) for part in parts))

        def fetch(first: int, count: int) -> NDArray[Any]:
            pieces = []
            for part, start, end in zip(parts, [0, *ends], ends, strict=False):
                if (low := max(first, start)) < (high := min(first + count, end)):
                    pieces.append(part._fetch(part._offset + low - start, high - low))
            return np.concatenate(pieces)

        def fetch_on_device(first: int, count: int) -> Any:
            whole = sys.modules["torch"].cat([part.read_on_device() for part in parts])
            return whole.reshape(-1)[first : first + count]

        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        if len(parts) > 1 and all(part.is_on_device for part in parts):
            return cls(shape, parts[0].dtype, fetch, _fetch_on_device=fetch_on_device)
        return parts[0] if len(parts) == 1 else cls(shape, parts[0].dtype, fetch)

    @classmethod
    def computed(
        cls, shape: tuple[int, ...], dtype: np.dtype[Any], compute: Callable[[], NDArray[Any]]
    ) -> "TensorSource":
        """A tensor that is made whole, and takes memory only from the first slice that is read to the last."""
        held: list[NDArray[Any]] = []

        def fetch(first: int, count: int) -> NDArray[Any]:
            if not held:
                held.append(compute().reshape(-1).view(dtype))
            whole = held.pop() if first + count == held[0].size else held[0]
            return whole[first : first + count]

        return cls(shape, dtype, fetch)

    def transposed(self) -> "TensorSource":
        """A matrix with its axes swapped. Reading any part of it reads all of the stored one."""
        if self.is_on_device:
            return self.on_device(
                self.shape[::-1],
                self.dtype,
                lambda first, count: self.read_on_device().T.reshape(-1)[first : first + count],
            )
        bits = f"u{self.dtype.itemsize}"
        return TensorSource.computed(self.shape[::-1], self.dtype, lambda: self.read().view(bits).T)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Rows `start` to `stop`, C-contiguous. They may share memory with a wrapped array."""
        part = self if start == 0 and stop is None else self.narrow(start, stop)
        count = math.prod(part.shape)
        flat = self._fetch(part._offset, count) if count else np.empty(0, self.dtype)
        return flat.reshape(part.shape)

    def narrow(self, start: int, stop: int | None) -> "TensorSource":
        """Rows `start` to `stop`. As in a slice, `stop` may lie past the end."""
        num_rows = self.shape[0] if self.shape else -1
        end = num_rows if stop is None else min(stop, num_rows)
        if not 0 <= start <= end:
            raise CheckpointError(f"A tensor of shape {self.shape} has no rows {start} to {stop}.")
        row = self.shape[1:]
        return replace(self, shape=(end - start, *row), _offset=self._offset + start * math.prod(row))

    def take_rows(self, indices: Sequence[int] | NDArray[Any]) -> "TensorSource":
        """These rows, in this order. Reading some reads all between them, so they should move only a little."""
        order = np.asarray(indices)

        def rows(start: int, stop: int) -> NDArray[Any]:
            wanted = order[start:stop]
            low = int(wanted.min())
            taken: NDArray[Any] = self.read(low, int(wanted.max()) + 1)[wanted - low]
            return taken

        return TensorSource.of_rows((len(order), *self.shape[1:]), self.dtype, rows)

    def select(self, index: int) -> "TensorSource":
        """One row, without the first axis."""
        return self.narrow(index, index + 1).reshape(self.shape[1:])

    def reshape(self, shape: Sequence[int]) -> "TensorSource":
        """The same elements in another shape, of which one size may be -1."""
        count, sizes = math.prod(self.shape), list(shape)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
            sizes[sizes.index(-1)] = count // known
        if math.prod(sizes) != count or any(size < 0 for size in sizes):
            raise CheckpointError(f"A tensor of shape {self.shape} can't be read as {tuple(shape)}.")
        return replace(self, shape=tuple(sizes))


@dataclass(frozen=True, eq=False)
class QuantizedSource(TensorSource):
    """Rows that are stored in blocks along the last axis, whatever their file. `read` expands them to float32.

    Cutting, joining and reordering whole rows keeps the blocks, and anything else gives floats.
    """

    encoding: Encoding = field(kw_only=True)
    # From the first row to the end row, counted over all axes but the last.
    _fetch_blocks: Callable[[int, int], Blocks] = field(kw_only=True, repr=False)

    @classmethod
    def of_blocks(
        cls, shape: tuple[int, ...], encoding: Encoding, fetch_blocks: Callable[[int, int], Blocks]
    ) -> "QuantizedSource":
        inputs = shape[-1]

        def fetch(first: int, count: int) -> NDArray[Any]:
            blocks = fetch_blocks(first // inputs, -(-(first + count) // inputs))
            return expand_blocks(blocks, encoding, inputs).reshape(-1)[first % inputs :][:count]

        return cls(shape, np.dtype(np.float32), fetch, encoding=encoding, _fetch_blocks=fetch_blocks)

    @classmethod
    def joined(cls, sources: Sequence[TensorSource]) -> "QuantizedSource | None":
        """None unless all are matrices of one encoding."""
        parts = [part for part in sources if isinstance(part, cls) and len(part.shape) == 2]
        if len(parts) < len(sources) or len({(part.encoding, part.shape[1]) for part in parts}) > 1:
            return None
        edges = list(itertools.accumulate((part.shape[0] for part in parts), initial=0))

        def fetch_blocks(first: int, end: int) -> Blocks:
            pieces = []
            for part, (start, stop) in zip(parts, itertools.pairwise(edges), strict=True):
                if (low := max(first, start)) < (high := min(end, stop)):
                    pieces.append(part.read_blocks(low - start, high - start))
            return Blocks.join(pieces)

        return cls.of_blocks((edges[-1], parts[0].shape[1]), parts[0].encoding, fetch_blocks)

    def read_blocks(self, start: int = 0, stop: int | None = None) -> Blocks:
        """Rows of a matrix, as they are stored."""
        num_rows, inputs = self.shape
        first = self._offset // inputs
        return self._fetch_blocks(first + start, first + (num_rows if stop is None else stop))

    def narrow(self, start: int, stop: int | None) -> TensorSource:
        return super().narrow(start, stop) if len(self.shape) > 1 else self._floats().narrow(start, stop)

    def reshape(self, shape: Sequence[int]) -> TensorSource:
        reshaped = super().reshape(shape)
        return reshaped if reshaped.shape[-1:] == self.shape[-1:] else self._floats().reshape(shape)

    def take_rows(self, indices: Sequence[int] | NDArray[Any]) -> TensorSource:
        if len(self.shape) != 2:
            return super().take_rows(indices)
        order = np.asarray(indices)

        def fetch_blocks(first: int, end: int) -> Blocks:
            wanted = order[first:end]
            low = int(wanted.min())
            return self.read_blocks(low, int(wanted.max()) + 1).take(wanted - low)

        return self.of_blocks((len(order), self.shape[1]), self.encoding, fetch_blocks)

    def _floats(self) -> TensorSource:
        return TensorSource(self.shape, self.dtype, self._fetch, self._offset)


def as_numpy(value: Any, name: str = "the tensor") -> NDArray[Any]:
    """A view of a NumPy array or a CPU torch tensor, with bf16 as `BFLOAT16`."""
    if isinstance(value, np.ndarray):
        return value.view(BFLOAT16) if value.dtype.name == "bfloat16" else value
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it already
    if torch is None or not isinstance(value, torch.Tensor):
        raise InvalidArgumentError(
            f"{name} is a {type(value).__name__}; expected a NumPy array or a CPU tensor"
        )
    if value.device.type != "cpu":
        raise InvalidArgumentError(f"{name} is on {value.device}; expected the CPU, so call .cpu() on it")
    try:
        if value.dtype == torch.bfloat16:
            return np.asarray(value.detach().view(torch.int16).numpy().view(BFLOAT16))
        return np.asarray(value.detach().numpy())
    except (TypeError, RuntimeError) as error:
        raise InvalidArgumentError(
            f"{name} is a {value.dtype} {type(value).__name__} with layout {value.layout}; "
            "expected a plain dense tensor of float32, float16 or bfloat16"
        ) from error
