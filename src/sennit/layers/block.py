"""A transformer block: branches that each read the normed residual stream and add to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from sennit.layers.linear import Linear, Residual
from sennit.layers.norm import Norm
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.recorder import Recorder

# A part of a block, which changes the residual stream in place. Most are a `Branch`.
Stage = Callable[[Recorder, Buffer], object]


class Layer(Protocol):
    @property
    def entry(self) -> Linear:
        """The projection that reads the layer's input, and so decides its dtype."""

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None: ...


def zeros_like(recorder: Recorder, x: Buffer) -> Buffer:
    """A stream for a layer to add to, where its result is wanted alone."""
    zeros = recorder.buffer(x.width)
    recorder.add(ops.Map(x, zeros, scale=0, label="norm"))
    return zeros


@dataclass(frozen=True)
class Branch:
    """hidden += after(scale * layer(norm(hidden))). It has at least one of the two norms."""

    norm: Norm | None
    layer: Layer
    scale: float = 1.0
    after: Norm | None = None

    def __call__(self, recorder: Recorder, hidden: Buffer) -> None:
        x = self.norm(recorder, hidden, self.layer.entry.input_buffer(recorder)) if self.norm else hidden
        if self.after is None:
            self.layer(recorder, x, Residual(hidden, self.scale))
            return
        result = zeros_like(recorder, hidden)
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
