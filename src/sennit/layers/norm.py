"""RMS norm and layer norm."""

from __future__ import annotations

from dataclasses import dataclass

from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import Activation, Array
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope


@dataclass(frozen=True)
class Norm:
    """Normalises each run of `width` columns, so one norm serves all heads of a row."""

    width: int
    epsilon: float
    weight: Array | None = None
    bias: Array | None = None
    center: bool = False

    @classmethod
    def rms(cls, scope: Scope, width: int, epsilon: float, *, plus_one: bool = False) -> Norm:
        """With `plus_one` the checkpoint holds the weight's distance from 1."""
        return cls(width, epsilon, scope.floats("weight", width, convert=lambda weight: weight + plus_one))

    @classmethod
    def layer(cls, scope: Scope, width: int, epsilon: float) -> Norm:
        return cls(width, epsilon, scope.floats("weight", width), scope.floats("bias", width), center=True)

    def __call__(self, recorder: Recorder, x: Buffer, out: Buffer, *, accumulate: bool = False) -> Buffer:
        recorder.add(ops.Norm(x, out, **vars(self), accumulate=accumulate))
        return out

    def gated(
        self,
        recorder: Recorder,
        x: Buffer,
        out: Buffer,
        gate: Buffer,
        activation: Activation,
        *,
        gate_first: bool = False,
    ) -> Buffer:
        """The norm times activation(gate), or with `gate_first` the norm of that product."""
        recorder.add(
            ops.Norm(
                x,
                out,
                **vars(self),
                gate=gate,
                gate_activation=activation,
                gate_first=gate_first,
                label="gated norm",
            )
        )
        return out
