"""The CPU's two limits, as measured now."""

import numpy as np

from sennit import _native
from sennit.backends.cpu.backend import CpuBackend
from sennit.program.formats import Array

_PROBE_BYTES = 1 << 30  # beyond any CPU's caches
_ROW_BYTES = 1 << 20
_ROUNDS = 1 << 23
# A loop that only reads runs ahead of the prefetcher, and on a Xeon is slower than one that computes a little.
_PACES = (0, 3, 4, 5)


def _probe(
    backend: CpuBackend, memory: Array, dtype: str, rounds: int, runs: int, pace: int = 0
) -> tuple[list[float], int]:
    """The seconds of each run, and one thread's operations per round."""
    operations = np.zeros(1, np.int32)
    plan = _native.Plan(backend.kernels, 0)
    plan.probe(memory, _native.DType[dtype], rounds, operations, pace)
    return [plan.run(backend.thread_pool, _native.Batch()) for _ in range(runs)], int(operations[0])


def read_bandwidth(threads: int) -> float:
    """Bytes a second, each thread reading one stream from huge pages. A limit is the best of several runs."""
    backend = CpuBackend(threads)
    num_rows = max(min(_PROBE_BYTES, backend.available_memory() // 2) // _ROW_BYTES, 1)
    memory = _native.Memory(num_rows * _ROW_BYTES, huge_pages=True).view()
    memory[::4096] = 1  # untouched pages would all be one page of zeros
    rows = memory.reshape(num_rows, _ROW_BYTES)
    return memory.size / min(
        min(_probe(backend, rows, "float32", 0, runs=5, pace=pace)[0]) for pace in _PACES
    )


def peak_flops(threads: int, dtype: str) -> float:
    """Operations a second on registers, with the instruction that multiplies weights of this dtype."""
    # The fastest of many runs: while two threads of a virtual machine share a core, the rate is half.
    seconds, operations = _probe(CpuBackend(threads), np.zeros(1, np.uint8), dtype, _ROUNDS, runs=31)
    return threads * operations * _ROUNDS / min(seconds)
