"""Multi-head attention over the paged cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from sennit.cache.specs import PagedSpec, Window, WindowSpec
from sennit.checkpoint import Config
from sennit.errors import CheckpointError
from sennit.layers.linear import Linear, Residual
from sennit.layers.norm import Norm
from sennit.layers.rotary import Rotary, Temperature
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import Activation, Array, PageLayout
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope

_UNLIMITED = Window()


@dataclass(frozen=True)
class Heads:
    """The geometry of attention, resolved once per model."""

    hidden: int
    queries: int
    kv: int
    dim: int
    inputs: int | None = None  # of the projections, unless they read `hidden` channels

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
        backend, precision = scope.weights.backend, scope.weights.precision
        self._layout = PageLayout(
            precision.kv, heads, key_dim, value_dim, latent=latent, quantized=precision.quantized_kv
        )
        self._window = window
        self.input_dtype = backend.input_dtype(precision.kv)
        size, shape = backend.page_bytes(self._layout), (heads, key_dim)
        self._pages = scope.cache.declare(
            WindowSpec("window", size, shape, window)
            if window.size
            else PagedSpec("latent" if latent else "attention", size, shape)
        )

    def shared(self, scope: Scope) -> KvCache:
        """The same pages, for a later layer that only reads them."""
        scope.cache.share(self._pages)
        return self

    def attend(
        self,
        recorder: Recorder,
        queries: Buffer,
        keys: Buffer,
        values: Buffer | None,
        out: Buffer,
        scale: float,
        softcap: float = 0,
        sinks: Array | None = None,
    ) -> Buffer:
        self.store(recorder, keys, values)
        return self.read(recorder, queries, out, scale, softcap, sinks)

    def store(self, recorder: Recorder, keys: Buffer, values: Buffer | None) -> None:
        recorder.add(ops.WriteCache(keys, values, self._pages, self._layout))

    def read(
        self,
        recorder: Recorder,
        queries: Buffer,
        out: Buffer,
        scale: float,
        softcap: float = 0,
        sinks: Array | None = None,
    ) -> Buffer:
        recorder.add(
            ops.Attention(queries, out, self._pages, self._layout, scale, self._window, softcap, sinks)
        )
        return out


class Attention:
    """Projects, norms and rotates the heads, and attends. A relative overrides `attend`."""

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
            scope,
            heads.inputs or heads.hidden,
            parts | ({"q_proj.gate": query_width} if gated else {}),
            bias=bias,
        )
        self._output = Linear.fused(scope, query_width, {"o_proj": heads.hidden}, bias=bias)
        self._norms = (
            [head_norm(scope / name, heads.dim) for name in ("q_norm", "k_norm")] if head_norm else []
        )
        self._cache = KvCache(scope, heads.kv, heads.dim, heads.dim, window=window)
        self._rotary, self._rotated_norm, self._temperature = rotary, rotated_norm, temperature
        self._scoring = heads.dim**-0.5 if scale is None else scale, softcap

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None:
        projected = self.entry(recorder, x)
        queries, keys, values, *gate = self.entry.split(projected)
        both = projected.columns(0, queries.width + keys.width)
        for norm, heads in zip(self._norms, (queries, keys), strict=False):
            norm(recorder, heads, heads)
        if self._rotary is not None:
            self._rotary(recorder, both)
        if self._rotated_norm is not None:
            self._rotated_norm(recorder, both, both)
        if self._temperature is not None:
            self._temperature(recorder, queries)
        out = self._output.input_buffer(recorder)
        mixed = recorder.buffer(out.width) if gate else out
        self.attend(recorder, x, (queries, keys, values), mixed)
        if gate:
            recorder.add(ops.Map(gate[0], out, Activation.sigmoid, factor=mixed, label="gate"))
        self._output.add_to(recorder, out, residual)

    def attend(self, recorder: Recorder, x: Buffer, qkv: tuple[Buffer, Buffer, Buffer], out: Buffer) -> None:
        """Write each head's result to `out`. `x` is the layer's input."""
        self._cache.attend(recorder, *qkv, out, *self._scoring)
