"""Llama, and the many models that only borrow its layout, such as SmolLM2."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.checkpoint import Config
from sennit.layers.attention import Attention, Heads
from sennit.layers.block import Layer
from sennit.layers.rotary import rope_parameters
from sennit.models.decoder import PreNormDecoder
from sennit.weights.scope import Scope


class Llama(PreNormDecoder):
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.heads = Heads.from_config(config)
        self.rotary = self.read_rotary(self.rope(), self.heads.dim)

    def rope(self) -> Config:
        return rope_parameters(self.config)

    def mixer(self, scope: Scope, index: int) -> Layer:
        return Attention(scope / "self_attn", self.heads, self.rotary, bias=self.attention_bias)
