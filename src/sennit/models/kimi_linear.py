"""Kimi Linear: Kimi Delta Attention, latent attention without rotation, and experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.checkpoint import Config, TensorSource
from sennit.errors import CheckpointError
from sennit.layers.block import Layer
from sennit.layers.experts import Routing
from sennit.layers.latent import LatentAttention, LatentShape
from sennit.layers.recurrent import KimiDeltaAttention, StateShape
from sennit.models.decoder import PreNormDecoder
from sennit.models.deepseek import sparse_layer
from sennit.models.names import NUMBERED_PROJECTIONS, Named, split_rows
from sennit.weights.scope import Scope

# The hub's config has switches for variants that were never published.
_FIXED = {
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
    "moe_layer_freq": 1,
    "use_grouped_topk": True,
}


class KimiLinear(PreNormDecoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "model_max_length": 1 << 20,
        "routed_scaling_factor": 2.446,
    }
    renamed: ClassVar[Mapping[str, str]] = {
        ".block_sparse_moe.": ".mlp.",
        ".forget_gate.": ".",
        **NUMBERED_PROJECTIONS,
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
        self.latent = LatentShape.from_config(config)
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
        return sparse_layer(self, scope, Routing.biased_sigmoid(self.config))

    def rename(self, name: str, source: TensorSource) -> Named:
        if name.endswith(".conv1d.weight"):
            widths = {
                name.replace("conv1d", part): self.state.value_width
                for part in KimiDeltaAttention.CONVOLUTIONS
            }
            yield from split_rows(name, source, widths).items()
        else:
            yield from super().rename(name, source)
