"""Each GGUF architecture as the config of one of Sennit's families.

What a file doesn't record is set as llama.cpp sets it, which is right for every published model.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from sennit.checkpoint.gguf import encoders, names
from sennit.checkpoint.gguf.model_keys import SIGMOID, ModelKeys, Settings
from sennit.errors import CheckpointError


@dataclass(frozen=True)
class Architecture:
    settings: Callable[[ModelKeys], Settings]
    layer_names: Mapping[str, str] = field(default_factory=dict)  # where they aren't the usual ones
    interleaves_rotary: bool = False  # the converter put the two channels of each rotated pair side by side
    norms_include_one: bool = False  # the converter added the 1 that the family adds


def _llama(model: ModelKeys) -> Settings:
    if model.keys.integer("expert_count", 0, minimum=0):
        raise CheckpointError(
            f"{model.keys.name} is a llama with experts (Mixtral), which Sennit doesn't support."
        )
    if window := model.keys.integer("attention.sliding_window", 0, minimum=0):
        return model.like_llama("mistral") | {"sliding_window": window}
    return model.like_llama("llama")


def _llama4(model: ModelKeys) -> Settings:
    keys, experts = model.keys, model.experts(SIGMOID)
    settings = model.like_llama("llama4_text") | experts
    chunk = keys.integer("attention.sliding_window", 8192, minimum=0)
    layer_types = model.layer_types(
        "attention.sliding_window_pattern", 4 if chunk else 1, "chunked_attention"
    )
    is_rotated = [int(not chunk or (index + 1) % 4 != 0) for index in range(model.num_layers)]
    if "attention.rope_pattern" in keys:
        is_rotated = model.per_layer("attention.rope_pattern")
        if chunk and "attention.sliding_window_pattern" not in keys:
            layer_types = ["chunked_attention" if rotated else "full_attention" for rotated in is_rotated]
    step = keys.integer("interleave_moe_layer_step", minimum=0)
    return settings | {
        "intermediate_size": model.expert_width(),
        "intermediate_size_mlp": settings["intermediate_size"],
        "moe_layers": list(range(step - 1, model.num_layers, step)) if step else [],
        "attention_chunk_size": chunk or None,
        "layer_types": layer_types,
        "no_rope_layers": is_rotated,
        "attn_temperature_tuning": bool(chunk),
        "use_qk_norm": experts["num_local_experts"] != 128,  # Maverick has none
    }


def _qwen_experts(model: ModelKeys) -> Settings:
    settings, sparse = model.experts(), model.layers_with("ffn_gate_inp.weight")
    return settings | {
        "num_experts": settings["num_local_experts"],
        "moe_intermediate_size": model.expert_width(),
        "norm_topk_prob": model.keys.flag("expert_weights_norm", default=True),
        "mlp_only_layers": sorted(set(range(model.num_layers)).difference(sparse)),
    }


def _qwen3_moe(model: ModelKeys) -> Settings:
    return model.like_llama("qwen3_moe") | _qwen_experts(model)


def _qwen_hybrid(model_type: str, model: ModelKeys) -> Settings:
    keys = model.keys
    heads, width = keys.integer("ssm.time_step_rank"), keys.integer("ssm.inner_size")
    if width % heads:
        raise keys.refuse("ssm.inner_size", f"a multiple of the {heads} heads")
    interval = keys.integer("full_attention_interval", 4)
    settings = model.like_llama(model_type) | {
        "layer_types": model.layer_types("attention.recurrent_layers", interval, "linear_attention"),
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_value_head_dim": width // heads,
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        # Undoing Qwen3.5's order of heads would move columns of a matrix, and so cut its blocks.
        "linear_tiled_value_heads": model_type != "qwen3_next",
    }
    if model_type == "qwen3_5_text":
        return settings
    if model_type != "qwen3_next":
        keys.require("expert_weights_norm", True)
    shared_width = keys.integer("expert_shared_feed_forward_length")
    return settings | _qwen_experts(model) | {"shared_expert_intermediate_size": shared_width}


def _gemma(model: ModelKeys, model_type: str, *, window: int, period: int, largest_layers: int) -> Settings:
    """Only the 27B models scale their queries by another width than a head's."""
    keys, settings = model.keys, model.like_llama(model_type)
    window = keys.integer("attention.sliding_window", window, minimum=0)
    layer_types = model.layer_types("attention.sliding_window_pattern", period, "sliding_attention")
    is_largest = model.num_layers == largest_layers
    return settings | {
        "query_pre_attn_scalar": model.hidden_size // model.num_heads if is_largest else model.head_dim,
        "sliding_window": window or None,
        "layer_types": layer_types if window else ["full_attention"] * model.num_layers,
    }


def _gemma2(model: ModelKeys) -> Settings:
    keys, settings = model.keys, _gemma(model, "gemma2", window=4096, period=2, largest_layers=46)
    keys.require("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    return settings | {
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0) or None,
    }


def _gemma3(model: ModelKeys) -> Settings:
    keys, settings = model.keys, _gemma(model, "gemma3_text", window=0, period=6, largest_layers=62)
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10_000.0)}
    return settings | {
        "rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def _phi2(model: ModelKeys) -> Settings:
    epsilon = model.keys.positive("attention.layer_norm_epsilon")
    has_head_norms = model.has("attn_q_norm.weight")
    return (
        model.common("phi")
        | model.rotated_heads()
        | {"layer_norm_eps": epsilon, "qk_layernorm": has_head_norms}
    )


def _phi3(model: ModelKeys) -> Settings:
    window = model.keys.integer("attention.sliding_window", 0, minimum=0)
    return model.like_llama("phi3") | {"sliding_window": window or None}


def _gpt2(model: ModelKeys) -> Settings:
    settings = model.common("gpt2")
    model.keys.require("attention.value_length", model.head_dim)
    return settings | {
        "head_dim": model.head_dim,
        "n_inner": settings["intermediate_size"],
        "layer_norm_epsilon": model.keys.positive("attention.layer_norm_epsilon"),
    }


def _granite_multipliers(model: ModelKeys) -> Settings:
    """0 means that a multiplier isn't set."""
    keys = model.keys
    return {
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "attention_multiplier": keys.number("attention.scale", 0) or model.head_dim**-0.5,
        "logits_scaling": keys.number("logit_scale", 0) or 1.0,
        "position_embedding_type": "rope" if keys.flag("rope.scaling.finetuned", default=True) else "nope",
    }


def _granite(model: ModelKeys) -> Settings:
    """Also Granite 3, since a Granite 4 without Mamba layers is written under the same names."""
    keys = model.keys
    settings = model.like_llama("granitemoehybrid") | _granite_multipliers(model) | model.experts()
    shared_width = keys.integer("expert_shared_feed_forward_length", 0, minimum=0)
    if not settings["num_local_experts"]:
        shared_width = shared_width or settings["intermediate_size"]
    settings |= {"layer_types": model.layer_types_by_heads(), "shared_intermediate_size": shared_width}
    if "linear_attention" not in settings["layer_types"]:
        keys.skip(*(key for key in keys.unread() if key.startswith("ssm.")))
        return settings
    width = keys.integer("ssm.inner_size")
    if width % model.hidden_size:
        raise keys.refuse("ssm.inner_size", f"a multiple of the hidden size, {model.hidden_size}")
    return settings | {
        "mamba_expand": width // model.hidden_size,
        "mamba_n_heads": keys.integer("ssm.time_step_rank"),
        "mamba_n_groups": keys.integer("ssm.group_count"),
        "mamba_d_state": keys.integer("ssm.state_size"),
        "mamba_d_conv": keys.integer("ssm.conv_kernel"),
        "mamba_proj_bias": model.has("ssm_in.bias"),
        "mamba_conv_bias": model.has("ssm_conv1d.bias"),
    }


def _kimi_linear(model: ModelKeys) -> Settings:
    keys = model.keys
    keys.skip(
        "attention.value_length", "rope.freq_base"
    )  # nothing is rotated, and values come from the latent
    shared_dim = keys.integer("rope.dimension_count")
    return {
        **model.common("kimi_linear"),
        **model.rms(),
        **model.experts(SIGMOID),
        "layer_types": model.layer_types_by_heads(),
        "linear_num_heads": model.num_heads,
        "linear_head_dim": keys.integer("kda.head_dim"),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0, minimum=0) or None,
        "qk_rope_head_dim": shared_dim,
        "qk_nope_head_dim": keys.integer("attention.key_length_mla", minimum=shared_dim + 1) - shared_dim,
        "v_head_dim": keys.integer("attention.value_length_mla"),
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0, minimum=0),
        "moe_intermediate_size": model.expert_width(),
        "n_shared_experts": keys.integer("expert_shared_count"),
        "n_group": keys.integer("expert_group_count", 0, minimum=0) or 1,
        "topk_group": keys.integer("expert_group_used_count", 0, minimum=0) or 1,
        "norm_topk_prob": keys.flag("expert_weights_norm", default=True),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
    }


ARCHITECTURES = {
    "bert": Architecture(encoders.bert, names.ENCODER),
    "gemma2": Architecture(_gemma2, names.GEMMA, norms_include_one=True),
    "gemma3": Architecture(_gemma3, names.GEMMA, norms_include_one=True),
    "gpt2": Architecture(_gpt2, names.GPT2),
    "granite": Architecture(_granite, names.GRANITE, interleaves_rotary=True),
    "granitehybrid": Architecture(_granite, names.GRANITE, interleaves_rotary=True),
    "granitemoe": Architecture(_granite, names.GRANITE, interleaves_rotary=True),
    "kimi-linear": Architecture(_kimi_linear, names.KIMI),
    "llama": Architecture(_llama, interleaves_rotary=True),
    "llama4": Architecture(_llama4, names.LLAMA4),
    "nomic-bert": Architecture(encoders.nomic_bert, names.ENCODER),
    "phi2": Architecture(_phi2),
    "phi3": Architecture(_phi3, {"ffn_up": "mlp.gate_up_proj"}),
    "qwen2": Architecture(lambda model: model.like_llama("qwen2")),
    "qwen3": Architecture(lambda model: model.like_llama("qwen3")),
    "qwen35": Architecture(partial(_qwen_hybrid, "qwen3_5_text"), names.QWEN_HYBRID, norms_include_one=True),
    "qwen35moe": Architecture(
        partial(_qwen_hybrid, "qwen3_5_moe_text"), names.QWEN_HYBRID, norms_include_one=True
    ),
    "qwen3moe": Architecture(_qwen3_moe),
    "qwen3next": Architecture(partial(_qwen_hybrid, "qwen3_next"), names.QWEN_HYBRID, norms_include_one=True),
}
