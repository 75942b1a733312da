"""RMS norm and layer norm."""

from __future__ import annotations

from dataclasses import dataclass

from sennit._native import Activation
from sennit.plan.formats import Array
from sennit.plan.recorder import Recorder
from sennit.plan.scope import Scope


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

    def __call__(self, plan: Recorder, x: Array, out: Array, *, accumulate: bool = False) -> Array:
        plan.op("norm").norm(
            x, out, self.weight, self.bias, self.width, self.epsilon, self.center, accumulate=accumulate
        )
        return out

    def gated(
        self,
        plan: Recorder,
        x: Array,
        out: Array,
        gate: Array,
        activation: Activation,
        *,
        gate_first: bool = False,
    ) -> Array:
        """The norm times activation(gate), or with `gate_first` the norm of that product."""
        plan.op("gated norm").norm(
            x,
            out,
            self.weight,
            self.bias,
            self.width,
            self.epsilon,
            self.center,
            gate,
            activation,
            gate_first,
        )
        return out
