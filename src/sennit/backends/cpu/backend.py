"""One instruction set and one pool of threads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import cast

import numpy as np

from sennit import _native, system
from sennit.backends.cpu.executor import CpuExecutor
from sennit.backends.cpu.lowering import Lowered, native_dtype, native_layout
from sennit.backends.cpu.memory import Arena, CpuPoolMemory, Storages, carried
from sennit.backends.cpu.topology import Topology
from sennit.errors import InvalidArgumentError
from sennit.program.formats import Array, Blocks, DType, Encoding, Matrix, MatrixRows, PageLayout
from sennit.program.limits import BLOCK_INPUTS
from sennit.program.program import Program
from sennit.program.protocols import PoolMemory

# Of the C++ sources and their compiler options.
KERNELS_FINGERPRINT: str = _native.FINGERPRINT


def available_isas() -> list[str]:
    return [kernels.name for kernels in _native.available_kernels()]


def expand_blocks(blocks: Blocks, encoding: Encoding, inputs: int) -> Array:
    """The exact values of quantized rows, as float32."""
    out = np.empty((len(blocks.codes), inputs), np.float32)
    _native.expand_blocks(native_dtype(encoding.dtype), encoding.wide, encoding.ggml_type, *blocks, out)
    return out


class CpuBackend:
    """It takes the instruction set that `SENNIT_ISA` names, or the fastest. Its threads start at first use."""

    def __init__(self, threads: int | None = None) -> None:
        try:
            self.kernels = _native.select_kernels()
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None
        self._threads = threads
        self._weights = Arena()
        self._storages = Storages()

    @property
    def name(self) -> str:
        return self.kernels.name

    @cached_property
    def threads(self) -> int:
        return self._threads or system.default_threads()

    @cached_property
    def thread_pool(self) -> _native.ThreadPool:
        return _native.ThreadPool(self.threads, self._topology.places())

    @cached_property
    def _topology(self) -> Topology:
        return Topology.read(self.threads)

    def available_memory(self) -> int:
        return system.available_memory()

    def input_dtype(self, weights: DType) -> DType:
        return DType[self.kernels.input_dtype(native_dtype(weights)).name]

    def page_bytes(self, layout: PageLayout) -> int:
        return native_layout(self.kernels, layout).nbytes

    def new_matrix(
        self, encoding: Encoding, outputs: int, inputs: int, groups: int, *, gated: bool
    ) -> Matrix:
        dtype = native_dtype(encoding.dtype)
        packed = _native.Matrix(
            self.kernels,
            dtype,
            outputs,
            inputs,
            groups,
            gated=gated,
            wide=encoding.wide,
            ggml_type=encoding.ggml_type,
        )
        memory = self._weights.take(packed.nbytes)
        self._topology.place(memory, has_experts=groups > 1)
        packed.attach(memory)
        return Matrix(encoding.dtype, outputs, inputs, groups, gated, packed.nbytes, packed)

    def new_floats(self, count: int) -> Array:
        return self._weights.take(4 * count).view(np.float32)

    def pack(self, rows: Array | Blocks, place: MatrixRows) -> None:
        with self._at_once() as plan:
            if isinstance(rows, Blocks):
                plan.pack_blocks(*rows, place.matrix.packed, place.group, place.first, up=place.up)
            else:
                plan.pack(carried(rows), place.matrix.packed, place.group, place.first, up=place.up)

    def quantize(self, rows: Array, dtype: DType, importance: Array | None, *, search: bool) -> Blocks:
        num_blocks = -(-rows.shape[1] // BLOCK_INPUTS)
        code_bytes = num_blocks * BLOCK_INPUTS // (2 if dtype == DType.int4 else 1)
        blocks = Blocks(
            np.empty((len(rows), code_bytes), np.uint8),
            np.empty((len(rows), num_blocks), np.float32),
            np.empty((len(rows), num_blocks), np.uint8),
        )
        with self._at_once() as plan:
            plan.quantize(carried(rows), native_dtype(dtype), *blocks, importance, search=search)
        return blocks

    def pool_memory(self, num_units: int, unit_bytes: int, slab_bytes: int) -> CpuPoolMemory:
        return CpuPoolMemory(num_units, unit_bytes, slab_bytes)

    def compile(self, program: Program, pools: Sequence[PoolMemory] = ()) -> CpuExecutor:
        units = [cast(CpuPoolMemory, pool).units for pool in pools]
        lowered = Lowered(program, self.kernels, units, self._storages)
        return CpuExecutor(program, lowered, units, self.thread_pool)

    @contextmanager
    def _at_once(self) -> Iterator[_native.Plan]:
        """A plan without tokens, which runs when the block ends."""
        plan = _native.Plan(self.kernels, 0)
        yield plan
        plan.run(self.thread_pool, _native.Batch())
