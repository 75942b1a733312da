"""Gemma 4's text model: heads that vary by layer, shared caches, an input for each layer, and experts."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from sennit.checkpoint import Config, TensorSource
from sennit.errors import CheckpointError
from sennit.layers.attention import Heads, KvCache
from sennit.layers.block import Branch, Layer, Stage, zeros_like
from sennit.layers.experts import ExpertMlps, RoutedExperts, Routing, router
from sennit.layers.linear import Linear, Residual
from sennit.layers.mlp import Mlp
from sennit.layers.norm import Norm
from sennit.layers.rotary import Rotary
from sennit.models.decoder import PreNormDecoder
from sennit.models.names import Named, layer_of
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope

_FULL, _SLIDING = "full_attention", "sliding_attention"
_PER_LAYER_KEYS = ("head_dim", "num_key_value_heads")
_KEYS_AND_VALUES = re.compile(r"\.self_attn\.[kv]_(proj|norm)\.")


class Gemma4Attention:
    """Values are normed too, and may be the keys' projection. A layer that shares a cache has only queries."""

    def __init__(self, scope: Scope, model: "Gemma4", index: int, source: KvCache | None) -> None:
        heads, is_full = model.heads[index], model.is_full[index]
        self._rotary = model.rotary(index)
        parts, self._key_norm = {"q_proj": heads.queries * heads.dim}, None
        if source is None:
            has_values = not (is_full and model.config.flag("attention_k_eq_v", default=False))
            parts |= dict.fromkeys(("k_proj", "v_proj") if has_values else ("k_proj",), heads.kv * heads.dim)
            self._key_norm = model.norm(scope / "k_norm", heads.dim)
            window = model.window(sliding=0 if is_full else model.config.integer("sliding_window"))
            self.cache = KvCache(scope, heads.kv, heads.dim, heads.dim, window=window)
        else:
            self.cache = source.shared(scope)
        self._query_norm, self._value_norm = (
            model.norm(scope / "q_norm", heads.dim),
            Norm(heads.dim, model.epsilon),
        )
        self.entry = Linear.fused(scope, heads.hidden, parts, bias=model.attention_bias)
        self._output = Linear.fused(
            scope, parts["q_proj"], {"o_proj": heads.hidden}, bias=model.attention_bias
        )

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None:
        queries, *stored = self.entry.split(self.entry(recorder, x))
        self._rotary(recorder, self._query_norm(recorder, queries, queries))
        if self._key_norm is not None:
            keys = stored[0]
            values = self._value_norm(recorder, stored[-1], recorder.buffer(keys.width))
            self._rotary(recorder, self._key_norm(recorder, keys, keys))
            self.cache.store(recorder, keys, values)
        mixed = self.cache.read(recorder, queries, self._output.input_buffer(recorder), scale=1.0)
        self._output.add_to(recorder, mixed, residual)


class MlpAndExperts:
    """hidden += norm(norm(mlp(norm(hidden))) + norm(experts(norm(hidden)))), and the router has its own norm."""

    def __init__(self, scope: Scope, model: "Gemma4", mlp: Layer) -> None:
        config, hidden = model.config, model.hidden_size
        routing = Routing(config.integer("num_experts"), config.integer("top_k_experts"))
        width = config.integer("moe_intermediate_size", "expert_intermediate_size")
        mlps = ExpertMlps(scope / "experts", routing.experts, hidden, width, model.activation)
        self._experts = RoutedExperts(
            scope, routing, mlps, scope.floats("router.per_expert_scale", routing.experts)
        )
        self._router = router(scope / "router", hidden, {"proj": routing.experts})
        self._router_norm = Norm(hidden, model.epsilon, scope.floats("router.scale", hidden))
        self._mlp = mlp
        self._before = [model.norm(scope / f"pre_feedforward_layernorm{part}") for part in ("", "_2")]
        self._after = [model.norm(scope / f"post_feedforward_layernorm{part}") for part in ("_1", "_2", "")]

    def __call__(self, recorder: Recorder, hidden: Buffer) -> None:
        (before_mlp, before_experts), (after_mlp, after_experts, after_both) = self._before, self._after
        dense, sparse, x = (
            zeros_like(recorder, hidden),
            zeros_like(recorder, hidden),
            recorder.buffer(hidden.width),
        )
        self._mlp(
            recorder, before_mlp(recorder, hidden, self._mlp.entry.input_buffer(recorder)), Residual(dense)
        )
        logits = self._router(recorder, self._router_norm(recorder, hidden, x), scale=hidden.width**-0.5)
        self._experts(recorder, logits, before_experts(recorder, hidden, x), Residual(sparse))
        both = after_experts(recorder, sparse, after_mlp(recorder, dense, x), accumulate=True)
        after_both(recorder, both, hidden, accumulate=True)


class LayerInputs:
    """`width` channels for each layer, from a table of their own and from the token's embedding."""

    def __init__(self, scope: Scope, model: "Gemma4", width: int) -> None:
        self._model, self._width, total = model, width, model.num_layers * width
        count = model.config.integer("vocab_size_per_layer_input", minimum=model.vocab_size)
        self._table = Linear.fused(scope, total, {"embed_tokens_per_layer": count}).matrix
        self._projection = Linear.fused(scope, model.hidden_size, {"per_layer_model_projection": total})
        self._norm = model.norm(scope / "per_layer_projection_norm", width)

    def __call__(self, recorder: Recorder, embedded: Buffer) -> Buffer:
        """All layers' inputs, times the root of 2. The first call computes them, before any layer has run."""

        def fill(inputs: Buffer) -> None:
            recorder.add(ops.Embed(self._table, inputs, math.sqrt(self._width)))
            projected = self._projection(recorder, embedded, scale=embedded.width**-0.5)
            self._norm(recorder, projected, inputs, accumulate=True)

        return recorder.shared(self, self._table.inputs, fill)

    def stage(self, scope: Scope, index: int) -> Stage:
        """hidden += norm(projection(activation(gate(hidden)) * the layer's input))"""
        model, width = self._model, self._width
        gate = Linear.fused(
            scope, model.hidden_size, {"per_layer_input_gate": width}, activation=model.activation
        )
        projection = Linear.fused(scope, width, {"per_layer_projection": model.hidden_size})
        norm = model.norm(scope / "post_per_layer_input_norm")

        def add_input(recorder: Recorder, hidden: Buffer) -> None:
            own = self(recorder, hidden).columns(index * width, (index + 1) * width)
            gate.record(recorder, hidden, own, math.sqrt(0.5), multiply=True)
            norm(recorder, projection(recorder, own), hidden, accumulate=True)

        return add_input


class Gemma4(PreNormDecoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {_FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }
    activation_setting = ("hidden_activation", "gelu_pytorch_tanh")

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.require_settings({"use_bidirectional_attention": "vision"})
        self.embedding_scale = math.sqrt(self.hidden_size)
        self.logit_cap = config.positive("final_logit_softcapping", default=0)
        self.is_full = self.layer_flags(
            "layer_types", (_FULL,), (_SLIDING,), lambda index: (index + 1) % 6 == 0
        )
        self.is_full[-1] = True  # whatever the config says, as in transformers
        changes = self._changes_by_layer()
        self.heads = [
            Heads.from_config(Config({**config.raw, **changes.get(index, {})}))
            for index in range(self.num_layers)
        ]
        self._rotaries: dict[tuple[bool, int], Rotary] = {}
        for index in range(self.num_layers):
            self.rotary(index)
        num_shared = config.integer("num_kv_shared_layers", default=0, minimum=0)
        self.first_shared = max(self.num_layers - num_shared, 0)
        last_stored = {self.is_full[index]: self.heads[index] for index in range(self.first_shared)}
        if any(
            last_stored.get(self.is_full[i]) != self.heads[i]
            for i in range(self.first_shared, self.num_layers)
        ):
            raise CheckpointError(
                f"num_kv_shared_layers is {num_shared}; expected each of those layers to have an earlier one "
                "of its kind and heads that stores a cache"
            )

    def _changes_by_layer(self) -> dict[int, Mapping[str, Any]]:
        config = self.config
        if "per_layer_config" not in config.raw:  # the hub's spelling
            full = {"head_dim": config.integer("global_head_dim")}
            if config.flag("attention_k_eq_v", default=False) and "num_global_key_value_heads" in config:
                full["num_key_value_heads"] = config.integer("num_global_key_value_heads")
            return {index: full for index, is_full in enumerate(self.is_full) if is_full}
        layers = config.section("per_layer_config")
        changes = {str(key): layers.section(key).raw for key in layers.raw}
        for key, change in changes.items():
            if not re.fullmatch("[0-9]{1,9}", key) or set(change).difference(_PER_LAYER_KEYS):
                raise CheckpointError(
                    f"per_layer_config has {key!r:.20}: {dict(change)!r:.80}; "
                    f"expected a layer's number, and only {' or '.join(_PER_LAYER_KEYS)}"
                )
        return {int(key): change for key, change in changes.items()}

    def rotary(self, index: int) -> Rotary:
        key = is_full, dim = self.is_full[index], self.heads[index].dim
        if key not in self._rotaries:
            self._rotaries[key] = self.read_layer_rotary(
                _FULL if is_full else _SLIDING, dim, 1e6 if is_full else 1e4
            )
        return self._rotaries[key]

    def declare(self, root: Scope) -> None:
        width = self.config.integer("hidden_size_per_layer_input", default=0, minimum=0)
        self._inputs = LayerInputs(root / "model", self, width) if width else None
        self._last_caches: dict[bool, KvCache] = {}  # by whether their layer is full
        super().declare(root)

    def mixer(self, scope: Scope, index: int) -> Layer:
        source = self._last_caches[self.is_full[index]] if index >= self.first_shared else None
        attention = Gemma4Attention(scope / "self_attn", self, index, source)
        self._last_caches[self.is_full[index]] = attention.cache
        return attention

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        is_wide = index >= self.first_shared and self.config.flag("use_double_wide_mlp", default=False)
        width = self.config.integer("intermediate_size") * (1 + is_wide)
        return Mlp.gated(scope / "mlp", self.hidden_size, width, self.activation)

    def block(self, scope: Scope, index: int) -> Sequence[Stage]:
        def between_norms(before: str, layer: Layer, after: str) -> Branch:
            return Branch(
                self.norm(scope / f"{before}_layernorm"), layer, after=self.norm(scope / f"{after}_layernorm")
            )

        stages: list[Stage] = [between_norms("input", self.mixer(scope, index), "post_attention")]
        mlp = self.feed_forward(scope, index)
        if self.config.flag("enable_moe_block", default=False):
            stages.append(MlpAndExperts(scope, self, mlp))
        else:
            stages.append(between_norms("pre_feedforward", mlp, "post_feedforward"))
        if self._inputs is not None:
            stages.append(self._inputs.stage(scope, index))
            if index == 0:
                stages.insert(0, self._inputs)
        if index == self.first_shared:
            stages.insert(0, Recorder.begin_tail)
        scalar = scope.weights.new_floats(self.hidden_size)
        scope.floats("layer_scalar", 1, into=scalar, convert=lambda value: value.repeat(self.hidden_size))
        return [
            *stages,
            lambda recorder, hidden: recorder.add(ops.Map(hidden, hidden, weight=scalar, label="norm")),
        ]

    def rename(self, name: str, source: TensorSource) -> Named:
        """The first releases store keys and values for the layers that share a cache too."""
        if not (
            _KEYS_AND_VALUES.search(name) and layer_of(name) in range(self.first_shared, self.num_layers)
        ):
            yield from super().rename(name, source)


class Gemma4Unified(Gemma4):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
