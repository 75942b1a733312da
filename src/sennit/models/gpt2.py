"""GPT-2: learned positions, layer norms, and matrices that are stored transposed."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.checkpoint import Config, TensorSource
from sennit.layers.attention import Attention, Heads
from sennit.layers.block import Layer
from sennit.layers.mlp import Mlp
from sennit.layers.norm import Norm
from sennit.models.decoder import PreNormDecoder
from sennit.models.names import Named, split_rows
from sennit.weights.scope import Scope

_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}
_PROJECTIONS = {".attn.c_proj.": ".attn.o_proj.", ".c_fc.": ".up_proj.", ".c_proj.": ".down_proj."}


class Gpt2(PreNormDecoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_positions": 1024,
        "tie_word_embeddings": True,
    }
    renamed: ClassVar[Mapping[str, str]] = {
        ".transformer.": ".",
        ".wte.": ".embed_tokens.",
        ".wpe.": ".embed_positions.",
        ".h.": ".layers.",
        ".ln_f.": ".norm.",
        ".ln_1.": ".input_layernorm.",
        ".ln_2.": ".post_attention_layernorm.",
    }
    activation_setting = ("activation_function", "gelu_new")
    has_learned_positions = True

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(
            config.with_defaults(**{key: config.integer(own) for key, own in _KEYS.items()}), max_model_len
        )
        self.require_settings({"add_cross_attention": False})
        self.heads = Heads.from_config(self.config)

    def norm(self, scope: Scope, width: int | None = None) -> Norm:
        return Norm.layer(scope, self.hidden_size, self.config.positive("layer_norm_epsilon", default=1e-5))

    def mixer(self, scope: Scope, index: int) -> Layer:
        scale = self.heads.dim**-0.5 if self.config.flag("scale_attn_weights", default=True) else 1.0
        if self.config.flag("scale_attn_by_inverse_layer_idx", default=False):
            scale /= index + 1
        return Attention(scope / "attn", self.heads, None, bias=True, scale=scale)

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        width = self.config.integer("n_inner", default=4 * self.hidden_size)
        return Mlp.plain(scope / "mlp", self.hidden_size, width, self.activation)

    def rename(self, name: str, source: TensorSource) -> Named:
        if name.endswith((".attn.bias", ".attn.masked_bias")):  # the causal mask
            return
        if ".c_" in name and len(source.shape) == 2:
            source = source.transposed()
        for stored, declared in _PROJECTIONS.items():
            name = name.replace(stored, declared)
        if ".c_attn." in name:
            yield from split_rows(
                name, source, {name.replace("c_attn", f"{part}_proj"): self.hidden_size for part in "qkv"}
            ).items()
        else:
            yield name, source
