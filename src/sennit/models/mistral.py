"""Mistral: Llama with a sliding window in every layer, in some (Ministral) or in none. Mixtral has experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.checkpoint import Config
from sennit.layers.attention import Attention
from sennit.layers.block import Layer
from sennit.layers.experts import Experts, Routing
from sennit.layers.rotary import Temperature
from sennit.models.llama import Llama
from sennit.models.names import NUMBERED_PROJECTIONS
from sennit.weights.scope import Scope


class Mistral(Llama):
    temperature: Temperature | None = None
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "num_key_value_heads": 8,
    }

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        has_window = "sliding_window" in config
        self.is_local = self.layer_flags(
            "layer_types", ("sliding_attention",), ("full_attention",), lambda _: has_window
        )

    def mixer(self, scope: Scope, index: int) -> Layer:
        size = self.config.integer("sliding_window") if self.is_local[index] else 0
        return Attention(
            scope / "self_attn",
            self.heads,
            self.rotary,
            window=self.window(sliding=size),
            temperature=self.temperature,
        )


class Ministral3(Mistral):
    """Its queries grow with each multiple of the length that it was first trained on."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    }

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.require_settings({"layer_types": None})
        rope = self.rope()
        if beta := rope.number("llama_4_scaling_beta", default=0):
            self.temperature = Temperature(rope.integer("original_max_position_embeddings"), beta, shift=0)


class Mixtral(Mistral):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    renamed: ClassVar[Mapping[str, str]] = {".block_sparse_moe.": ".mlp.", **NUMBERED_PROJECTIONS}

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        config = self.config
        routing = Routing(
            config.integer("num_experts", "num_local_experts"), config.integer("num_experts_per_tok")
        )
        return Experts(
            scope / "mlp", self.hidden_size, config.integer("intermediate_size"), self.activation, routing
        )
