"""Multi-head latent attention without rotation, in its absorbed form.

The cache holds one latent a token. Each head's key expansion moves onto its queries, and its value
expansion onto its result, so prefill and decode are the same arithmetic.
"""

from dataclasses import dataclass

from sennit._native import Matrix
from sennit.checkpoint import TensorSource
from sennit.layers.attention import KvCache
from sennit.layers.linear import Linear, Residual
from sennit.layers.norm import Norm
from sennit.plan.formats import Array
from sennit.plan.packer import Packer
from sennit.plan.recorder import Recorder
from sennit.plan.scope import Scope

_EPSILON = 1e-6  # of the two inner norms, whatever rms_norm_eps is


@dataclass(frozen=True)
class LatentShape:
    hidden: int
    heads: int
    rank: int  # of the latent
    own_dim: int  # key channels that a head expands from the latent
    shared_dim: int  # key channels that are cached beside the latent, the same for all heads
    value_dim: int
    query_rank: int | None


class LatentAttention:
    def __init__(self, scope: Scope, shape: LatentShape, *, bias: bool) -> None:
        self._shape = shape
        parts = {"kv_a_proj_with_mqa": shape.rank + shape.shared_dim}
        self._query_norm = None
        if shape.query_rank:
            parts["q_a_proj"] = shape.query_rank
            self._query_norm = Norm.rms(scope / "q_a_layernorm", shape.query_rank, _EPSILON)
        self.entry = Linear.fused(scope, shape.hidden, parts, bias=bias)
        self._latent_norm = Norm.rms(scope / "kv_a_layernorm", shape.rank, _EPSILON)
        self._own_queries, self._shared_queries = self._per_head(
            scope,
            "q_b_proj" if shape.query_rank else "q_proj",
            shape.query_rank or shape.hidden,
            shape.shared_dim,
        )
        self._keys, self._values = self._per_head(
            scope, "kv_b_proj", shape.rank, shape.value_dim, transpose=True
        )
        self._cache = KvCache(scope, 1, shape.rank + shape.shared_dim, shape.rank, latent=True)
        self._output = Linear.fused(scope, shape.heads * shape.value_dim, {"o_proj": shape.hidden}, bias=bias)

    def _per_head(
        self, scope: Scope, name: str, inputs: int, rest: int, *, transpose: bool = False
    ) -> tuple[Matrix, Matrix]:
        """A tensor with `own_dim` and then `rest` rows for each head, as two matrices with a group per head."""
        heads, own, weights = self._shape.heads, self._shape.own_dim, scope.weights
        name = scope.name(f"{name}.weight")
        # The expansion of the latent is small, and reads other columns for each head, so it isn't quantised.
        dtype = weights.float_dtype([name]) if transpose else weights.matrix_dtype([name])
        first = weights.new_matrix(dtype, *((inputs, own) if transpose else (own, inputs)), heads)
        second = weights.new_matrix(dtype, rest, inputs, heads)

        def fill(source: TensorSource, packer: Packer) -> None:
            for head in range(heads):
                rows = source.narrow(head * (own + rest), (head + 1) * (own + rest))
                packer.pack(
                    rows.narrow(0, own).transposed() if transpose else rows.narrow(0, own), first, head
                )
                packer.pack(rows.narrow(own, None), second, head)

        weights.declare(name, (heads * (own + rest), inputs), dtype, fill)
        return first, second

    def __call__(self, plan: Recorder, x: Array, residual: Residual) -> None:
        shape = self._shape
        keys, *low_rank = self.entry.split(self.entry(plan, x))
        self._latent_norm(plan, keys[:, : shape.rank], keys[:, : shape.rank])
        if self._query_norm is not None:
            x = self._query_norm(plan, low_rank[0], low_rank[0])

        def by_head(x: Array, matrix: Matrix, out: Array, out_step: int, *, is_shared: bool = False) -> Array:
            x = plan.cast(x, plan.input_dtype(matrix))
            written = out[:, : (shape.heads - 1) * out_step + matrix.outputs]
            plan.op("linear by head").linear(
                x, matrix, written, x_step=0 if is_shared else matrix.inputs, out_step=out_step
            )
            plan.count_matmul(matrix, shape.heads, x if is_shared else None)
            return out

        key_dim = shape.rank + shape.shared_dim
        own = plan.buffer(shape.heads * shape.own_dim, plan.input_dtype(self._keys))
        queries = plan.buffer(shape.heads * key_dim, self._cache.input_dtype)
        by_head(
            by_head(x, self._own_queries, own, shape.own_dim, is_shared=True), self._keys, queries, key_dim
        )
        by_head(x, self._shared_queries, queries[:, shape.rank :], key_dim, is_shared=True)
        latents = plan.buffer(shape.heads * shape.rank, plan.input_dtype(self._values))
        self._cache.attend(plan, queries, keys, None, latents, (shape.own_dim + shape.shared_dim) ** -0.5)
        self._output.add_to(
            plan, by_head(latents, self._values, self._output.input_buffer(plan), shape.value_dim), residual
        )
