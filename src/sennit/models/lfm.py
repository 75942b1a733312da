"""LFM2, LFM2-MoE and LFM3: short gated convolutions, with attention in some layers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from sennit.cache.specs import StateSpec
from sennit.checkpoint import Config
from sennit.layers.attention import Attention, Heads
from sennit.layers.block import Branch, Layer, Stage
from sennit.layers.experts import Experts, Routing
from sennit.layers.linear import Linear, Residual
from sennit.layers.mlp import Mlp
from sennit.layers.norm import Norm
from sennit.layers.rotary import Rotary, rope_parameters
from sennit.models.decoder import Decoder
from sennit.models.names import NUMBERED_PROJECTIONS
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import Activation
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope

_CONV, _FULL, _SLIDING = "conv", "full_attention", "sliding_attention"


class ShortConvolution:
    """out_proj(C * conv(B * x)). It has no scan, so its whole state is the last rows of B * x."""

    def __init__(self, scope: Scope, hidden: int, num_taps: int, *, bias: bool) -> None:
        self.entry = Linear.fused(scope, hidden, {"in_proj": 3 * hidden}, bias=bias)
        self._taps = scope.weights.new_floats(num_taps, hidden)
        scope.floats("conv.weight", hidden, 1, num_taps, into=self._taps, convert=np.transpose)
        self._bias = scope.floats("conv.bias", hidden) if bias else None
        self._output = Linear.fused(scope, hidden, {"out_proj": hidden}, bias=bias)
        shape = (num_taps - 1, hidden)
        self._states = scope.cache.declare(StateSpec("recurrent", 4 * math.prod(shape), shape))

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None:
        b, c, values = self.entry(recorder, x).split([x.width] * 3)
        recorder.add(ops.Map(values, values, factor=b, label="gate"))
        mixed, out = recorder.recur(self._convolve, values), self._output.input_buffer(recorder)
        recorder.add(ops.Map(mixed, out, factor=c, label="gate"))
        self._output.add_to(recorder, out, residual)

    def _convolve(self, recorder: Recorder, x: Buffer) -> Buffer:
        out = recorder.buffer(x.width)
        recorder.add(ops.Convolve(x, out, self._taps, self._bias, Activation.none, self._states))
        return out


class HeadGatedAttention(Attention):
    """One sigmoid of the layer's input multiplies each head's result."""

    def __init__(self, scope: Scope, heads: Heads, rotary: Rotary, **settings: Any) -> None:
        super().__init__(scope, heads, rotary, **settings)
        parts = {"g_proj": heads.queries}
        self._gate = Linear.fused(scope, heads.hidden, parts, activation=Activation.sigmoid, num_precise=1)

    def attend(self, recorder: Recorder, x: Buffer, qkv: tuple[Buffer, Buffer, Buffer], out: Buffer) -> None:
        mixed = recorder.buffer(out.width)
        super().attend(recorder, x, qkv, mixed)
        recorder.add(ops.Map(mixed, out, factor=self._gate(recorder, x), label="gate"))


class Lfm2(Decoder):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    renamed: ClassVar[Mapping[str, str]] = {
        ".embedding_norm.": ".norm.",
        ".self_attn.out_proj.": ".self_attn.o_proj.",
        ".self_attn.gate_proj.": ".self_attn.g_proj.",
        ".q_layernorm.": ".q_norm.",
        ".k_layernorm.": ".k_norm.",
        ".expert_bias": ".gate.e_score_correction_bias",
        **NUMBERED_PROJECTIONS,
    }

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.epsilon = config.positive("norm_eps", "rms_norm_eps", default=1e-5)
        self.is_tied = config.flag("tie_embedding", default=self.is_tied)
        self.heads = Heads.from_config(config)
        self.read_layers()

    def read_layers(self) -> None:
        attending = self.config.items("full_attn_idxs", default=range(self.num_layers))
        self.is_conv = self.layer_flags(
            "layer_types", (_CONV,), (_FULL,), lambda index: index not in attending
        )
        self.rotary = self.read_rotary(rope_parameters(self.config, 1e6), self.heads.dim)

    def attention(self, scope: Scope, index: int) -> Layer:
        return Attention(scope, self.heads, self.rotary, head_norm=self.norm)

    def mlp_width(self) -> int:
        config = self.config
        width = config.integer("block_ff_dim", "intermediate_size")
        if not config.flag("block_auto_adjust_ff_dim", default=False):
            return width
        width = 2 * width // 3
        multiple = config.integer("block_multiple_of")
        return math.ceil(int(config.positive("block_ffn_dim_multiplier") * width) / multiple) * multiple

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        return Mlp.gated(scope, self.hidden_size, self.mlp_width(), Activation.silu)

    def norm_after(self, scope: Scope) -> Norm | None:
        return None

    def block(self, scope: Scope, index: int) -> Sequence[Stage]:
        num_taps, bias = (
            self.config.integer("conv_L_cache", minimum=2),
            self.config.flag("conv_bias", default=False),
        )
        mixer = (
            ShortConvolution(scope / "conv", self.hidden_size, num_taps, bias=bias)
            if self.is_conv[index]
            else self.attention(scope / "self_attn", index)
        )
        feed_forward = self.feed_forward(scope / "feed_forward", index)
        return (
            Branch(
                self.norm(scope / "operator_norm"), mixer, after=self.norm_after(scope / "post_operator_norm")
            ),
            Branch(
                self.norm(scope / "ffn_norm"), feed_forward, after=self.norm_after(scope / "post_ffn_norm")
            ),
        )


class Lfm2Moe(Lfm2):
    def mlp_width(self) -> int:
        return self.config.integer("intermediate_size")

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        config = self.config
        if index < config.integer("num_dense_layers", default=2, minimum=0):
            return super().feed_forward(scope, index)
        has_bias = config.flag("use_expert_bias", default=True)
        routing = replace(Routing.biased_sigmoid(config), has_bias=has_bias, epsilon=1e-6)
        return Experts(
            scope, self.hidden_size, config.integer("moe_intermediate_size"), Activation.silu, routing
        )


class Lfm3(Lfm2):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Lfm2.defaults,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "rope_parameters": {_FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
    }

    def read_layers(self) -> None:
        self.is_conv = self.layer_flags(
            "layer_types", (_CONV,), (_FULL, _SLIDING), lambda index: index % 2 == 1 or index == 0
        )
        self.is_full = self.layer_flags(
            "layer_types", (_FULL,), (_CONV, _SLIDING), lambda index: index % 4 == 2
        )
        self.rotary = self.read_layer_rotary(_FULL, self.heads.dim, 1e6)
        self.local_rotary = self.read_layer_rotary(_SLIDING, self.heads.dim, 1e4)

    def attention(self, scope: Scope, index: int) -> Layer:
        config, is_full = self.config, self.is_full[index]
        return (HeadGatedAttention if config.flag("use_attention_gate", default=True) else Attention)(
            scope,
            self.heads,
            self.rotary if is_full else self.local_rotary,
            bias=config.flag("attention_bias", default=False),
            head_norm=self.norm,
            window=self.window(sliding=0 if is_full else config.integer("sliding_window")),
        )

    def mlp_width(self) -> int:
        return self.config.integer("intermediate_size")

    def norm_after(self, scope: Scope) -> Norm | None:
        return self.norm(scope) if self.config.flag("use_sandwich_norm", default=True) else None
