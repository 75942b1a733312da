"""Kernel calls as data, and lists of them that replay as CUDA graphs."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch

from sennit.backends.cuda.device import Device

Kernel = Any  # a function under triton.jit


class Shape(NamedTuple):
    """All that a step's launches depend on. Its counts come from the host, and include padding."""

    rows: int  # in a head, the outputs that it takes at once
    sequences: int = 0
    chunks: int = 0
    chunk_rows: int = 0  # at most
    picked: int = 0
    outputs: int = 0
    first_output: int = 0
    taps: frozenset[int] = frozenset()
    last_tap: int | None = None
    has_top_k: bool = False
    has_top_p: bool = False
    has_processed: bool = False  # some output wants the sampled distribution's top logprobs or its rank


class Call(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    label: str

    def run(self, *, overlaps: bool = False) -> None:
        # Without fusion, whether a product is rounded can't depend on how a loop was unrolled.
        self.kernel[self.grid](**self.arguments, enable_fp_fusion=False, launch_pdl=overlaps)


@cache
def parameters(kernel: Kernel) -> tuple[str, ...]:
    return tuple(inspect.signature(kernel.fn).parameters)


@dataclass(frozen=True)
class Launch:
    """A call that lacks only a step's shape."""

    kernel: Kernel
    grid: Callable[[Shape], tuple[int, ...]]
    arguments: dict[str, Any] = field(repr=False)
    label: str
    is_needed: Callable[[Shape], bool]

    def bind(self, shape: Shape) -> Call:
        counts = {"num_rows": shape.rows, "first_output": shape.first_output}
        wanted = {name: count for name, count in counts.items() if name in parameters(self.kernel)}
        return Call(self.kernel, self.grid(shape), self.arguments | wanted, self.label)


def bind_all(launches: Sequence[Launch], shape: Shape) -> list[Call]:
    return [launch.bind(shape) for launch in launches if launch.is_needed(shape)]


class Replay:
    """Calls whose arguments never change. The first run compiles them, and the second captures a graph."""

    def __init__(self, device: Device, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.num_runs = 0
        self._device = device
        self._graph: torch.cuda.CUDAGraph | None = None

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def run(self) -> None:
        if self._graph is None and self.num_runs and self.calls and self._device.is_real:
            self._graph = self._capture()
        if self._graph is None:
            self._launch()
        else:
            self._graph.replay()
        self.num_runs += 1

    def _launch(self) -> None:
        # The first kernel waits in full, so all may read at once what was written before the step.
        for index, call in enumerate(self.calls):
            call.run(overlaps=self._device.overlaps and index > 0)

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="relaxed")  # other threads may go on using the device
            try:
                self._launch()
            finally:
                graph.capture_end()
        return graph
