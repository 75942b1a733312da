"""The keys of a GGUF file's architecture, and the settings that all architectures spell alike."""

from collections.abc import Mapping
from typing import Any

from sennit.checkpoint.gguf.header import Header
from sennit.checkpoint.gguf.rotary import read_rotary
from sennit.checkpoint.gguf.storage import StoredTensor
from sennit.errors import CheckpointError

Settings = dict[str, Any]  # in the spelling of config.json

SOFTMAX, SIGMOID = 1, 2  # values of expert_gating_func
_MAX_LAYERS = 512  # as in llama.cpp
_MAX_HEAD_DIM = 4096  # Kimi's key is its whole latent
_EMBEDDING, _ROUTER = "token_embd.weight", "ffn_gate_inp.weight"


class ModelKeys:
    def __init__(self, header: Header, architecture: str) -> None:
        self.keys = keys = header.metadata.section(architecture)
        self.tensors: Mapping[str, StoredTensor] = header.tensors
        if _EMBEDDING not in self.tensors:
            raise CheckpointError(f"{keys.name} has no tensor {_EMBEDDING}; expected a whole model.")
        # Layers that draft tokens come last, and are counted as blocks.
        self.num_blocks = keys.integer("block_count")
        self.num_layers = self.num_blocks - keys.integer("nextn_predict_layers", 0, minimum=0)
        if not 0 < self.num_layers <= _MAX_LAYERS:
            raise keys.refuse("block_count", f"1 to {_MAX_LAYERS} layers")
        if self.num_layers < self.num_blocks and not self.has("attn_norm.weight"):
            raise CheckpointError(
                f"{keys.name} is a draft head (MTP) without its model. Pass the model's file."
            )
        self.hidden_size = self.size_of(_EMBEDDING, -1, "embedding_length")
        self.num_heads = self.uniform("attention.head_count")
        if not self.num_heads:
            raise keys.refuse("attention.head_count", "a positive integer")
        self.head_dim = self.read_head_dim("attention.key_length", max(self.hidden_size // self.num_heads, 1))

    def read_head_dim(self, key: str, default: int) -> int:
        if (dim := self.keys.integer(key, default)) > _MAX_HEAD_DIM:
            raise self.keys.refuse(key, f"heads of at most {_MAX_HEAD_DIM} channels")
        return dim

    def state_heads(self) -> tuple[int, int]:
        """The number of a recurrent layer's heads, and the channels of each."""
        heads, width = self.keys.integer("ssm.time_step_rank"), self.keys.integer("ssm.inner_size")
        if width % heads:
            raise self.keys.refuse("ssm.inner_size", f"a multiple of the {heads} heads")
        return heads, width // heads

    def size_of(self, tensor: str, axis: int, key: str) -> int:
        """A count that sizes a tensor, checked before anything is built for it."""
        size = self.tensors[tensor].shape[axis]
        if self.uniform(key) != size:
            raise self.keys.refuse(key, f"{size}, as in the tensor {tensor}")
        return size

    def width(self, down_projection: str, key: str) -> int | None:
        """Of the layers that have this tensor, if any has."""
        if layers := self.layers_with(down_projection):
            return self.size_of(f"blk.{layers[0]}.{down_projection}", -1, key)
        return self.uniform(key) or None

    def expert_width(self) -> int | None:
        return self.width("ffn_down_exps.weight", "expert_feed_forward_length")

    def layers_with(self, tensor: str) -> list[int]:
        return [index for index in range(self.num_layers) if f"blk.{index}.{tensor}" in self.tensors]

    def has(self, tensor: str) -> bool:
        return bool(self.layers_with(tensor))

    def per_layer(self, key: str, default: int = 0) -> list[int]:
        """A count or a flag that is given once, or for each layer."""
        if not self.keys.is_list(key):
            return [self.keys.integer(key, default, minimum=0)] * self.num_layers
        values = self.keys.numbers(key, self.num_layers)
        if values is None or values.dtype.kind == "f" or values.min() < 0:
            raise self.keys.refuse(key, "a count for each layer")
        return [int(value) for value in values]

    def uniform(self, key: str, default: int = 0) -> int:
        """A count that is the same in all layers that have it, or 0."""
        counts = set(self.per_layer(key, default)) - {0}
        if len(counts) > 1:
            raise self.keys.refuse(key, "the same count in every layer")
        return max(counts, default=0)

    def layer_types(self, key: str, period: int, other: str) -> list[str]:
        """`key` marks the layers of the `other` kind, or says after how many layers a full one comes."""
        if self.keys.is_list(key):
            return [other if marked else "full_attention" for marked in self.per_layer(key)]
        period = self.keys.integer(key, period, minimum=0)
        is_full = (period and (index + 1) % period == 0 for index in range(self.num_layers))
        return ["full_attention" if full else other for full in is_full]

    def layer_types_by_heads(self, recurrent: str = "linear_attention") -> list[str]:
        """A recurrent layer has no heads of keys and values."""
        heads = self.per_layer("attention.head_count_kv", self.num_heads)
        return ["full_attention" if count else recurrent for count in heads]

    def common(
        self, model_type: str, *, is_causal: bool = True, kv_heads: int = 0, width: int = 0
    ) -> Settings:
        """Unless they are given, all layers must agree on their KV heads and their MLP's width."""
        keys = self.keys
        keys.require("attention.causal", is_causal)
        keys.require("embedding_length_out", self.hidden_size)
        # The first counts a padded vocabulary. The others concern images, or are never read.
        keys.skip("vocab_size", "deepstack_mapping", "n_deepstack_layers")
        keys.skip("use_parallel_residual", "tensor_data_layout")
        return {
            "model_type": model_type,
            "vocab_size": self.tensors[_EMBEDDING].shape[0],
            "hidden_size": self.hidden_size,
            "intermediate_size": width
            or self.uniform("feed_forward_length")
            or self.width("ffn_down.weight", "feed_forward_length"),
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": kv_heads
            or self.uniform("attention.head_count_kv", self.num_heads)
            or self.num_heads,
            "max_position_embeddings": keys.integer("context_length"),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": self.has("attn_output.bias"),
            "mlp_bias": self.has("ffn_down.bias"),
        }

    def rms(self) -> Settings:
        self.keys.skip("attention.layer_norm_epsilon")  # copied from configs that have both
        return {"rms_norm_eps": self.keys.positive("attention.layer_norm_rms_epsilon")}

    def rotated_heads(self) -> Settings:
        self.keys.require("attention.value_length", self.head_dim)
        rope = read_rotary(self.keys, self.tensors, self.head_dim)
        # Both also stand outside the section, where a family's defaults would otherwise take their place.
        return {
            "head_dim": self.head_dim,
            "rope_parameters": rope,
            "partial_rotary_factor": rope.get("partial_rotary_factor", 1.0),
            "original_max_position_embeddings": rope.get("original_max_position_embeddings"),
        }

    def rotated_heads_by_kind(self, *, local_theta: float = 10_000.0) -> Settings:
        """Layers with a window have a base of their own, and no scaling."""
        settings = self.rotated_heads()
        local = {"rope_type": "default", "rope_theta": self.keys.number("rope.freq_base_swa", local_theta)}
        by_kind = {"full_attention": settings["rope_parameters"], "sliding_attention": local}
        return settings | {"rope_parameters": by_kind}

    def like_llama(self, model_type: str) -> Settings:
        return self.common(model_type) | self.rms() | self.rotated_heads()

    def experts(self, gating: int = SOFTMAX) -> Settings:
        self.keys.require("expert_gating_func", 0, gating)
        count, used = self.keys.integer("expert_count", 0, minimum=0), self.uniform("expert_used_count")
        if count or self.has(_ROUTER):
            if not (layers := self.layers_with(_ROUTER)):
                raise self.keys.refuse("expert_count", "0, since no layer has a router")
            self.size_of(f"blk.{layers[0]}.{_ROUTER}", 0, "expert_count")
            if not 0 < used <= count:
                raise self.keys.refuse("expert_used_count", f"1 to {count}")
        return {"num_local_experts": count, "num_experts_per_tok": used}

    def refuse_unread(self) -> None:
        """Any key of the architecture may change the result, so none is passed over."""
        for key, neutral in _NEUTRAL.items():
            if key in self.keys.unread():
                self.keys.require(key, *neutral)
        for key in self.keys.unread():
            raise self.keys.refuse(key, "no such key, since Sennit doesn't apply it to this architecture")


# Values at which a key has no effect, for the architectures that don't read it.
_NEUTRAL: dict[str, tuple[float, ...]] = {
    "attention.sliding_window": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_feed_forward_length": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
}
