"""The Qwen VL models as text. A text token has one position on every axis, which makes their rotary the plain one."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sennit.checkpoint import Config, TensorSource
from sennit.models.names import Named, unstack_experts
from sennit.models.qwen import Qwen2, Qwen3, Qwen3Moe

_QWEN3 = {"max_position_embeddings": 128000, "rope_theta": 500_000.0}


class Qwen2Vl(Qwen2):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen2.defaults,
        "num_key_value_heads": 8,
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }

    def rope(self) -> Config:
        rope = super().rope()
        is_plain = rope.text("rope_type", "type", default="") == "mrope"
        return Config({**rope.raw, "rope_type": "default"}) if is_plain else rope


class Qwen3Vl(Qwen3):
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen3.defaults, **_QWEN3}


class Qwen3VlMoe(Qwen3Moe):
    defaults: ClassVar[Mapping[str, Any]] = {**_QWEN3, "num_key_value_heads": 16, "norm_topk_prob": True}

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.require_settings({"norm_topk_prob": True})

    def rename(self, name: str, source: TensorSource) -> Named:
        """The hub's experts have a row for each input. Like transformers, tell that from the shape."""
        hidden_axis = 1 if name.endswith(".down_proj") else 2
        transposed = len(source.shape) == 3 and source.shape[hidden_axis] != self.hidden_size
        yield from unstack_experts(name, source, transposed=transposed)
