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
    """hidden += scale * layer(norm(hidden))"""

    norm: Norm
    layer: Layer
    scale: float = 1.0

    def __call__(self, plan: Recorder, hidden: Array) -> None:
        x = self.norm(plan, hidden, self.layer.entry.input_buffer(plan))
        self.layer(plan, x, Residual(hidden, self.scale))
