"""Mistral: Llama with a sliding window in every layer, in some (Ministral) or in none."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.checkpoint import Config
from sennit.layers.attention import Attention
from sennit.layers.block import Layer
from sennit.models.llama import Llama
from sennit.weights.scope import Scope


class Mistral(Llama):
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
        return Attention(scope / "self_attn", self.heads, self.rotary, window=self.window(sliding=size))
