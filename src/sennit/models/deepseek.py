"""DeepSeek V2 and V3: latent attention with rotation, and experts beside shared ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from sennit.checkpoint import Config, TensorSource
from sennit.errors import CheckpointError
from sennit.layers.block import Layer
from sennit.layers.experts import Experts, Routing
from sennit.layers.latent import LatentAttention, LatentShape
from sennit.layers.mlp import Mlp
from sennit.layers.rotary import rope_parameters, yarn_magnitude
from sennit.models.decoder import PreNormDecoder
from sennit.models.names import Named, layer_of
from sennit.weights.scope import Scope


def sparse_layer(
    model: PreNormDecoder, scope: Scope, routing: Routing, *, shared_bias: bool = False
) -> Experts:
    config, scope, hidden = model.config, scope / "mlp", model.hidden_size
    width = config.integer("moe_intermediate_size")
    shared_width = width * config.integer("num_shared_experts", "n_shared_experts", default=1, minimum=0)
    shared = (
        Mlp.gated(scope / "shared_experts", hidden, shared_width, model.activation, bias=shared_bias)
        if shared_width
        else None
    )
    return Experts(scope, hidden, width, model.activation, routing, shared)


class SparseDecoder(PreNormDecoder):
    """Experts follow a few dense layers. Stored layers past the last one draft tokens."""

    # The hub's configs have switches for variants that were never published.
    fixed: ClassVar[Mapping[str, object]] = {
        "moe_layer_freq": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.require_settings(self.fixed)
        num_dense = config.integer("first_k_dense_replace", minimum=0)
        self.is_dense = self.layer_flags(
            "mlp_layer_types", ("dense",), ("sparse",), lambda index: index < num_dense
        )
        self.num_draft_layers = config.integer(
            "num_nextn_predict_layers", "num_mtp_layers", default=1, minimum=0
        )
        self.mtp_like = self.num_layers - 1

    def routing(self) -> Routing:
        return Routing.biased_sigmoid(self.config)

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        if self.is_dense[index]:
            return super().feed_forward(scope, index)
        return sparse_layer(
            self, scope, self.routing(), shared_bias=self.config.flag("mlp_bias", default=False)
        )

    def rename(self, name: str, source: TensorSource) -> Named:
        if layer_of(name) not in range(self.num_layers, self.num_layers + self.num_draft_layers):
            yield from super().rename(name, source)


class DeepseekV3(SparseDecoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
        "q_lora_rank": 1536,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.latent, rope = LatentShape.from_config(config), rope_parameters(config)
        interleaved = config.flag("rope_interleave", default=True)
        self.rotary = self.read_rotary(rope, self.latent.qk_rope_head_dim, interleaved=interleaved)
        is_scaled = rope.text("rope_type", "type", default="default") != "default"
        self.sharpness = (
            yarn_magnitude(rope, rope.number("mscale_all_dim", default=0)) ** 2 if is_scaled else 1.0
        )

    def mixer(self, scope: Scope, index: int) -> Layer:
        return LatentAttention(
            scope / "self_attn", self.latent, self.rotary, bias=self.attention_bias, sharpness=self.sharpness
        )


class DeepseekV2(DeepseekV3):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 2048,
        "first_k_dense_replace": 0,
        "q_lora_rank": 1536,
        "n_shared_experts": 2,
        "num_mtp_layers": 0,
    }
    fixed: ClassVar[Mapping[str, object]] = {
        "moe_layer_freq": 1,
        "scoring_func": "softmax",
        "norm_topk_prob": False,
        "rope_interleave": True,
    }

    def routing(self) -> Routing:
        config = self.config
        method = config.text("topk_method", default="greedy")
        if method not in ("greedy", "group_limited_greedy"):
            raise CheckpointError(
                f"topk_method is {method!r:.60}; expected 'greedy' or 'group_limited_greedy'"
            )
        routing = replace(
            super().routing(), sigmoid=False, has_bias=False, renormalize=False, group_experts=1
        )
        return replace(routing, groups=1, top_groups=1) if method == "greedy" else routing
