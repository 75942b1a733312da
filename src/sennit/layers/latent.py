"""Multi-head latent attention, in its absorbed form.

The cache holds one latent a token. Each head's key expansion moves onto its queries, and its value
expansion onto its result, so prefill and decode are the same arithmetic.
"""

from __future__ import annotations

from dataclasses import dataclass

from sennit.checkpoint import Config, TensorSource
from sennit.layers.attention import KvCache
from sennit.layers.linear import Linear, Residual
from sennit.layers.norm import Norm
from sennit.layers.rotary import Rotary
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import DType, Matrix, MatrixRows
from sennit.program.recorder import Recorder
from sennit.weights.packer import Packer
from sennit.weights.scope import Scope

_EPSILON = 1e-6  # of the two inner norms, whatever rms_norm_eps is


@dataclass(frozen=True)
class LatentShape:
    hidden: int
    heads: int
    kv_lora_rank: int  # the width of the latent
    qk_nope_head_dim: int  # key channels that a head expands from the latent
    qk_rope_head_dim: int  # key channels that are cached beside the latent, the same for all heads
    v_head_dim: int
    q_lora_rank: int | None

    @classmethod
    def from_config(cls, config: Config) -> LatentShape:
        return cls(
            hidden=config.integer("hidden_size"),
            heads=config.integer("num_attention_heads"),
            kv_lora_rank=config.integer("kv_lora_rank"),
            qk_nope_head_dim=config.integer("qk_nope_head_dim"),
            qk_rope_head_dim=config.integer("qk_rope_head_dim"),
            v_head_dim=config.integer("v_head_dim"),
            q_lora_rank=config.integer("q_lora_rank", default=None),
        )

    @property
    def cached_dim(self) -> int:
        return self.kv_lora_rank + self.qk_rope_head_dim


def _by_head(
    recorder: Recorder, x: Buffer, matrix: Matrix, out: Buffer, *, x_step: int, out_step: int
) -> None:
    """A matmul for each head, whose columns lie `x_step` and `out_step` after those of the head before."""
    x = recorder.cast(x, recorder.input_dtype(matrix))
    written = out.columns(0, (matrix.groups - 1) * out_step + matrix.outputs)
    recorder.add(ops.Linear(x, matrix, written, x_step=x_step, out_step=out_step, label="linear by head"))


class LatentAttention:
    def __init__(
        self,
        scope: Scope,
        shape: LatentShape,
        rotary: Rotary | None = None,
        *,
        bias: bool,
        sharpness: float = 1.0,
    ) -> None:
        """`rotary` turns the rope channels, and `sharpness` multiplies the scores."""
        self._shape, self._rotary = shape, rotary
        self._scale = sharpness * (shape.qk_nope_head_dim + shape.qk_rope_head_dim) ** -0.5
        parts = {"kv_a_proj_with_mqa": shape.cached_dim}
        self._query_norm = None
        if shape.q_lora_rank:
            parts["q_a_proj"] = shape.q_lora_rank
            self._query_norm = Norm.rms(scope / "q_a_layernorm", shape.q_lora_rank, _EPSILON)
        self.entry = Linear.fused(scope, shape.hidden, parts, bias=bias)
        self._latent_norm = Norm.rms(scope / "kv_a_layernorm", shape.kv_lora_rank, _EPSILON)
        self._nope_queries, self._rope_queries = self._per_head(
            scope,
            "q_b_proj" if shape.q_lora_rank else "q_proj",
            shape.q_lora_rank or shape.hidden,
            shape.qk_rope_head_dim,
        )
        self._keys, self._values = self._per_head(
            scope, "kv_b_proj", shape.kv_lora_rank, shape.v_head_dim, transpose=True
        )
        self._cache = KvCache(scope, 1, shape.cached_dim, shape.kv_lora_rank, latent=True)
        self._output = Linear.fused(
            scope, shape.heads * shape.v_head_dim, {"o_proj": shape.hidden}, bias=bias
        )

    def _per_head(
        self, scope: Scope, name: str, inputs: int, rest: int, *, transpose: bool = False
    ) -> tuple[Matrix, Matrix]:
        """A tensor with `qk_nope_head_dim` and then `rest` rows for each head, as two matrices of heads."""
        heads, nope, weights = self._shape.heads, self._shape.qk_nope_head_dim, scope.weights
        name = scope.name(f"{name}.weight")
        # The expansion of the latent is small, and reads other columns for each head, so it isn't quantized.
        encoding = weights.float_encoding([name]) if transpose else weights.matrix_encoding([name])
        first_shape = (inputs, nope) if transpose else (nope, inputs)
        first = weights.new_matrix(encoding, *first_shape, heads)
        second = weights.new_matrix(encoding, rest, inputs, heads)

        def fill(source: TensorSource, packer: Packer) -> None:
            for head in range(heads):
                rows = source.narrow(head * (nope + rest), (head + 1) * (nope + rest))
                nope_rows = rows.narrow(0, nope)
                packer.pack(nope_rows.transposed() if transpose else nope_rows, MatrixRows(first, head))
                packer.pack(rows.narrow(nope, None), MatrixRows(second, head))

        weights.declare(name, (heads * (nope + rest), inputs), encoding.dtype, fill)
        return first, second

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None:
        shape = self._shape
        rank, nope, key_dim = shape.kv_lora_rank, shape.qk_nope_head_dim, shape.cached_dim
        keys, *low_rank = self.entry.split(self.entry(recorder, x))
        latent = keys.columns(0, rank)
        self._latent_norm(recorder, latent, latent)
        if self._query_norm is not None:
            x = self._query_norm(recorder, low_rank[0], low_rank[0])

        # Each head's query is its nope part, moved into the latent's space, and then its rope part.
        nope_queries = recorder.buffer(shape.heads * nope, recorder.input_dtype(self._keys))
        # From the first rope part on, the padded row is whole heads that each start with theirs.
        dtype = self._cache.input_dtype if self._rotary is None else DType.float32
        padded = recorder.buffer(shape.heads * key_dim + rank, dtype)
        queries = padded.columns(0, shape.heads * key_dim)
        _by_head(recorder, x, self._nope_queries, nope_queries, x_step=0, out_step=nope)
        _by_head(recorder, nope_queries, self._keys, queries, x_step=nope, out_step=key_dim)
        _by_head(recorder, x, self._rope_queries, queries.columns(rank), x_step=0, out_step=key_dim)
        if self._rotary is not None:
            self._rotary(recorder, keys.columns(rank))
            self._rotary(recorder, padded.columns(rank), key_dim)

        latents = recorder.buffer(shape.heads * rank, recorder.input_dtype(self._values))
        self._cache.attend(recorder, queries, keys, None, latents, self._scale)
        values = self._output.input_buffer(recorder)
        _by_head(recorder, latents, self._values, values, x_step=rank, out_step=shape.v_head_dim)
        self._output.add_to(recorder, values, residual)
