"""Gemma 2 and Gemma 3's text model: a norm on both sides of each layer, and mostly sliding windows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from sennit.cache.specs import Window
from sennit.checkpoint import Config
from sennit.layers.attention import Attention, Heads
from sennit.layers.block import Branch, Layer
from sennit.layers.rotary import Rotary, rope_parameters
from sennit.models.decoder import PreNormDecoder
from sennit.weights.scope import Scope


class Gemma2(PreNormDecoder):
    # Gemma 3's multimodal configs leave out every key that has its default value.
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }
    activation_setting = ("hidden_activation", "gelu_pytorch_tanh")
    norm_plus_one = True
    has_head_norms = False
    caps_attention = True

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.require_settings({"use_bidirectional_attention": False})
        self.heads = Heads.from_config(config)
        self.embedding_scale = math.sqrt(self.hidden_size)
        self.logit_cap = config.positive("final_logit_softcapping", default=0)
        self.is_full = self.layer_flags(
            "layer_types",
            ("full_attention",),
            ("sliding_attention",),
            lambda index: (index + 1) % self.period() == 0,
        )
        self.full_rotary, self.local_rotary = self.rotaries()

    def period(self) -> int:
        return 2

    def rotaries(self) -> tuple[Rotary, Rotary]:
        rotary = self.read_rotary(rope_parameters(self.config), self.heads.dim)
        return rotary, rotary

    def mixer(self, scope: Scope, index: int) -> Layer:
        config, is_full = self.config, self.is_full[index]
        return Attention(
            scope / "self_attn",
            self.heads,
            self.full_rotary if is_full else self.local_rotary,
            bias=self.attention_bias,
            scale=config.positive("query_pre_attn_scalar") ** -0.5,
            head_norm=self.norm if self.has_head_norms else None,
            window=Window() if is_full else self.window(sliding=config.integer("sliding_window")),
            softcap=config.positive("attn_logit_softcapping", default=0) if self.caps_attention else 0,
        )

    def block(self, scope: Scope, index: int) -> Sequence[Branch]:
        return (
            Branch(
                self.norm(scope / "input_layernorm"),
                self.mixer(scope, index),
                after=self.norm(scope / "post_attention_layernorm"),
            ),
            Branch(
                self.norm(scope / "pre_feedforward_layernorm"),
                self.feed_forward(scope, index),
                after=self.norm(scope / "post_feedforward_layernorm"),
            ),
        )


class Gemma3(Gemma2):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma2.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
    }
    has_head_norms = True
    caps_attention = False  # whatever the config says, as in transformers

    def period(self) -> int:
        return self.config.integer("sliding_window_pattern", "_sliding_window_pattern", default=6)

    def rotaries(self) -> tuple[Rotary, Rotary]:
        """The new spelling has a section for each kind of layer. In the old, scaling is for the full ones."""
        config, dim = self.config, self.heads.dim
        theta, scaling = config.number("rope_theta", default=1e6), config.section("rope_scaling").raw
        return (
            self.read_layer_rotary("full_attention", dim, theta, scaling),
            self.read_layer_rotary(
                "sliding_attention", dim, config.number("rope_local_base_freq", default=1e4)
            ),
        )
