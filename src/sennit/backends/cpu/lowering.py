"""From a program to a native plan: a flat list of kernel calls on real memory."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sennit import _native
from sennit.backends.cpu.fusion import Chain, RoutedLinears, buffers_of, fuse
from sennit.backends.cpu.memory import Arena, Storages, new_partials
from sennit.program import ops
from sennit.program.buffers import Bound, Buffer, CacheSlice
from sennit.program.formats import Activation, Array, DType, Matrix, PageLayout, Window
from sennit.program.program import Program

# The method of `_native.Plan` for each op. Its keywords are the op's fields.
_METHODS: dict[type[ops.Op], str] = {
    ops.AddSquares: "add_squares",
    ops.Attention: "attention",
    ops.BidirectionalAttention: "attention",
    ops.Combine: "combine",
    ops.Convolve: "convolve",
    ops.DeltaRule: "delta_rule",
    ops.Embed: "embed",
    ops.GatherOutputs: "gather_outputs",
    ops.GatherPicked: "gather_picked",
    ops.Linear: "linear",
    ops.MambaScan: "mamba_scan",
    ops.Map: "map",
    ops.Norm: "norm",
    ops.RotaryTable: "rotary_table",
    ops.Rotate: "rotate",
    ops.Route: "route",
    ops.Sample: "sample",
    ops.TemperatureTable: "temperature_table",
    ops.WriteCache: "write_cache",
}


def native_dtype(dtype: DType) -> _native.DType:
    return _native.DType[dtype.name]


def native_layout(kernels: _native.Kernels, layout: PageLayout) -> _native.PageLayout:
    sizes = layout.heads, layout.key_dim, layout.value_dim
    return _native.PageLayout(
        kernels, native_dtype(layout.dtype), *sizes, latent=layout.latent, quantized=layout.quantized
    )


class Lowered:
    """A program's plan, in which the native module has checked every shape."""

    def __init__(
        self, program: Program, kernels: _native.Kernels, pools: Sequence[Array], storages: Storages
    ) -> None:
        """`pools` are by track, with a row for each unit. `storages` gains those that it lacks."""
        self.plan = _native.Plan(kernels, program.max_rows)
        self.labels: list[str] = []  # by call
        self.tap_ends: dict[int, int] = {}  # by track: the calls that it takes to store its rows
        self._kernels, self._pools, self._storages = kernels, pools, storages
        self._arena = Arena()
        outputs = {buffer.storage for buffer in program.outputs.values()}
        in_head = {buffer.storage for op in program.head for _, buffer in buffers_of(op)}
        for op in fuse(program.body, outputs | in_head):
            self._add(op)
        if program.head:
            self.plan.begin_head(program.head_rows)
        for op in fuse(program.head, outputs):
            self._add(op)

    def array(self, buffer: Buffer) -> Array:
        if (rows := self._storages.get(buffer.storage)) is None:
            rows = self._storages[buffer.storage] = self._arena.rows(buffer.storage)
        return rows[:, buffer.first : buffer.first + buffer.width]

    @cached_property
    def _partials(self) -> Array:
        return new_partials()

    def _add(self, op: ops.Op) -> None:
        match op:
            case ops.Tap():
                return self._add_tap(op)
            case ops.BeginTail():
                return self.plan.begin_tail([self.array(buffer) for buffer in op.carried])
            case ops.GatherStored():
                rows = self._lower(op.pages).view(np.float32).reshape(-1, op.out.width)
                self.plan.gather_picked(x=rows, out=self.array(op.out))
            case RoutedLinears(route, linears):
                self._record(route, sorted=None)
                for linear in linears:
                    self._record(linear, x=route.x, places=route.places)
                return self.labels.extend(each.label for each in (route, *linears))
            case Chain(links):
                self.plan.begin_chain()
                for link in links:
                    self._record(link)
                self.plan.end_chain()
            case _:
                self._record(op)
        self.labels.append(op.label)

    def _record(self, op: ops.Op, **changes: Buffer | None) -> None:
        fields = vars(op) | changes
        arguments = {name: self._lower(value) for name, value in fields.items() if name != "label"}
        if isinstance(op, ops.WriteCache | ops.Attention):
            arguments["track"] = op.pages.index if isinstance(op.pages, Bound) else op.pages.track
        if isinstance(op, ops.Convolve | ops.DeltaRule | ops.MambaScan):
            arguments.update(states=arguments["states"].view(np.float32), track=op.states.track)
        if isinstance(op, ops.Attention):
            arguments.update(partials=self._partials)
        if isinstance(op, ops.BidirectionalAttention):
            arguments.update(pages=None, track=0, window=_native.Window())
        if isinstance(op, ops.DeltaRule):
            arguments.update(normalize=True, beta_range=1)
        getattr(self.plan, _METHODS[type(op)])(**arguments)

    def _add_tap(self, tap: ops.Tap) -> None:
        track = tap.pages.track
        self.plan.set_condition(track)
        for op in tap.prepare:
            self._add(op)
        self.plan.store_rows(self.array(tap.x), self._lower(tap.pages).view(np.float32), track)
        self.labels.append(tap.label)
        self.plan.set_condition(None)
        self.tap_ends[track] = len(self.plan)

    def _lower(self, value: object) -> Any:
        match value:
            case Buffer():
                return self.array(value)
            case Matrix():
                return value.packed
            case Activation():
                return _native.Activation[value.name]
            case CacheSlice():
                return self._pools[value.track][:, value.offset : value.offset + value.num_bytes]
            case Bound():
                return None
            case PageLayout():
                return native_layout(self._kernels, value)
            case Window():
                return _native.Window(value.sliding, value.chunk)
        return value
