"""gpt-oss: attention with sinks, a short window in every other layer, and experts with a clamped SwiGLU."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.cache.specs import Window
from sennit.checkpoint import Config, TensorSource
from sennit.checkpoint.tensor import QuantizedSource
from sennit.layers.attention import Attention, Heads
from sennit.layers.block import Layer
from sennit.layers.experts import Experts, Routing
from sennit.layers.rotary import Rotary
from sennit.models.llama import Llama
from sennit.models.names import Named, unstack_experts
from sennit.program.buffers import Buffer
from sennit.program.formats import Activation
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope

_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?")


class SinkAttention(Attention):
    """Each head has a learned logit that takes a share of the softmax and has no value."""

    def __init__(self, scope: Scope, heads: Heads, rotary: Rotary, window: Window, *, bias: bool) -> None:
        super().__init__(scope, heads, rotary, bias=bias, window=window)
        self._sinks = scope.floats("sinks", heads.queries)

    def attend(self, recorder: Recorder, x: Buffer, qkv: tuple[Buffer, Buffer, Buffer], out: Buffer) -> None:
        self._cache.attend(recorder, *qkv, out, *self._scoring, self._sinks)


class GptOss(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 131072,
        "head_dim": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "num_experts_per_tok": 4,
        "rope_theta": 150_000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    }
    renamed: ClassVar[Mapping[str, str]] = {".router.": ".gate."}

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.require_settings({"swiglu_limit": 7.0, "swiglu_alpha": 1.702})
        self.is_local = self.layer_flags(
            "layer_types", ("sliding_attention",), ("full_attention",), lambda index: index % 2 == 0
        )

    def mixer(self, scope: Scope, index: int) -> Layer:
        window = self.window(sliding=self.config.integer("sliding_window") if self.is_local[index] else 0)
        return SinkAttention(scope / "self_attn", self.heads, self.rotary, window, bias=self.attention_bias)

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        config = self.config
        routing = Routing(
            config.integer("num_experts", "num_local_experts"), config.integer("num_experts_per_tok")
        )
        width = config.integer("intermediate_size")
        return Experts(scope / "mlp", self.hidden_size, width, Activation.clamped_gate, routing, bias=True)

    def rename(self, name: str, source: TensorSource) -> Named:
        """The gate's and the up projection's outputs alternate. Floats have a row for each input, unlike blocks."""
        if not (match := _STACK.fullmatch(name)):
            yield from super().rename(name, source)
            return
        prefix, kind, is_bias = match.groups()
        suffix = "bias" if is_bias else "weight"
        for stacked_name, expert in unstack_experts(f"{prefix}.*.stack.{suffix}", source):
            is_transposed = not is_bias and not isinstance(expert, QuantizedSource)
            outputs = expert.transposed() if is_transposed else expert
            parts = kind.split("_")
            for first, part in enumerate(parts):
                rows = outputs.take_rows(range(first, outputs.shape[0], 2)) if len(parts) > 1 else outputs
                yield stacked_name.replace(".stack.", f".{part}_proj."), rows
