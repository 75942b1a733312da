"""GLM-4 MoE, which has DeepSeek V3's experts, and GLM-4.7-Flash, which also has its attention."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.checkpoint import Config
from sennit.layers.attention import Attention, Heads
from sennit.layers.block import Layer
from sennit.layers.rotary import rope_parameters
from sennit.models.deepseek import DeepseekV3, SparseDecoder
from sennit.weights.scope import Scope


class Glm4Moe(SparseDecoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "num_key_value_heads": 8,
        "first_k_dense_replace": 1,
        "partial_rotary_factor": 0.5,
    }
    has_partial_rotary = True

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.heads = Heads.from_config(config)
        self.rotary = self.read_rotary(rope_parameters(config), self.heads.dim)

    def mixer(self, scope: Scope, index: int) -> Layer:
        return Attention(
            scope / "self_attn",
            self.heads,
            self.rotary,
            bias=("q_proj", "k_proj", "v_proj") if self.attention_bias else False,
            head_norm=self.norm if self.config.flag("use_qk_norm", default=False) else None,
        )


class Glm4MoeLite(DeepseekV3):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1,
        "q_lora_rank": 768,
        "routed_scaling_factor": 1.8,
    }
