"""Multi-head attention over the paged cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from sennit._native import Activation, PageLayout, Window
from sennit.cache.specs import PagedSpec
from sennit.checkpoint import Config
from sennit.errors import CheckpointError
from sennit.layers.linear import Linear, Residual
from sennit.layers.norm import Norm
from sennit.layers.rotary import Rotary
from sennit.plan.formats import Array
from sennit.plan.recorder import Recorder
from sennit.plan.scope import Scope

# Split-KV needs about 0.4% of one layer's keys and values per query head in a group; 64 MB of address
# space covers decoding beyond a million tokens.
PARTIAL_FLOATS = 16 << 20


@dataclass(frozen=True)
class Heads:
    """The geometry of attention, resolved once per model."""

    hidden: int
    queries: int
    kv: int
    dim: int

    @classmethod
    def from_config(cls, config: Config) -> Heads:
        hidden, queries = config.integer("hidden_size"), config.integer("num_attention_heads")
        kv = config.integer("num_key_value_heads", default=queries)
        if queries % kv:
            raise CheckpointError(
                f"num_attention_heads is {queries}; expected a multiple of num_key_value_heads, {kv}"
            )
        if queries > hidden and "head_dim" not in config:
            raise CheckpointError(f"num_attention_heads is {queries}; expected at most hidden_size, {hidden}")
        return cls(hidden, queries, kv, config.integer("head_dim", default=hidden // queries))


class KvCache:
    """One layer's keys and values: stores the new ones, and attends over all."""

    def __init__(
        self, scope: Scope, heads: int, key_dim: int, value_dim: int, *, latent: bool = False
    ) -> None:
        weights = scope.weights
        self._layout = PageLayout(weights.kernels, weights.precision.kv, heads, key_dim, value_dim, latent)
        self._dims = key_dim, value_dim
        self.input_dtype = weights.kernels.input_dtype(weights.precision.kv)
        spec = PagedSpec("latent" if latent else "attention", self._layout.nbytes, (heads, key_dim))
        self._layer = scope.cache.declare(spec)

    def attend(
        self, plan: Recorder, queries: Array, keys: Array, values: Array | None, out: Array, scale: float
    ) -> Array:
        pages, track = plan.cache(self._layer), self._layer.track
        plan.op("write cache").write_cache(keys, values, pages, self._layout, track)
        plan.op("attention").attention(
            queries, out, pages, self._layout, track, scale, Window(), partials=plan.workspace(PARTIAL_FLOATS)
        )
        plan.work.attention.append((2 * queries.shape[1] // self._dims[0] * sum(self._dims), None))
        return out


class Attention:
    def __init__(
        self,
        scope: Scope,
        heads: Heads,
        rotary: Rotary | None,
        *,
        bias: bool = False,
        scale: float | None = None,
        head_norm: Callable[[Scope, int], Norm] | None = None,
        gated: bool = False,
    ) -> None:
        """`head_norm` makes the norms of queries and keys. `gated` multiplies the result by a learned sigmoid."""
        query_width, kv_width = heads.queries * heads.dim, heads.kv * heads.dim
        parts = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
        self.entry = Linear.fused(
            scope, heads.hidden, parts | ({"q_proj.gate": query_width} if gated else {}), bias=bias
        )
        self._output = Linear.fused(scope, query_width, {"o_proj": heads.hidden}, bias=bias)
        self._norms = (
            [head_norm(scope / name, heads.dim) for name in ("q_norm", "k_norm")] if head_norm else []
        )
        self._cache = KvCache(scope, heads.kv, heads.dim, heads.dim)
        self._rotary = rotary
        self._scale = heads.dim**-0.5 if scale is None else scale

    def __call__(self, plan: Recorder, x: Array, residual: Residual) -> None:
        projected = self.entry(plan, x)
        queries, keys, values, *gate = self.entry.split(projected)
        for norm, heads in zip(self._norms, (queries, keys), strict=False):
            norm(plan, heads, heads)
        if self._rotary is not None:
            self._rotary(plan, projected[:, : queries.shape[1] + keys.shape[1]])
        out = self._output.input_buffer(plan)
        mixed = self._cache.attend(
            plan, queries, keys, values, plan.buffer(out.shape[1]) if gate else out, self._scale
        )
        if gate:
            plan.op("gate").map(gate[0], out, Activation.sigmoid, factor=mixed)
        self._output.add_to(plan, out, residual)
