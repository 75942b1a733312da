"""A transformer block: branches that each read the normed residual stream and add to it."""

from dataclasses import dataclass
from typing import Protocol

from sennit.layers.linear import Linear, Residual
from sennit.layers.norm import Norm
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.recorder import Recorder


class Layer(Protocol):
    @property
    def entry(self) -> Linear:
        """The projection that reads the layer's input, and so decides its dtype."""

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None: ...


@dataclass(frozen=True)
class Branch:
    """hidden += after(scale * layer(norm(hidden)))"""

    norm: Norm
    layer: Layer
    scale: float = 1.0
    after: Norm | None = None

    def __call__(self, recorder: Recorder, hidden: Buffer) -> None:
        x = self.norm(recorder, hidden, self.layer.entry.input_buffer(recorder))
        if self.after is None:
            self.layer(recorder, x, Residual(hidden, self.scale))
            return
        result = recorder.buffer(hidden.width)
        recorder.add(ops.Map(hidden, result, scale=0, label="norm"))
        self.layer(recorder, x, Residual(result, self.scale))
        self.after(recorder, result, hidden, accumulate=True)


@dataclass(frozen=True)
class Parallel:
    """Layers that read the same input."""

    layers: tuple[Layer, ...]

    @property
    def entry(self) -> Linear:
        return self.layers[0].entry

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None:
        for layer in self.layers:
            layer(recorder, x, residual)
