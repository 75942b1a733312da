"""Llama, and the many models that only borrow its layout, such as SmolLM2."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from sennit.checkpoint import Config
from sennit.layers.attention import Attention, Heads
from sennit.layers.block import Branch, Layer
from sennit.layers.mlp import Mlp, read_activation
from sennit.layers.rotary import Rotary, rope_parameters
from sennit.models.decoder import Decoder
from sennit.plan.scope import Scope


class Llama(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.heads = Heads.from_config(config)
        self.rotary = Rotary.from_config(rope_parameters(config), self.heads.dim)
        self.max_positions = max(self.max_positions, self.rotary.max_positions)

    def mixer(self, scope: Scope, index: int) -> Layer:
        bias = self.config.flag("attention_bias", default=False)
        return Attention(scope / "self_attn", self.heads, self.rotary, bias=bias)

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        width, bias = self.config.integer("intermediate_size"), self.config.flag("mlp_bias", default=False)
        return Mlp.gated(scope / "mlp", self.hidden_size, width, read_activation(self.config), bias=bias)

    def block(self, scope: Scope, index: int) -> Sequence[Branch]:
        return (
            Branch(self.norm(scope / "input_layernorm"), self.mixer(scope, index)),
            Branch(self.norm(scope / "post_attention_layernorm"), self.feed_forward(scope, index)),
        )
