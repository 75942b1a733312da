"""The points at which a request can ask for hidden states."""

from sennit.cache.specs import TapSpec
from sennit.program.buffers import CacheSlice
from sennit.weights.scope import Scope


def declare_taps(scope: Scope, num_layers: int, hidden_size: int) -> list[CacheSlice]:
    """By point: the residual stream after 0 to `num_layers` blocks, and then after the final norm."""
    return [scope.cache.declare(TapSpec.of_width(hidden_size)) for _ in range(num_layers + 2)]
