"""Each GGUF architecture as the config of one of Sennit's families.

What a file doesn't record is set as llama.cpp sets it, which is right for every published model.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from sennit.checkpoint.gguf import deepseek, encoders, hybrids, names
from sennit.checkpoint.gguf.gemma4 import gemma4
from sennit.checkpoint.gguf.model_keys import SIGMOID, ModelKeys, Settings
from sennit.checkpoint.gguf.rotary import with_log_multiplier


@dataclass(frozen=True)
class Architecture:
    settings: Callable[[ModelKeys], Settings]
    layer_names: Mapping[str, str] = field(default_factory=dict)  # where they aren't the usual ones
    outer_names: Mapping[str, str] = field(default_factory=dict)  # likewise, outside the layers
    interleaves_rotary: bool = False  # the converter put the two channels of each rotated pair side by side
    norms_include_one: bool = False  # the converter added the 1 that the family adds


def _llama(model: ModelKeys) -> Settings:
    window = model.keys.integer("attention.sliding_window", 0, minimum=0)
    if model.keys.integer("expert_count", 0, minimum=0):
        return model.like_llama("mixtral") | model.experts() | {"sliding_window": window or None}
    return model.like_llama("mistral") | {"sliding_window": window} if window else model.like_llama("llama")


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
    heads, head_dim = model.state_heads()
    interval = keys.integer("full_attention_interval", 4)
    settings = model.like_llama(model_type) | {
        "layer_types": model.layer_types("attention.recurrent_layers", interval, "linear_attention"),
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_value_head_dim": head_dim,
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
    return (
        settings
        | model.rotated_heads_by_kind()
        | {
            "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
        }
    )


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
    keys.skip("rope.freq_base")  # nothing is rotated
    return {
        **model.common("kimi_linear"),
        **model.rms(),
        **deepseek.latent_attention(model),
        **deepseek.grouped_experts(model),
        "layer_types": model.layer_types_by_heads(),
        "linear_num_heads": model.num_heads,
        "linear_head_dim": keys.integer("kda.head_dim"),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
    }


def _gpt_oss(model: ModelKeys) -> Settings:
    keys, settings = model.keys, model.like_llama("gpt_oss") | model.experts()
    # The first files are older than this key.
    settings["rope_parameters"]["truncate"] = keys.flag("rope.scaling.yarn_truncate", default=False)
    return settings | {
        "intermediate_size": model.expert_width(),
        "sliding_window": keys.integer("attention.sliding_window"),
        "layer_types": model.layer_types("attention.sliding_window_pattern", 2, "sliding_attention"),
    }


def _mistral3(model: ModelKeys) -> Settings:
    keys, settings = model.keys, model.like_llama("ministral3")
    rope = with_log_multiplier(keys, settings["rope_parameters"], unit=1)
    rope["llama_4_scaling_beta"] = keys.number("attention.temperature_scale", 0)
    return settings | {"rope_parameters": rope}


def _olmo(model: ModelKeys) -> Settings:
    """OLMo 2 is OLMo 3 without windows."""
    keys = model.keys
    window = keys.integer("attention.sliding_window", 0, minimum=0)
    return {
        **model.common("olmo3"),
        **model.rms(),
        **model.rotated_heads_by_kind(local_theta=keys.number("rope.freq_base", 10_000.0)),
        "sliding_window": window or None,
        "layer_types": model.layer_types(
            "attention.sliding_window_pattern", 4 if window else 1, "sliding_attention"
        ),
    }


def _smollm3(model: ModelKeys) -> Settings:
    is_listed = "attention.rope_pattern" in model.keys
    return model.like_llama("smollm3") | {
        "no_rope_layers": model.per_layer("attention.rope_pattern") if is_listed else None
    }


ARCHITECTURES = {
    "bert": Architecture(encoders.bert, names.ENCODER),
    "deepseek2": Architecture(deepseek.deepseek2, names.DEEPSEEK),
    "gemma2": Architecture(_gemma2, names.GEMMA, norms_include_one=True),
    "gemma3": Architecture(_gemma3, names.GEMMA, norms_include_one=True),
    "gemma4": Architecture(gemma4, names.GEMMA4, names.GEMMA4_OUTER),
    "glm4moe": Architecture(deepseek.glm4_moe, names.DEEPSEEK),
    "gpt-oss": Architecture(_gpt_oss, {"attn_sinks.weight": "self_attn.sinks"}),
    "gpt2": Architecture(_gpt2, names.GPT2),
    "granite": Architecture(_granite, names.GRANITE, interleaves_rotary=True),
    "granitehybrid": Architecture(_granite, names.GRANITE, interleaves_rotary=True),
    "granitemoe": Architecture(_granite, names.GRANITE, interleaves_rotary=True),
    "kimi-linear": Architecture(_kimi_linear, names.KIMI),
    "lfm2": Architecture(hybrids.lfm2, names.LFM, names.LFM_OUTER),
    "lfm2moe": Architecture(hybrids.lfm2_moe, names.LFM, names.LFM_OUTER),
    "lfm3": Architecture(hybrids.lfm3, names.LFM),
    "llama": Architecture(_llama, interleaves_rotary=True),
    "llama4": Architecture(_llama4, names.LLAMA4),
    "mistral3": Architecture(_mistral3, interleaves_rotary=True),
    "nemotron_h": Architecture(hybrids.nemotron_h, names.NEMOTRON_H),
    "nemotron_h_moe": Architecture(hybrids.nemotron_h, names.NEMOTRON_H),
    "nomic-bert": Architecture(encoders.nomic_bert, names.ENCODER),
    "olmo2": Architecture(_olmo, names.GEMMA),
    "phi2": Architecture(_phi2),
    "phi3": Architecture(_phi3, {"ffn_up": "mlp.gate_up_proj"}),
    "qwen2": Architecture(lambda model: model.like_llama("qwen2")),
    "qwen2vl": Architecture(lambda model: model.like_llama("qwen2")),
    "qwen3": Architecture(lambda model: model.like_llama("qwen3")),
    "qwen35": Architecture(partial(_qwen_hybrid, "qwen3_5_text"), names.QWEN_HYBRID, norms_include_one=True),
    "qwen35moe": Architecture(
        partial(_qwen_hybrid, "qwen3_5_moe_text"), names.QWEN_HYBRID, norms_include_one=True
    ),
    "qwen3moe": Architecture(_qwen3_moe),
    "qwen3next": Architecture(partial(_qwen_hybrid, "qwen3_next"), names.QWEN_HYBRID, norms_include_one=True),
    "qwen3vl": Architecture(lambda model: model.like_llama("qwen3")),
    "qwen3vlmoe": Architecture(_qwen3_moe),
    "smollm3": Architecture(_smollm3, interleaves_rotary=True),
}
