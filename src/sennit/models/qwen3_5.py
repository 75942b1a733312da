"""Qwen3.5, dense and with experts, and Qwen3-Next: Gated DeltaNet with gated attention every few layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.checkpoint import Config, TensorSource
from sennit.errors import CheckpointError
from sennit.layers.attention import Attention
from sennit.layers.block import Layer
from sennit.layers.experts import Experts, Routing
from sennit.layers.mlp import Mlp
from sennit.layers.recurrent import GatedDeltaNet, StateShape
from sennit.models.llama import Llama
from sennit.models.names import Named, split_rows
from sennit.models.qwen import has_experts
from sennit.program.formats import Activation
from sennit.weights.scope import Scope

# Of the recurrent layers. Attention's gate is always a sigmoid.
_OUTPUT_GATES = {"silu": Activation.silu, "swish": Activation.silu, "sigmoid": Activation.sigmoid}


class Qwen35(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    has_partial_rotary = True
    norm_plus_one = True

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.require_settings({"attn_output_gate": True})
        gate = config.text("output_gate_type", default="silu")
        if gate not in _OUTPUT_GATES:
            raise CheckpointError(f"output_gate_type is {gate!r}; Sennit supports {', '.join(_OUTPUT_GATES)}")
        self.output_gate = _OUTPUT_GATES[gate]
        interval = config.integer("full_attention_interval")
        self.is_full = self.layer_flags(
            "layer_types",
            ("full_attention",),
            ("linear_attention",),
            lambda index: (index + 1) % interval == 0,
        )
        self.mtp_like = max((index for index, is_full in enumerate(self.is_full) if is_full), default=None)
        self.state = StateShape(
            hidden=self.hidden_size,
            key_heads=config.integer("linear_num_key_heads"),
            heads=config.integer("linear_num_value_heads"),
            key_dim=config.integer("linear_key_head_dim"),
            value_dim=config.integer("linear_value_head_dim"),
            taps=config.integer("linear_conv_kernel_dim"),
            activation=self.activation,
            epsilon=self.epsilon,
            tiled_heads=config.flag("linear_tiled_value_heads", default=False),  # as GGUF files order them
        )

    def mixer(self, scope: Scope, index: int) -> Layer:
        if not self.is_full[index]:
            return GatedDeltaNet(scope / "linear_attn", self.state, self.output_gate)
        return Attention(
            scope / "self_attn",
            self.heads,
            self.rotary,
            bias=self.attention_bias,
            head_norm=self.norm,
            gated=True,
        )

    def rename(self, name: str, source: TensorSource) -> Named:
        if ".self_attn.q_proj." in name:  # each head's queries are followed by its gate
            widths = {name: self.heads.dim, name.replace("q_proj", "q_proj.gate"): self.heads.dim}
            yield from split_rows(name, source, widths, self.heads.queries).items()
        else:
            yield from super().rename(name, source)


class Qwen35Moe(Qwen35):
    renormalize = True

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        config, scope = self.config, scope / "mlp"
        routing = Routing(
            config.integer("num_experts"), config.integer("num_experts_per_tok"), self.renormalize
        )
        shared = Mlp.gated(
            scope / "shared_expert",
            self.hidden_size,
            config.integer("shared_expert_intermediate_size"),
            self.activation,
        )
        return Experts(
            scope,
            self.hidden_size,
            config.integer("moe_intermediate_size"),
            self.activation,
            routing,
            shared,
            gate_shared=True,
        )


class Qwen3Next(Qwen35Moe):
    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.renormalize = config.flag("norm_topk_prob", default=True)

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        return (Qwen35Moe if has_experts(self.config, index) else Qwen35).feed_forward(self, scope, index)

    def rename(self, name: str, source: TensorSource) -> Named:
        """The recurrent layers' projections are fused, and interleaved by key head."""
        state, prefix = self.state, name.rpartition("in_proj_")[0]
        heads = state.heads // state.key_heads
        if name.endswith(".in_proj_qkvz.weight"):
            widths = dict.fromkeys("qk", state.key_dim) | dict.fromkeys("vz", heads * state.value_dim)
            *qkv, z = split_rows(name, source, widths, state.key_heads).values()
            yield f"{prefix}in_proj_qkv.weight", TensorSource.join(qkv)
            yield f"{prefix}in_proj_z.weight", z
        elif name.endswith(".in_proj_ba.weight"):
            yield from split_rows(
                name, source, {f"{prefix}in_proj_{part}.weight": heads for part in "ba"}, state.key_heads
            ).items()
        else:
            yield from super().rename(name, source)
