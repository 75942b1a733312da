"""Kimi Linear: Kimi Delta Attention, latent attention without rotation, and experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.checkpoint import Config, TensorSource
from sennit.errors import CheckpointError
from sennit.layers.block import Layer
from sennit.layers.experts import Experts, Routing
from sennit.layers.latent import LatentAttention, LatentShape
from sennit.layers.mlp import Mlp
from sennit.layers.recurrent import KimiDeltaAttention, StateShape
from sennit.models.decoder import PreNormDecoder
from sennit.models.names import Named, split_rows
from sennit.weights.scope import Scope

# The hub's config has switches for variants that were never published.
_FIXED = {
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
    "moe_layer_freq": 1,
    "use_grouped_topk": True,
}


class KimiLinear(PreNormDecoder):
    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-5, "model_max_length": 1 << 20}
    renamed: ClassVar[Mapping[str, str]] = {
        ".block_sparse_moe.": ".mlp.",
        ".forget_gate.": ".",
        ".w1.": ".gate_proj.",
        ".w2.": ".down_proj.",
        ".w3.": ".up_proj.",
    }

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.require_settings(_FIXED)
        linear = config.section("linear_attn_config")
        if "gate_lower_bound" in linear:
            raise CheckpointError(
                "linear_attn_config has gate_lower_bound; Sennit supports only Kimi Linear's unbounded gate"
            )
        heads = linear.integer("num_heads", default=config.integer("linear_num_heads", default=32))
        dim = linear.integer("head_dim", default=config.integer("linear_head_dim", default=128))
        taps = linear.integer(
            "short_conv_kernel_size", default=config.integer("linear_conv_kernel_dim", default=4)
        )
        self.state = StateShape(self.hidden_size, heads, heads, dim, dim, taps, self.activation, self.epsilon)
        self.latent = LatentShape(
            hidden=self.hidden_size,
            heads=config.integer("num_attention_heads"),
            kv_lora_rank=config.integer("kv_lora_rank"),
            qk_nope_head_dim=config.integer("qk_nope_head_dim"),
            qk_rope_head_dim=config.integer("qk_rope_head_dim"),
            v_head_dim=config.integer("v_head_dim"),
            q_lora_rank=config.integer("q_lora_rank", default=None),
        )
        self.is_full = self.layer_flags(
            "layer_types", ("full_attention",), ("linear_attention",), self._is_listed_as_full
        )
        num_dense = config.integer("first_k_dense_replace", default=1, minimum=0)
        self.is_dense = self.layer_flags(
            "mlp_layer_types", ("dense",), ("sparse",), lambda index: index < num_dense
        )

    def _is_listed_as_full(self, index: int) -> bool:
        linear = self.config.section("linear_attn_config")
        if "full_attn_layers" not in linear or "kda_layers" not in linear:
            return index > 0 and index % 4 == 0
        is_full = index + 1 in linear.items("full_attn_layers")  # both lists count from 1
        if is_full == (index + 1 in linear.items("kda_layers")):
            raise CheckpointError(
                f"layer {index + 1} must be in exactly one of full_attn_layers and kda_layers"
            )
        return is_full

    def mixer(self, scope: Scope, index: int) -> Layer:
        if self.is_full[index]:
            return LatentAttention(scope / "self_attn", self.latent, bias=self.attention_bias)
        return KimiDeltaAttention(scope / "self_attn", self.state)

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        if self.is_dense[index]:
            return super().feed_forward(scope, index)
        config, scope = self.config, scope / "mlp"
        routing = Routing(
            experts=config.integer("num_experts", "num_local_experts"),
            top_k=config.integer("num_experts_per_token", "num_experts_per_tok"),
            renormalize=config.flag("moe_renormalize", "norm_topk_prob", default=True),
            sigmoid=True,
            has_bias=True,
            groups=config.integer("num_expert_group", "n_group", default=1),
            top_groups=config.integer("topk_group", default=1),
            scale=config.number("routed_scaling_factor", default=2.446),
        )
        width = config.integer("moe_intermediate_size")
        shared_width = width * config.integer("num_shared_experts", "n_shared_experts", default=1)
        shared = Mlp.gated(scope / "shared_experts", self.hidden_size, shared_width, self.activation)
        return Experts(scope, self.hidden_size, width, self.activation, routing, shared)

    def rename(self, name: str, source: TensorSource) -> Named:
        if name.endswith(".conv1d.weight"):
            widths = {
                name.replace("conv1d", part): self.state.value_width
                for part in KimiDeltaAttention.CONVOLUTIONS
            }
            yield from split_rows(name, source, widths).items()
        else:
            yield from super().rename(name, source)
