"""Qwen2, Qwen3 and Qwen3 with experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.cache.specs import Window
from sennit.checkpoint import Config
from sennit.errors import CheckpointError
from sennit.layers.attention import Attention
from sennit.layers.block import Layer
from sennit.layers.experts import Experts, Routing
from sennit.models.llama import Llama
from sennit.weights.scope import Scope


class Qwen2(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "num_key_value_heads": 32,
    }

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.require_settings({"dual_chunk_attention_config": None})
        has_window = config.flag("use_sliding_window", default=False) and "sliding_window" in config
        is_local = self.layer_flags(
            "layer_types",
            ("sliding_attention",),
            ("full_attention",),
            lambda index: has_window and index >= self.first_local_layer(),
        )
        if any(is_local) and not has_window:
            raise CheckpointError(
                "layer_types has sliding_attention, but use_sliding_window or sliding_window is unset"
            )
        self.windows = [
            self.window(sliding=config.integer("sliding_window")) if local else Window() for local in is_local
        ]

    def first_local_layer(self) -> int:
        return self.config.integer("max_window_layers", default=28, minimum=0)

    def mixer(self, scope: Scope, index: int) -> Layer:
        return Attention(
            scope / "self_attn",
            self.heads,
            self.rotary,
            bias=("q_proj", "k_proj", "v_proj"),
            window=self.windows[index],
        )


class Qwen3(Qwen2):
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "head_dim": 128}

    def mixer(self, scope: Scope, index: int) -> Layer:
        return Attention(
            scope / "self_attn",
            self.heads,
            self.rotary,
            bias=self.attention_bias,
            head_norm=self.norm,
            window=self.windows[index],
        )


class Qwen3Moe(Qwen3):
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "num_key_value_heads": 4}

    def first_local_layer(self) -> int:
        return 0

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        config = self.config
        if not has_experts(config, index):
            return super().feed_forward(scope, index)
        experts, top_k = (
            config.integer("num_experts", "num_local_experts"),
            config.integer("num_experts_per_tok"),
        )
        routing = Routing(experts, top_k, config.flag("norm_topk_prob", default=False))
        return Experts(
            scope / "mlp", self.hidden_size, config.integer("moe_intermediate_size"), self.activation, routing
        )


def has_experts(config: Config, index: int) -> bool:
    return (
        config.integer("num_experts", "num_local_experts", minimum=0) > 0
        and index not in config.items("mlp_only_layers", default=[])
        and (index + 1) % config.integer("decoder_sparse_step", default=1) == 0
    )
