"""Multi-head attention over the paged cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from sennit import _native
from sennit._native import Activation, PageLayout
from sennit.cache.specs import PagedSpec, Window, WindowSpec
from sennit.checkpoint import Config
from sennit.errors import CheckpointError
from sennit.layers.linear import Linear, Residual
from sennit.layers.norm import Norm
from sennit.layers.rotary import Rotary, Temperature
from sennit.plan.formats import Array
from sennit.plan.recorder import Recorder
from sennit.plan.scope import Scope

# Split-KV needs about 0.4% of one layer's keys and values per query head in a group; 64 MB of address
# space covers decoding beyond a million tokens.
PARTIAL_FLOATS = 16 << 20
_UNLIMITED = Window()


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
    """One layer's keys and values: stores the new ones, and attends over all that the window shows."""

    def __init__(
        self,
        scope: Scope,
        heads: int,
        key_dim: int,
        value_dim: int,
        *,
        latent: bool = False,
        window: Window = _UNLIMITED,
    ) -> None:
        weights = scope.weights
        self._layout = PageLayout(
            weights.kernels,
            weights.precision.kv,
            heads,
            key_dim,
            value_dim,
            latent,
            weights.precision.quantized_kv,
        )
        self._dims, self._window = (key_dim, value_dim), window
        self.input_dtype = weights.kernels.input_dtype(weights.precision.kv)
        size, shape = self._layout.nbytes, (heads, key_dim)
        self._layer = scope.cache.declare(
            WindowSpec("window", size, shape, window)
            if window.size
            else PagedSpec("latent" if latent else "attention", size, shape)
        )

    def attend(
        self,
        plan: Recorder,
        queries: Array,
        keys: Array,
        values: Array | None,
        out: Array,
        scale: float,
        softcap: float = 0,
        sinks: Array | None = None,
    ) -> Array:
        pages, track = plan.cache(self._layer), self._layer.track
        window = _native.Window(self._window.sliding, self._window.chunk)
        plan.op("write cache").write_cache(keys, values, pages, self._layout, track)
        plan.op("attention").attention(
            queries,
            out,
            pages,
            self._layout,
            track,
            scale,
            window,
            softcap,
            sinks=sinks,
            partials=plan.workspace(PARTIAL_FLOATS),
        )
        plan.work.attention[self._window.size] += 2 * queries.shape[1] // self._dims[0] * sum(self._dims)
        return out


class Attention:
    def __init__(
        self,
        scope: Scope,
        heads: Heads,
        rotary: Rotary | None,
        *,
        bias: bool | tuple[str, ...] = False,  # for all projections, or the named ones
        scale: float | None = None,
        softcap: float = 0,
        window: Window = _UNLIMITED,
        head_norm: Callable[[Scope, int], Norm] | None = None,  # makes q_norm and k_norm, before rotation
        rotated_norm: Norm | None = None,  # follows it
        temperature: Temperature | None = None,
        gated: bool = False,  # a learned sigmoid multiplies the result
    ) -> None:
        query_width, kv_width = heads.queries * heads.dim, heads.kv * heads.dim
        parts = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
        self.entry = Linear.fused(
            scope, heads.hidden, parts | ({"q_proj.gate": query_width} if gated else {}), bias=bias
        )
        self._output = Linear.fused(scope, query_width, {"o_proj": heads.hidden}, bias=bias)
        self._norms = (
            [head_norm(scope / name, heads.dim) for name in ("q_norm", "k_norm")] if head_norm else []
        )
        self._cache = KvCache(scope, heads.kv, heads.dim, heads.dim, window=window)
        self._rotary, self._rotated_norm, self._temperature = rotary, rotated_norm, temperature
        self._scoring = heads.dim**-0.5 if scale is None else scale, softcap

    def __call__(self, plan: Recorder, x: Array, residual: Residual) -> None:
        projected = self.entry(plan, x)
        queries, keys, values, *gate = self.entry.split(projected)
        both = projected[:, : queries.shape[1] + keys.shape[1]]
        for norm, heads in zip(self._norms, (queries, keys), strict=False):
            norm(plan, heads, heads)
        if self._rotary is not None:
            self._rotary(plan, both)
        if self._rotated_norm is not None:
            self._rotated_norm(plan, both, both)
        if self._temperature is not None:
            self._temperature(plan, queries)
        out = self._output.input_buffer(plan)
        mixed = self._cache.attend(
            plan, queries, keys, values, plan.buffer(out.shape[1]) if gate else out, *self._scoring
        )
        if gate:
            plan.op("gate").map(gate[0], out, Activation.sigmoid, factor=mixed)
        self._output.add_to(plan, out, residual)
