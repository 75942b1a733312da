"""Layers whose past is a state of fixed size: Gated DeltaNet, Kimi Delta Attention and Mamba2."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sennit.cache.specs import StateSpec
from sennit.checkpoint import Config
from sennit.errors import CheckpointError
from sennit.layers.linear import Linear, Residual
from sennit.layers.norm import Norm
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import Activation, Array
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope


@dataclass(frozen=True)
class StateShape:
    """Each of `heads` keeps a [key_dim, value_dim] matrix. Several may share one of the `key_heads`."""

    hidden: int
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    activation: Activation  # after it
    epsilon: float
    tiled_heads: bool = False  # head j reads key head j mod key_heads, where otherwise neighbours share one

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise CheckpointError(
                f"the recurrent layers have {self.heads} heads; expected a multiple of their {self.key_heads} key heads or groups"
            )

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width


class _Recurrent:
    """A convolution and then a scan. Their two states share a slot, the scan's first."""

    def __init__(
        self,
        scope: Scope,
        shape: StateShape,
        convolutions: Sequence[str] = ("conv1d",),
        *,
        conv_bias: bool = False,
    ) -> None:
        self._shape = shape
        self._taps = scope.weights.new_floats(shape.taps, shape.channels)
        for name, taps in zip(convolutions, np.split(self._taps, len(convolutions), axis=1), strict=True):
            scope.floats(f"{name}.weight", taps.shape[1], 1, shape.taps, into=taps, convert=np.transpose)
        self._conv_bias = scope.floats("conv1d.bias", shape.channels) if conv_bias else None
        matrices = (shape.heads, shape.key_dim, shape.value_dim)
        scan_bytes = 4 * math.prod(matrices)
        conv_bytes = 4 * (shape.taps - 1) * shape.channels
        slot = scope.cache.declare(StateSpec("recurrent", scan_bytes + conv_bytes, matrices))
        self._scan_states, self._conv_states = slot.split(scan_bytes)

    def _convolve(self, recorder: Recorder, x: Buffer) -> Buffer:
        out = recorder.buffer(x.width)
        recorder.add(
            ops.Convolve(x, out, self._taps, self._conv_bias, self._shape.activation, self._conv_states)
        )
        return out


class _DeltaRule(_Recurrent):
    _a_log: Array
    _dt_bias: Array

    def _delta_rule(self, recorder: Recorder, qkv: Buffer, gates: Buffer, betas: Buffer) -> Buffer:
        shape = self._shape
        widths = shape.key_width, shape.key_width, shape.value_width
        queries, keys, values = self._convolve(recorder, qkv).split(widths)
        out = recorder.buffer(shape.value_width)
        recorder.add(
            ops.DeltaRule(
                queries,
                keys,
                values,
                gates=gates,
                betas=betas,
                out=out,
                states=self._scan_states,
                key_heads=shape.key_heads,
                value_heads=shape.heads,
                scale=shape.key_dim**-0.5,
                a_log=self._a_log,
                dt_bias=self._dt_bias,
                tiled_heads=shape.tiled_heads,
            )
        )
        return out


class GatedDeltaNet(_DeltaRule):
    """The delta rule with one decay per head."""

    def __init__(self, scope: Scope, shape: StateShape, output_gate: Activation) -> None:
        super().__init__(scope, shape)
        self._gate_activation = output_gate
        widths = {"qkv": shape.channels, "z": shape.value_width, "b": shape.heads, "a": shape.heads}
        self.entry = Linear.fused(
            scope, shape.hidden, {f"in_proj_{part}": width for part, width in widths.items()}, num_precise=2
        )
        self._a_log, self._dt_bias = scope.floats("A_log", shape.heads), scope.floats("dt_bias", shape.heads)
        self._norm = Norm.rms(scope / "norm", shape.value_dim, shape.epsilon)
        self._output = Linear.fused(scope, shape.value_width, {"out_proj": shape.hidden})

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None:
        qkv, output_gate, betas, gates = self.entry.split(self.entry(recorder, x))
        mixed = recorder.recur(self._delta_rule, qkv, gates, betas)
        normed = self._norm.gated(
            recorder, mixed, self._output.input_buffer(recorder), output_gate, self._gate_activation
        )
        self._output.add_to(recorder, normed, residual)


class KimiDeltaAttention(_DeltaRule):
    """The delta rule with a decay per key channel. Both of its gates are low-rank projections."""

    CONVOLUTIONS = ("q_conv1d", "k_conv1d", "v_conv1d")

    def __init__(self, scope: Scope, shape: StateShape) -> None:
        super().__init__(scope, shape, self.CONVOLUTIONS)
        width, rank = shape.value_width, shape.key_dim
        parts = {"q_proj": width, "k_proj": width, "v_proj": width, "f_a_proj": rank, "g_a_proj": rank}
        self.entry = Linear.fused(scope, shape.hidden, {**parts, "b_proj": shape.heads}, num_precise=3)
        self._forget_gate = Linear.fused(scope, rank, {"f_b_proj": width}, num_precise=1)
        self._output_gate = Linear.fused(scope, rank, {"g_b_proj": width}, num_precise=1)
        self._a_log, self._dt_bias = (
            scope.floats("A_log", 1, 1, shape.heads, 1),
            scope.floats("dt_bias", width),
        )
        self._norm = Norm.rms(scope / "o_norm", shape.value_dim, shape.epsilon)
        self._output = Linear.fused(scope, width, {"o_proj": shape.hidden})

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None:
        projected = self.entry(recorder, x)
        *_, forget, keep, betas = self.entry.split(projected)
        qkv = projected.columns(0, self._shape.channels)
        gates = self._forget_gate(recorder, forget)
        mixed = recorder.recur(self._delta_rule, qkv, gates, betas)
        out = self._output.input_buffer(recorder)
        self._output.add_to(
            recorder,
            self._norm.gated(recorder, mixed, out, self._output_gate(recorder, keep), Activation.sigmoid),
            residual,
        )


def read_step_limits(config: Config, *keys: str) -> tuple[float, float]:
    match config.items(*keys, default=[0.0, math.inf]):
        case [int() | float() as low, int() | float() as high] if low <= high:
            return low, high
        case limits:
            raise CheckpointError(f"time_step_limit is {limits!r:.60}; expected a lower and an upper bound")


class Mamba2(_Recurrent):
    """B and C play the parts of keys and queries, and their groups are the shape's key heads."""

    def __init__(
        self,
        scope: Scope,
        shape: StateShape,
        step_limits: tuple[float, float],
        *,
        bias: bool,
        conv_bias: bool,
    ) -> None:
        super().__init__(scope, shape, conv_bias=conv_bias)
        width = shape.value_width
        self.entry = Linear.fused(
            scope,
            shape.hidden,
            {"in_proj": width + shape.channels, "in_proj.dt": shape.heads},
            bias=bias,
            num_precise=1,
        )
        self._per_head = [scope.floats(name, shape.heads) for name in ("A_log", "dt_bias", "D")]
        self._step_limits = step_limits
        self._norm = Norm(width // shape.key_heads, shape.epsilon, scope.floats("norm.weight", width))
        self._output = Linear.fused(scope, width, {"out_proj": shape.hidden}, bias=bias)

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None:
        projected, dt = self.entry.split(self.entry(recorder, x))
        gate, xbc = projected.split([self._shape.value_width, self._shape.channels])
        scanned = recorder.recur(self._scan, xbc, dt)
        out = self._output.input_buffer(recorder)
        self._output.add_to(
            recorder,
            self._norm.gated(recorder, scanned, out, gate, Activation.silu, gate_first=True),
            residual,
        )

    def _scan(self, recorder: Recorder, xbc: Buffer, dt: Buffer) -> Buffer:
        shape, width = self._shape, self._shape.value_width
        values, b, c = self._convolve(recorder, xbc).split([width, shape.key_width, shape.key_width])
        a_log, dt_bias, skip = self._per_head
        min_step, max_step = self._step_limits
        scanned = recorder.buffer(width)
        recorder.add(
            ops.MambaScan(
                values,
                b=b,
                c=c,
                dt=dt,
                out=scanned,
                states=self._scan_states,
                groups=shape.key_heads,
                a_log=a_log,
                dt_bias=dt_bias,
                skip=skip,
                min_step=min_step,
                max_step=max_step,
            )
        )
        return scanned
