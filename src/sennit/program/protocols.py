"""What a back end provides. Nothing above it knows where memory lies, or how an op is computed."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from sennit.program.formats import Array, Blocks, DType, Encoding, Matrix, MatrixRows, PageLayout
from sennit.program.program import Program
from sennit.program.step import Reply, StepInput, StepResult


class PoolMemory(Protocol):
    """Room for the equal units of one pool. Only what has been written need cost memory."""

    def read(self, unit: int) -> Array:
        """A unit's bytes on the host, valid until the next step."""

    def copy(self, source: int, targets: Sequence[int]) -> None: ...

    def zero(self, units: Sequence[int]) -> None: ...

    def release(self, offset: int, num_bytes: int) -> None:
        """Give these bytes back. Their contents are lost."""


class DecodeLoop(Protocol):
    """Repeats one step, feeding each sequence its own sample, until an end token or the limit stops it."""

    @property
    def num_steps(self) -> int: ...

    @property
    def num_computed_tokens(self) -> int: ...

    def run(self, max_steps: int) -> int:
        """Returns how many sequences are unfinished."""

    def replies(self) -> list[Reply]: ...


class Executor(Protocol):
    """Runs one program, for one thread at a time. A row's bits never depend on the other rows of its step."""

    @property
    def num_chunk_tables(self) -> int:
        """How many (sequence, chunk) work lists it has built for recurrent layers."""

    def run(self, step: StepInput) -> StepResult:
        """Raises ValueError, before it computes anything, if an index of the step is out of range."""

    def decode_loop(self, step: StepInput, max_tokens: int) -> DecodeLoop:
        """`step` has one row for each sequence, and seats it with a sampler and with tables that last."""

    def write(self, name: Hashable, rows: Array) -> None:
        """Fill the first rows of one of the program's inputs."""

    def read(self, name: Hashable, num_rows: int) -> Array:
        """The first rows of one of the program's outputs, valid until the next step."""

    def profile(self) -> AbstractContextManager[dict[str, float]]:
        """Yields a dict that, after the block, holds the seconds spent under each op's label."""


class Backend(Protocol):
    """One device, and its number formats. Asking for sizes and matrices costs no memory and starts nothing."""

    @property
    def name(self) -> str:
        """The instruction set or the device. Bits are equal only under one name."""

    @property
    def threads(self) -> int: ...

    def available_memory(self) -> int: ...

    def input_dtype(self, weights: DType) -> DType:
        """What a matmul reads, with weights or keys of this type."""

    def page_bytes(self, layout: PageLayout) -> int: ...

    def new_matrix(
        self, encoding: Encoding, outputs: int, inputs: int, groups: int, *, gated: bool
    ) -> Matrix:
        """A matrix of zeros. Raises ValueError for sizes that the kernels can't take."""

    def new_floats(self, count: int) -> Array:
        """Zeros, for a constant that loading fills in place."""

    def pack(self, rows: Array | Blocks, place: MatrixRows) -> None:
        """Write rows in place: floats into a float matrix, or blocks into a quantized one."""

    def quantize(self, rows: Array, dtype: DType, importance: Array | None, *, search: bool) -> Blocks:
        """With `search`, the scales minimize the squared error, weighted by each input's `importance`."""

    def pool_memory(self, num_units: int, unit_bytes: int, slab_bytes: int) -> PoolMemory:
        """It will be used, and released, in whole slabs."""

    def compile(self, program: Program, pools: Sequence[PoolMemory] = ()) -> Executor:
        """`pools` are by track. Raises ValueError for an op or a shape that the back end lacks."""


@runtime_checkable
class DeviceBackend(Protocol):
    """What a back end adds if its memory isn't the host's."""

    def pack_tensor(self, rows: Any, place: MatrixRows) -> None:
        """As `pack`, from a PyTorch tensor on a GPU, without passing through the host."""

    def finish_loading(self) -> None:
        """Send the constants of `new_floats` to the device, and wait until it has every weight."""
