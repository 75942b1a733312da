"""A transformer block: branches that each read the normed residual stream and add to it."""

from dataclasses import dataclass
from typing import Protocol

from sennit.layers.linear import Linear, Residual
from sennit.layers.norm import Norm
from sennit.plan.formats import Array
from sennit.plan.recorder import Recorder


class Layer(Protocol):
    @property
    def entry(self) -> Linear:
        """The projection that reads the layer's input, and so decides its dtype."""

    def __call__(self, plan: Recorder, x: Array, residual: Residual) -> None: ...


@dataclass(frozen=True)
class Branch:
    """hidden += after(scale * layer(norm(hidden)))"""

    norm: Norm
    layer: Layer
    scale: float = 1.0
    after: Norm | None = None

    def __call__(self, plan: Recorder, hidden: Array) -> None:
        x = self.norm(plan, hidden, self.layer.entry.input_buffer(plan))
        if self.after is None:
            self.layer(plan, x, Residual(hidden, self.scale))
            return
        result = plan.buffer(hidden.shape[1])
        plan.op("norm").map(hidden, result, scale=0)
        self.layer(plan, x, Residual(result, self.scale))
        self.after(plan, result, hidden, accumulate=True)


@dataclass(frozen=True)
class Parallel:
    """Layers that read the same input."""

    layers: tuple[Layer, ...]

    @property
    def entry(self) -> Linear:
        return self.layers[0].entry

    def __call__(self, plan: Recorder, x: Array, residual: Residual) -> None:
        for layer in self.layers:
            layer(plan, x, residual)
