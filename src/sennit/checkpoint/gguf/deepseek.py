"""The settings of DeepSeek's files, and of those that have its latent attention or its routing."""

from sennit.checkpoint.gguf.model_keys import SIGMOID, SOFTMAX, ModelKeys, Settings
from sennit.checkpoint.gguf.rotary import read_rotary, with_log_multiplier


def latent_attention(model: ModelKeys) -> Settings:
    """Older files have no `_mla` keys, and give a head's sizes in place of the latent's."""
    keys = model.keys
    keys.skip("attention.value_length")
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    rope_dim = model.read_head_dim("rope.dimension_count", model.head_dim)
    return {
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0, minimum=0) or None,
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": keys.integer(f"attention.key_length{suffix}", minimum=rope_dim + 1) - rope_dim,
        "v_head_dim": keys.integer(f"attention.value_length{suffix}"),
    }


def grouped_experts(model: ModelKeys, gating: int = SIGMOID, *, renormalize: bool = True) -> Settings:
    """`renormalize` is what a file means by leaving that key out."""
    keys = model.keys
    return model.experts(gating) | {
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0, minimum=0),
        "moe_intermediate_size": model.expert_width(),
        "n_shared_experts": keys.integer("expert_shared_count", 0, minimum=0),
        "n_group": keys.integer("expert_group_count", 0, minimum=0) or 1,
        "topk_group": keys.integer("expert_group_used_count", 0, minimum=0) or 1,
        "norm_topk_prob": keys.flag("expert_weights_norm", default=renormalize),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
    }


def deepseek2(model: ModelKeys) -> Settings:
    """V2, V3 and GLM-4.7-Flash. Not all name their gating, but only those with a sigmoid have a bias."""
    is_v3, latent = model.has("exp_probs_b.bias"), latent_attention(model)
    rope = read_rotary(model.keys, model.tensors, latent["qk_rope_head_dim"])
    return {
        **model.common("deepseek_v3" if is_v3 else "deepseek_v2"),
        **model.rms(),
        **latent,
        **grouped_experts(model, SIGMOID if is_v3 else SOFTMAX, renormalize=False),
        "topk_method": "noaux_tc" if is_v3 else "group_limited_greedy",
        "rope_parameters": with_log_multiplier(model.keys, rope, unit=0.1),
    }


def glm4_moe(model: ModelKeys) -> Settings:
    return {
        **model.like_llama("glm4_moe"),
        **grouped_experts(model, renormalize=False),
        "attention_bias": model.has("attn_q.bias") or model.has("attn_qkv.bias"),
        "use_qk_norm": model.has("attn_q_norm.weight"),
    }
