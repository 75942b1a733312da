"""Granite: Llama with four multipliers, and perhaps experts. Granite 4 mixes in Mamba2 layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.checkpoint import Config, TensorSource
from sennit.errors import CheckpointError
from sennit.layers.attention import Attention
from sennit.layers.block import Layer
from sennit.layers.experts import Experts, Routing
from sennit.layers.mlp import Mlp
from sennit.layers.recurrent import Mamba2, StateShape, read_step_limits
from sennit.models.llama import Llama
from sennit.models.names import Named, split_gated, split_time_steps
from sennit.weights.scope import Scope


class Granite(Llama):
    is_rotated = True

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.embedding_scale = config.number("embedding_multiplier", default=1.0)
        self.residual_scale = config.number("residual_multiplier", default=1.0)
        self.logit_scale = 1 / config.positive("logits_scaling", default=1.0)

    def mixer(self, scope: Scope, index: int) -> Layer:
        scale = self.config.number("attention_multiplier", default=1.0)
        return Attention(
            scope / "self_attn",
            self.heads,
            self.rotary if self.is_rotated else None,
            bias=self.attention_bias,
            scale=scale,
        )


class GraniteMoe(Granite):
    renamed: ClassVar[Mapping[str, str]] = {
        "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
        "router.layer.weight": "gate.weight",
        "router.weight": "gate.weight",
        "shared_mlp.output_linear": "shared_mlp.down_proj",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        **Granite.defaults,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 0,
    }

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        config, hidden = self.config, self.hidden_size
        experts = config.integer("num_local_experts", minimum=0, default=0)
        width = config.integer("shared_intermediate_size", minimum=0 if experts else 1)
        shared = Mlp.gated(scope / "shared_mlp", hidden, width, self.activation) if width else None
        if shared is not None and not experts:
            return shared
        routing = Routing(experts, config.integer("num_experts_per_tok"))
        return Experts(
            scope / "block_sparse_moe",
            hidden,
            config.integer("intermediate_size"),
            self.activation,
            routing,
            shared,
        )


class GraniteHybrid(GraniteMoe):
    defaults: ClassVar[Mapping[str, Any]] = {
        **GraniteMoe.defaults,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
    }

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        positions = config.text("position_embedding_type", default="nope")
        if positions not in ("nope", "rope"):
            raise CheckpointError(f"position_embedding_type is {positions!r}; expected 'nope' or 'rope'")
        self.is_rotated = positions == "rope"
        key = "layers_block_type" if "layers_block_type" in config else "layer_types"
        self.is_full = self.layer_flags(
            key, ("full_attention", "attention"), ("linear_attention", "mamba"), lambda _: False
        )

    def mixer(self, scope: Scope, index: int) -> Layer:
        if self.is_full[index]:
            return super().mixer(scope, index)
        config = self.config
        width, heads = config.integer("mamba_expand") * self.hidden_size, config.integer("mamba_n_heads")
        if width % heads or config.raw.get("mamba_d_head") not in (None, "auto", width // heads):
            raise CheckpointError(
                f"mamba_n_heads times mamba_d_head must be {width}, mamba_expand times hidden_size"
            )
        shape = StateShape(
            hidden=self.hidden_size,
            key_heads=config.integer("mamba_n_groups"),
            heads=heads,
            key_dim=config.integer("mamba_d_state"),
            value_dim=width // heads,
            taps=config.integer("mamba_d_conv"),
            activation=self.activation,
            epsilon=self.epsilon,
        )
        return Mamba2(
            scope / "mamba",
            shape,
            read_step_limits(config, "time_step_limit"),
            bias=config.flag("mamba_proj_bias", default=False),
            conv_bias=config.flag("mamba_conv_bias", default=True),
        )

    def rename(self, name: str, source: TensorSource) -> Named:
        if name.endswith(".shared_mlp.input_linear.weight"):
            yield from split_gated(name.removesuffix("input_linear.weight"), name, source)
        elif ".mamba.in_proj." in name:
            yield from split_time_steps(name, source, self.config.integer("mamba_n_heads"))
        else:
            yield from super().rename(name, source)
