"""Models that read a whole text at once and keep nothing: BERT, XLM-RoBERTa and nomic-bert."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from sennit.checkpoint import Config, TensorSource
from sennit.checkpoint.pooling import Pooling
from sennit.errors import CheckpointError
from sennit.layers.attention import Heads
from sennit.layers.linear import Embedding, Linear, Residual
from sennit.layers.mlp import Mlp, read_activation
from sennit.layers.norm import Norm
from sennit.layers.rotary import Rotary, rope_parameters
from sennit.models.decoder import MAX_LAYERS
from sennit.models.names import split_rows
from sennit.program import ops
from sennit.program.buffers import Buffer, CacheSlice
from sennit.program.formats import Array, PageLayout
from sennit.program.limits import MAX_STEP_TOKENS
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope

# The program's input, which `Encoder.placements` makes, and its output.
PLACEMENTS, HIDDEN = "placements", "hidden"

_WRAPPER = re.compile(r"^(bert|roberta|nomic_bert|model)\.")
_UNUSED = re.compile(r"^(cls|lm_head)\.|\.(position_ids|token_type_ids|inv_freq)$")
# Parts of stored names to replace, in order.
_RENAMED = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "embeddings.word_embeddings.": "embed_tokens.",
    "embeddings.position_embeddings.": "embed_positions.",
    "embeddings.token_type_embeddings.": "embed_types.",
    "embeddings.LayerNorm.": "embed_norm.",
    "encoder.layer.": "layers.",
    "attention.self.query.": "self_attn.q_proj.",
    "attention.self.key.": "self_attn.k_proj.",
    "attention.self.value.": "self_attn.v_proj.",
    "attention.output.dense.": "self_attn.o_proj.",
    "attention.output.LayerNorm.": "post_attention_layernorm.",
    "intermediate.dense.": "mlp.up_proj.",
    "output.dense.": "mlp.down_proj.",
    "output.LayerNorm.": "post_mlp_layernorm.",
    "classifier.dense.": "pooler.dense.",
    "classifier.out_proj.": "classifier.",
    # nomic-bert's first spelling
    "emb_ln.": "embed_norm.",
    "encoder.layers.": "layers.",
    ".attn.out_proj.": ".self_attn.o_proj.",
    ".fc11.": ".up_proj.",
    ".fc12.": ".gate_proj.",
    ".fc2.": ".down_proj.",
    ".norm1.": ".post_attention_layernorm.",
    ".norm2.": ".post_mlp_layernorm.",
}


class _Block:
    """Attention and an MLP, each added to the stream, which is then normed."""

    def __init__(self, scope: Scope, model: "Encoder") -> None:
        heads, attention, bias = model.heads, scope / "self_attn", model.has_biases
        width = heads.queries * heads.dim
        parts = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)
        self._entry = Linear.fused(attention, heads.hidden, parts, bias=bias)
        self._output = Linear.fused(attention, width, {"o_proj": heads.hidden}, bias=bias)
        self._attention_norm = model.norm(scope / "post_attention_layernorm")
        self._mlp = model.feed_forward(scope / "mlp")
        self._mlp_norm = model.norm(scope / "post_mlp_layernorm")
        self._layout = PageLayout(scope.weights.precision.kv, heads.queries, heads.dim, heads.dim)
        self._rotary = model.rotary

    def __call__(self, recorder: Recorder, hidden: Buffer) -> None:
        projected, layout = self._entry(recorder, hidden), self._layout
        queries, keys, values = self._entry.split(projected)
        if self._rotary is not None:
            self._rotary(recorder, projected.columns(0, queries.width + keys.width))
        mixed = self._output.input_buffer(recorder)
        recorder.add(ops.BidirectionalAttention(queries, keys, values, mixed, layout, layout.key_dim**-0.5))
        self._output.add_to(recorder, mixed, Residual(hidden))
        self._attention_norm(recorder, hidden, hidden)
        self._mlp(recorder, hidden, Residual(hidden))
        self._mlp_norm(recorder, hidden, hidden)


class Classifier:
    """A reranker's head. It reads one row of each text, which is too little work for a program."""

    def __init__(self, root: Scope, width: int) -> None:
        self._dense = root.floats("pooler.dense.weight", width, width).reshape(width, width)
        self._dense_bias = root.floats("pooler.dense.bias", width)
        self._out = root.floats("classifier.weight", 1, width)
        self._out_bias = root.floats("classifier.bias", 1)

    def __call__(self, first_row: Array) -> float:
        # Not by matmul, whose order of sums is the BLAS library's choice.
        pooled = np.tanh((self._dense * first_row).sum(axis=1) + self._dense_bias)
        return float((self._out * pooled).sum() + self._out_bias[0])


class Encoder:
    """BERT, which the other encoders vary. Its program has no head, and leaves the last rows in `HIDDEN`."""

    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 512, "hidden_act": "gelu"}
    has_biases = True
    rotary: Rotary | None = None  # in place of a table of positions
    first_position = 0

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        self.config = config
        self.vocab_size = config.integer("vocab_size")
        self.hidden_size = config.integer("hidden_size")
        self.num_layers = config.integer("num_hidden_layers")
        if self.num_layers > MAX_LAYERS:
            raise CheckpointError(f"num_hidden_layers is {self.num_layers}; the limit is {MAX_LAYERS}")
        config.require(
            {"is_decoder": False, "add_cross_attention": False, "position_embedding_type": "absolute"}
        )
        self.heads = Heads.from_config(config)
        self.activation = read_activation(config, "hidden_act", "gelu")
        self.taps: list[CacheSlice] = []
        pooling = Pooling.of(config)
        if pooling.problem is not None:
            raise CheckpointError(pooling.problem)
        self._is_reranker = pooling.mode is None and self._has_classifier()
        self._num_positions = config.integer("max_position_embeddings", minimum=self.first_position + 1)
        # A model may have more positions than it was trained on. It takes max_model_len to use those.
        wanted = max_model_len or pooling.max_length or MAX_STEP_TOKENS
        self.max_positions = min(self._num_positions - self.first_position, wanted, MAX_STEP_TOKENS)

    def norm(self, scope: Scope) -> Norm:
        return Norm.layer(scope, self.hidden_size, self.config.positive("layer_norm_eps", default=1e-12))

    def feed_forward(self, scope: Scope) -> Mlp:
        return Mlp.plain(scope, self.hidden_size, self.config.integer("intermediate_size"), self.activation)

    def positions(self, tokens: Sequence[int]) -> Array | slice:
        return slice(len(tokens))

    def canonical(self, stored: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
        """Stored tensors under the names that the layers declare."""
        tensors: dict[str, TensorSource] = {}
        for stored_name, stored_source in stored.items():
            name = _WRAPPER.sub("", stored_name)
            for old, new in _RENAMED.items():
                name = name.replace(old, new)
            if _UNUSED.search(name) or (
                name.startswith(("pooler.", "classifier.")) and not self._is_reranker
            ):
                continue
            parts = {name: stored_source}
            if ".attn.Wqkv." in name:
                names = (name.replace("attn.Wqkv", f"self_attn.{part}_proj") for part in "qkv")
                parts = split_rows(
                    name, stored_source, dict.fromkeys(names, self.heads.queries * self.heads.dim)
                )
            for part, source in parts.items():
                if tensors.setdefault(part, source) is not source:
                    raise CheckpointError(
                        f"the weights hold {part!r} twice, the second time as {stored_name!r}"
                    )
        return tensors

    def declare(self, root: Scope) -> None:
        def table(name: str, count: int) -> Array:
            return root.floats(f"{name}.weight", count, self.hidden_size).reshape(count, -1)

        self.num_types = self.config.integer("type_vocab_size", default=2)
        self._embedding = Embedding(root, "embed_tokens", self.vocab_size, self.hidden_size)
        self._types = table("embed_types", self.num_types)
        self._positions = table("embed_positions", self._num_positions) if self.rotary is None else None
        self._embedding_norm = self.norm(root / "embed_norm")
        self._blocks = [_Block(root / "layers" / index, self) for index in range(self.num_layers)]
        self.classifier = Classifier(root, self.hidden_size) if self._is_reranker else None

    def forward(self, recorder: Recorder) -> None:
        hidden = recorder.outputs[HIDDEN] = self._embedding(recorder)
        placements = recorder.input(PLACEMENTS, self.hidden_size)
        recorder.add(ops.Map(placements, hidden, accumulate=True, label="embed"))
        self._embedding_norm(recorder, hidden, hidden)
        for block in self._blocks:
            with recorder.temporaries():
                block(recorder, hidden)

    def placements(self, tokens: Sequence[int], token_types: list[int] | None, out: Array) -> None:
        """Fill a row for each token with what its type and position add to it. No types means all 0."""
        types = self._types[token_types or 0]
        np.add(types, 0 if self._positions is None else self._positions[self.positions(tokens)], out=out)

    def _has_classifier(self) -> bool:
        architectures = list(map(str, self.config.items("architectures", default=[])))
        for architecture in architectures:
            if not architecture.endswith(
                ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
            ):
                raise CheckpointError(
                    f"the architecture is {architecture!r}; expected a model that embeds or reranks text"
                )
        if not any(architecture.endswith("Classification") for architecture in architectures):
            return False
        num_labels = len(self.config.section("id2label").raw) or self.config.integer("num_labels", default=2)
        if num_labels != 1:
            raise CheckpointError(
                f"the model is a classifier with {num_labels} labels; expected a reranker, with 1"
            )
        return True


class Roberta(Encoder):
    """Positions count from after the padding token's id. That token has its own, and isn't counted."""

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        self._padding = config.integer("pad_token_id", default=1, minimum=0)
        self.first_position = self._padding + 1
        super().__init__(config, max_model_len)

    def positions(self, tokens: Sequence[int]) -> Array:
        is_counted = np.not_equal(tokens, self._padding)
        return np.where(is_counted, self._padding + np.cumsum(is_counted), self._padding)


class NomicBert(Encoder):
    """Rotary positions, a gated MLP and no biases. Its authors' configs have GPT-2's keys."""

    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048, "hidden_act": "silu"}
    has_biases = False
    _FIRST_KEYS: ClassVar = {
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_inner": "intermediate_size",
        "layer_norm_epsilon": "layer_norm_eps",
        "rotary_emb_base": "rope_theta",
    }

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        config = config.with_defaults(
            **{key: config.raw[own] for own, key in self._FIRST_KEYS.items() if own in config}
        )
        switches = ("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved")
        biases = ("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias")
        config.require(
            dict.fromkeys((*switches, *biases), False)
            | {"activation_function": "swiglu", "rotary_emb_fraction": 1}
            | {"rotary_emb_scale_base": None, "moe_every_n_layers": 0},
        )
        super().__init__(config, max_model_len)
        self.rotary = Rotary.from_config(rope_parameters(config, default_theta=1000), self.heads.dim)
        if "rotary_scaling_factor" in config:  # the frequencies would depend on the length beyond this
            trained = config.integer("max_trained_positions", default=2048)
            self.max_positions = min(self.max_positions, trained)

    def feed_forward(self, scope: Scope) -> Mlp:
        return Mlp.gated(scope, self.hidden_size, self.config.integer("intermediate_size"), self.activation)


ENCODERS: dict[str, type[Encoder]] = {
    "bert": Encoder,
    "nomic_bert": NomicBert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
