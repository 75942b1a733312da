"""The settings of LFM's and Nemotron-H's files."""

from sennit.checkpoint.gguf.deepseek import grouped_experts
from sennit.checkpoint.gguf.model_keys import ModelKeys, Settings


def _convolutions(model: ModelKeys) -> Settings:
    return {
        "layer_types": model.layer_types_by_heads("conv"),
        "conv_L_cache": model.keys.integer("shortconv.l_cache"),
        "conv_bias": model.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,  # the converter has done so
    }


def lfm2(model: ModelKeys) -> Settings:
    return model.like_llama("lfm2") | _convolutions(model)


def lfm2_moe(model: ModelKeys) -> Settings:
    settings = model.like_llama("lfm2_moe") | _convolutions(model) | grouped_experts(model)
    model.keys.require("expert_shared_count", 0)
    return settings | {
        "num_dense_layers": settings["first_k_dense_replace"],
        "use_expert_bias": model.has("exp_probs_b.bias"),
    }


def lfm3(model: ModelKeys) -> Settings:
    settings = model.common("lfm3") | model.rms() | model.rotated_heads_by_kind() | _convolutions(model)
    windows = zip(settings["layer_types"], model.per_layer("attention.sliding_window_pattern"), strict=True)
    return settings | {
        "layer_types": ["sliding_attention" if is_local else kind for kind, is_local in windows],
        "sliding_window": model.keys.integer("attention.sliding_window"),
        "use_attention_gate": model.has("attn_gate.weight"),
        "use_sandwich_norm": model.has("post_ffw_norm.weight"),
    }


def nemotron_h(model: ModelKeys) -> Settings:
    keys = model.keys
    keys.skip("rope.dimension_count", "rope.freq_base", "rope.scaling.finetuned")  # nothing is rotated
    keys.require("attention.value_length", model.head_dim)
    marks = {"ssm_in.weight": "M", "attn_output.weight": "*", "ffn_gate_inp.weight": "E"}
    letters = {index: letter for tensor, letter in marks.items() for index in model.layers_with(tensor)}
    heads, head_dim = model.state_heads()
    epsilon = keys.number("attention.layer_norm_epsilon", None)
    return {
        **model.common("nemotron_h"),
        **grouped_experts(model, renormalize=False),
        "hybrid_override_pattern": "".join(letters.get(index, "-") for index in range(model.num_layers)),
        "head_dim": model.head_dim,
        "layer_norm_epsilon": keys.number("attention.layer_norm_rms_epsilon", epsilon),
        "mamba_num_heads": heads,
        "mamba_head_dim": head_dim,
        "n_groups": keys.integer("ssm.group_count"),
        "ssm_state_size": keys.integer("ssm.state_size"),
        "conv_kernel": keys.integer("ssm.conv_kernel"),
        "use_bias": model.has("ssm_in.bias"),
        "use_conv_bias": model.has("ssm_conv1d.bias"),
        "mlp_bias": model.has("ffn_down.bias") or model.has("ffn_down_shexp.bias"),
        "moe_shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length", None),
        "moe_latent_size": keys.integer("moe_latent_size", 0, minimum=0) or None,
    }
