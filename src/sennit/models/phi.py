"""Phi-2, whose attention and MLP read one layer norm, and Phi-3, which is Mistral with fused tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from sennit.checkpoint import Config, TensorSource
from sennit.layers.attention import Attention
from sennit.layers.block import Branch, Parallel
from sennit.layers.mlp import Mlp
from sennit.layers.norm import Norm
from sennit.models.llama import Llama
from sennit.models.mistral import Mistral
from sennit.models.names import Named, split_gated, split_rows
from sennit.weights.scope import Scope


class Phi2(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {**Llama.defaults, "partial_rotary_factor": 0.5}
    renamed: ClassVar[Mapping[str, str]] = {
        ".dense.": ".o_proj.",
        ".fc1.": ".up_proj.",
        ".fc2.": ".down_proj.",
        ".final_layernorm.": ".norm.",
        ".q_layernorm.": ".q_norm.",
        ".k_layernorm.": ".k_norm.",
    }
    activation_setting = ("hidden_act", "gelu_new")
    has_head_bias = True
    has_partial_rotary = True

    def norm(self, scope: Scope, width: int | None = None) -> Norm:
        return Norm.layer(
            scope, width or self.hidden_size, self.config.positive("layer_norm_eps", default=1e-5)
        )

    def block(self, scope: Scope, index: int) -> Sequence[Branch]:
        head_norm = self.norm if self.config.flag("qk_layernorm", default=False) else None
        attention = Attention(scope / "self_attn", self.heads, self.rotary, bias=True, head_norm=head_norm)
        mlp = Mlp.plain(
            scope / "mlp", self.hidden_size, self.config.integer("intermediate_size"), self.activation
        )
        return [Branch(self.norm(scope / "input_layernorm"), Parallel((attention, mlp)))]


class Phi3(Mistral):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    has_partial_rotary = True

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.require_settings({"layer_types": None})

    def rope(self) -> Config:
        rope = super().rope()
        is_long = rope.text("rope_type", "type", default="") in ("su", "yarn")  # earlier names of longrope
        return Config({**rope.raw, "rope_type": "longrope"}) if is_long else rope

    def rename(self, name: str, source: TensorSource) -> Named:
        if name.endswith(".qkv_proj.weight"):
            heads = self.heads
            widths = {"q": heads.queries, "k": heads.kv, "v": heads.kv}
            yield from split_rows(
                name, source, {name.replace("qkv", part): count * heads.dim for part, count in widths.items()}
            ).items()
        elif name.endswith(".gate_up_proj.weight"):
            yield from split_gated(name.removesuffix("gate_up_proj.weight"), name, source)
        else:
            yield name, source
