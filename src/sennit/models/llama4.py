"""Llama 4's text model: rotated layers attend within chunks, and the others everywhere without positions."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.cache.specs import Window
from sennit.checkpoint import Config, TensorSource
from sennit.errors import CheckpointError
from sennit.layers.attention import Attention, Heads
from sennit.layers.block import Layer
from sennit.layers.experts import Experts, Routing
from sennit.layers.mlp import Mlp
from sennit.layers.norm import Norm
from sennit.layers.rotary import Temperature, rope_parameters
from sennit.models.decoder import PreNormDecoder
from sennit.models.names import Named, unstack_experts
from sennit.weights.scope import Scope


class Llama4(PreNormDecoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "head_dim": 128,
        "attention_chunk_size": 8192,
    }

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.heads = Heads.from_config(config)
        self.rotary = self.read_rotary(rope_parameters(config, 500_000.0), self.heads.dim, interleaved=True)
        self.temperature = Temperature(
            config.positive("floor_scale", default=8192), config.number("attn_scale", default=0.1)
        )
        interval = config.integer("no_rope_layer_interval", default=4)
        # Despite the key's name, 1 marks a layer that is rotated.
        self.is_rotated = self.layer_flags(
            "no_rope_layers", (1,), (0,), lambda index: (index + 1) % interval != 0
        )
        self.is_chunked = self.layer_flags(
            "layer_types",
            ("chunked_attention",),
            ("full_attention",),
            lambda index: self.is_rotated[index] and "attention_chunk_size" in config,
        )

    def mixer(self, scope: Scope, index: int) -> Layer:
        config, is_rotated = self.config, self.is_rotated[index]
        tuning = config.raw.get("attn_temperature_tuning", True)  # the first releases have the number 4
        if not isinstance(tuning, int | None):
            raise CheckpointError(f"attn_temperature_tuning is {tuning!r:.60}; expected true or false")
        has_norm = is_rotated and config.flag("use_qk_norm", default=True)
        return Attention(
            scope / "self_attn",
            self.heads,
            self.rotary if is_rotated else None,
            bias=self.attention_bias,
            window=self.window(chunk=config.integer("attention_chunk_size"))
            if self.is_chunked[index]
            else Window(),
            rotated_norm=Norm(self.heads.dim, self.epsilon) if has_norm else None,
            temperature=self.temperature if tuning and not is_rotated else None,
        )

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        config, scope, hidden = self.config, scope / "feed_forward", self.hidden_size
        step = config.integer("interleave_moe_layer_step", default=1)
        if index not in config.items("moe_layers", default=range(step - 1, self.num_layers, step)):
            return Mlp.gated(scope, hidden, config.integer("intermediate_size_mlp"), self.activation)
        width, experts = config.integer("intermediate_size"), config.integer("num_local_experts")
        routing = Routing(
            experts, config.integer("num_experts_per_tok"), renormalize=False, sigmoid=True, weigh_inputs=True
        )
        return Experts(
            scope,
            hidden,
            width,
            self.activation,
            routing,
            Mlp.gated(scope / "shared_expert", hidden, width, self.activation),
        )

    def rename(self, name: str, source: TensorSource) -> Named:
        yield from unstack_experts(name.replace(".router.", ".gate."), source, transposed=True)
