"""Mistral: Llama with one sliding window in every layer, or none."""

from collections.abc import Mapping
from typing import Any, ClassVar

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

    def mixer(self, scope: Scope, index: int) -> Layer:
        self.require_settings({"layer_types": None})
        window = self.window(sliding=self.config.integer("sliding_window", default=0))
        return Attention(scope / "self_attn", self.heads, self.rotary, window=window)
