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
}
