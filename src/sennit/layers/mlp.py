"""Feed-forward layers, gated and plain."""

from __future__ import annotations

from dataclasses import dataclass

from sennit.checkpoint import Config
from sennit.errors import CheckpointError
from sennit.layers.linear import Linear, Residual
from sennit.program.buffers import Buffer
from sennit.program.formats import Activation
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope

_ACTIVATIONS = {
    "silu": Activation.silu,
    "swish": Activation.silu,
    "gelu": Activation.gelu,
    "gelu_new": Activation.gelu_tanh,
    "gelu_fast": Activation.gelu_tanh,
    "gelu_pytorch_tanh": Activation.gelu_tanh,
    "relu": Activation.relu,
    "relu2": Activation.relu2,
}


def read_activation(config: Config, key: str, default: str) -> Activation:
    name = config.text(key, default=default)
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"{key} is {name!r}; Sennit supports {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class Mlp:
    entry: Linear
    down: Linear

    @classmethod
    def gated(
        cls, scope: Scope, hidden: int, width: int, activation: Activation, *, bias: bool = False
    ) -> Mlp:
        up = Linear.gated(scope, hidden, width, activation, bias=bias)
        return cls(up, Linear.fused(scope, width, {"down_proj": hidden}, bias=bias))

    @classmethod
    def plain(
        cls, scope: Scope, hidden: int, width: int, activation: Activation, *, bias: bool = True
    ) -> Mlp:
        """Without a gate."""
        up = Linear.fused(scope, hidden, {"up_proj": width}, bias=bias, activation=activation)
        return cls(up, Linear.fused(scope, width, {"down_proj": hidden}, bias=bias))

    def expand(self, recorder: Recorder, x: Buffer) -> Buffer:
        return self.entry(recorder, x, self.down.input_buffer(recorder))

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None:
        self.down.add_to(recorder, self.expand(recorder, x), residual)
