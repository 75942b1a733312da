"""SmolLM3: Llama with no rotation in some layers, which may have a sliding window."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.checkpoint import Config
from sennit.layers.attention import Attention
from sennit.layers.block import Layer
from sennit.models.llama import Llama
from sennit.weights.scope import Scope


class SmolLm3(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        interval = config.integer("no_rope_layer_interval", default=4)
        # Despite the key's name, 1 marks a layer that is rotated.
        self.is_rotated = self.layer_flags(
            "no_rope_layers", (1,), (0,), lambda index: (index + 1) % interval != 0
        )
        has_window = config.flag("use_sliding_window", default=False) and "sliding_window" in config
        self.is_local = self.layer_flags(
            "layer_types",
            ("sliding_attention",),
            ("full_attention",),
            lambda index: has_window and not self.is_rotated[index],
        )

    def mixer(self, scope: Scope, index: int) -> Layer:
        window = self.window(sliding=self.config.integer("sliding_window") if self.is_local[index] else 0)
        rotary = self.rotary if self.is_rotated[index] else None
        return Attention(scope / "self_attn", self.heads, rotary, bias=self.attention_bias, window=window)
