"""OLMo 3: norms follow the layers, and those of queries and keys span all heads."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from sennit.checkpoint import Config
from sennit.layers.attention import Attention, Heads
from sennit.layers.block import Branch, Layer, Stage
from sennit.layers.norm import Norm
from sennit.models.decoder import PreNormDecoder
from sennit.weights.scope import Scope


class Olmo3(PreNormDecoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "sliding_window": 4096,
    }

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.heads = Heads.from_config(config)
        self.is_full = self.layer_flags(
            "layer_types", ("full_attention",), ("sliding_attention",), lambda index: (index + 1) % 4 == 0
        )
        theta, scaling = config.number("rope_theta", default=500_000.0), config.section("rope_scaling").raw
        self.full_rotary = self.read_layer_rotary("full_attention", self.heads.dim, theta, scaling)
        self.local_rotary = self.read_layer_rotary("sliding_attention", self.heads.dim, theta)

    def norm_of_all_heads(self, scope: Scope, dim: int) -> Norm:
        return self.norm(
            scope, dim * (self.heads.queries if scope.prefix.endswith(".q_norm.") else self.heads.kv)
        )

    def mixer(self, scope: Scope, index: int) -> Layer:
        is_full = self.is_full[index]
        return Attention(
            scope / "self_attn",
            self.heads,
            self.full_rotary if is_full else self.local_rotary,
            bias=self.attention_bias,
            head_norm=self.norm_of_all_heads,
            window=self.window(sliding=0 if is_full else self.config.integer("sliding_window")),
        )

    def block(self, scope: Scope, index: int) -> Sequence[Stage]:
        return (
            Branch(None, self.mixer(scope, index), after=self.norm(scope / "post_attention_layernorm")),
            Branch(
                None, self.feed_forward(scope, index), after=self.norm(scope / "post_feedforward_layernorm")
            ),
        )
