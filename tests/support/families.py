"""The tiny models. An entry here joins the comparison with transformers and the exactness test.

An entry holds arguments for `AutoConfig.for_model`, laid over `COMMON`. Its sizes should be awkward: no
multiples of a vector or a tile, and windows well under `COMPARED_TOKENS`.
"""

from tests.support.tokenizer import BOS, EOS

VOCAB_SIZE = 301  # the tokenizer has fewer, as with padded vocabularies
COMPARED_TOKENS = 150

COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 109,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}

_QWEN_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 21,
    "linear_conv_kernel_dim": 4,
}
_QWEN_EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 19,
    "shared_expert_intermediate_size": 23,
}
_KIMI = {
    "model_type": "kimi_linear",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 37,
    "qk_nope_head_dim": 11,
    "qk_rope_head_dim": 6,
    "v_head_dim": 9,
    "linear_num_heads": 3,
    "linear_head_dim": 19,
    "num_local_experts": 9,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 19,
}
_GRANITE_HYBRID = {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_n_heads": 12,
    "mamba_n_groups": 2,
    "mamba_d_state": 11,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 53,
    "embedding_multiplier": 2.5,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "head_dim": 12,
    "global_head_dim": 40,
    "sliding_window": 41,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": True,
}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
_DEEPSEEK = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 37,
    "qk_nope_head_dim": 11,
    "qk_rope_head_dim": 6,
    "v_head_dim": 9,
    "q_lora_rank": 17,
    "first_k_dense_replace": 1,
    "n_routed_experts": 9,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 19,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
_LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_NEMOTRON = {
    "model_type": "nemotron_h",
    "num_hidden_layers": 4,
    "head_dim": 20,
    "mamba_num_heads": 6,
    "mamba_head_dim": 13,
    "n_groups": 2,
    "ssm_state_size": 11,
    "chunk_size": 32,
}

FAMILIES = {
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        **_QWEN_HYBRID,
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe_text",
        **_QWEN_HYBRID,
        **_QWEN_EXPERTS,
        "linear_value_head_dim": 64,
    },
    "qwen3_next": {
        "model_type": "qwen3_next",
        **_QWEN_HYBRID,
        **_QWEN_EXPERTS,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
        "linear_conv_kernel_dim": 3,
    },
    "kimi_linear": _KIMI,
    "kimi_linear-grouped": {
        **_KIMI,
        "q_lora_rank": 17,
        "n_group": 3,
        "topk_group": 2,
        "n_shared_experts": 2,
        "attention_bias": True,
    },
    "granite_hybrid": {
        **_GRANITE_HYBRID,
        "num_local_experts": 0,
        "mamba_n_groups": 1,
        "tie_word_embeddings": True,
    },
    "granite_hybrid-moe": {
        **_GRANITE_HYBRID,
        "num_local_experts": 5,
        "position_embedding_type": "rope",
        "mamba_proj_bias": True,
        "time_step_limit": (0.3, 2.0),
    },
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 37,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "hidden_size": 64, "num_attention_heads": 4, "head_dim": 32},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 19,
        "mlp_only_layers": [0],
    },
    "mistral": {"model_type": "mistral", "head_dim": None, "sliding_window": 45},
    "gemma2": {
        "model_type": "gemma2",
        "head_dim": 20,
        "sliding_window": 33,
        "query_pre_attn_scalar": 17,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 4.0,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "head_dim": 24,
        "sliding_window": 40,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 17,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": True,
    },
    "llama4": {
        "model_type": "llama4_text",
        "head_dim": 20,
        "attention_chunk_size": 44,
        "no_rope_layer_interval": 2,
        "floor_scale": 29,
        "interleave_moe_layer_step": 2,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 23,
        "intermediate_size_mlp": 51,
    },
    "granite": {
        "model_type": "granite",
        "embedding_multiplier": 2.5,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "phi2": {
        "model_type": "phi",
        "hidden_size": 160,
        "num_attention_heads": 2,
        "partial_rotary_factor": 0.4,
        "qk_layernorm": True,
    },
    "phi3": {
        "model_type": "phi3",
        "sliding_window": 70,
        "max_position_embeddings": 8192,
        "original_max_position_embeddings": 2048,
        "rope_scaling": {
            "rope_type": "longrope",
            "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
            "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
        },
    },
    "gpt2": {
        "model_type": "gpt2",
        "num_key_value_heads": None,
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": True,
    },
    "llama": {"model_type": "llama"},
    "llama-biased": {
        "model_type": "llama",
        "head_dim": 40,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    },
    "gemma4": {
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 13,
    },
    "lfm3": {
        "model_type": "lfm3",
        "num_hidden_layers": 3,
        "layer_types": ["conv", "sliding_attention", "full_attention"],
        "head_dim": 20,
        "sliding_window": 39,
    },
}
# The quick tests only compare these with transformers. The slow ones treat them like the others.
SLOW_FAMILIES = {
    "gemma4-moe": {
        **_GEMMA4,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 3,
        "moe_intermediate_size": 19,
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        "head_dim": 20,
        "sliding_window": 35,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "intermediate_size": 23,
        "rope_parameters": {**_YARN, "truncate": False},
    },
    "lfm2": {"model_type": "lfm2", **_LFM, "block_multiple_of": 7, "conv_bias": True},
    "lfm2_moe": {
        "model_type": "lfm2_moe",
        **_LFM,
        "num_dense_layers": 1,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 19,
        "tie_word_embeddings": True,
    },
    "nemotron_h": {**_NEMOTRON, "hybrid_override_pattern": "M*-M", "mlp_bias": True},
    "nemotron_h-moe": {
        **_NEMOTRON,
        "hybrid_override_pattern": "ME*E",
        "n_routed_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 19,
        "moe_shared_expert_intermediate_size": 23,
        "moe_latent_size": 29,
        "routed_scaling_factor": 1.7,
    },
    "deepseek_v2": {
        "model_type": "deepseek_v2",
        **_DEEPSEEK,
        "q_lora_rank": None,
        "qk_nope_head_dim": 10,  # even, since transformers rotates it as complex numbers
        "kv_lora_rank": 38,
        "topk_method": "group_limited_greedy",
        "rope_parameters": {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek_v3": {
        "model_type": "deepseek_v3",
        **_DEEPSEEK,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm4_moe_lite": {"model_type": "glm4_moe_lite", **_DEEPSEEK, "n_group": 1, "topk_group": 1},
    "glm4_moe": {
        "model_type": "glm4_moe",
        "head_dim": 20,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 9,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 19,
    },
    "ministral3": {
        "model_type": "ministral3",
        "head_dim": 20,
        "rope_parameters": {
            **_YARN,
            "factor": 64.0,
            "original_max_position_embeddings": 32,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 5, "intermediate_size": 23},
    "granitemoe": {
        "model_type": "granitemoe",
        "num_local_experts": 5,
        "intermediate_size": 23,
        "residual_multiplier": 0.6,
    },
    "olmo3": {
        "model_type": "olmo3",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 43,
        "rope_scaling": _YARN,
    },
    "smollm3": {
        "model_type": "smollm3",
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 37,
    },
}
FAMILIES |= SLOW_FAMILIES
# Those with a state that drafts and snapshots have to look after.
RECURRENT = [
    name
    for name, config in FAMILIES.items()
    if {"linear_attention", "conv"} & set(config.get("layer_types", ()))
    or "hybrid_override_pattern" in config
]
