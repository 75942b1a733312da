"""The sizes of published models, in the spelling of their own config.json."""

import json
from pathlib import Path

_SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
_SLIDING, _FULL = "sliding_attention", "full_attention"


def shape_config(name):
    return json.loads((_SHAPES / f"{name}.json").read_text())


def _sizes(model_type, vocab, hidden, width, layers, heads, kv_heads, **others):
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **others,
    }


def _yarn(factor, original, mscale):
    return {
        "type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "mscale": mscale,
        "mscale_all_dim": mscale,
    }


def _experts(count, top_k, width, **others):
    return {"n_routed_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": width, **others}


_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}

PUBLISHED = {
    "gemma-4-E2B": {
        "model_type": "gemma4",
        "text_config": shape_config("gemma4-e2b-7-layers")
        | {
            "num_hidden_layers": 35,
            "num_kv_shared_layers": 20,
            "layer_types": ([_SLIDING] * 4 + [_FULL]) * 7,
            "vocab_size": 262144,
            "vocab_size_per_layer_input": 262144,
        },
    },
    "gemma-4-26B-A4B": {
        "model_type": "gemma4",
        "text_config": _sizes(
            "gemma4_text",
            262144,
            2816,
            2112,
            30,
            16,
            8,
            num_global_key_value_heads=2,
            attention_k_eq_v=True,
            hidden_size_per_layer_input=0,
            enable_moe_block=True,
            num_experts=128,
            top_k_experts=8,
            moe_intermediate_size=704,
            use_bidirectional_attention="vision",
        ),
    },
    "gpt-oss-20b": shape_config("gpt-oss-20b-4-layers")
    | {"num_hidden_layers": 24, "layer_types": [_SLIDING, _FULL] * 12, "vocab_size": 201088},
    "LFM2-1.2B": shape_config("lfm2-1.2b-8-layers")
    | {
        "num_hidden_layers": 16,
        "layer_types": None,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "vocab_size": 65536,
    },
    "LFM2-8B-A1B": _sizes(
        "lfm2_moe",
        65536,
        2048,
        7168,
        24,
        32,
        8,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=1792,
        layer_types=[_FULL if index in (2, 6, 10, 14, 18, 21) else "conv" for index in range(24)],
    ),
    "LFM3": _sizes("lfm3", 128000, 2048, 7680, 24, 16, 4),  # transformers' defaults
    "Nemotron-3-Nano-30B-A3B": _sizes(
        "nemotron_h",
        131072,
        2688,
        1856,
        52,
        32,
        2,
        hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
        mamba_num_heads=64,
        **_experts(128, 6, 1856, moe_shared_expert_intermediate_size=3712),
    ),
    "Nemotron-H-56B": _sizes(
        "nemotron_h",
        131072,
        8192,
        32768,
        118,
        64,
        8,
        hybrid_override_pattern="M-M-M-" + "M*-M-M-M-M-" * 10 + "M-",
        mamba_num_heads=256,
        attention_head_dim=128,
        ssm_state_size=256,
    ),
    "DeepSeek-V2-Lite": _sizes(
        "deepseek_v2",
        102400,
        2048,
        10944,
        27,
        16,
        16,
        **_LATENT,
        q_lora_rank=None,
        first_k_dense_replace=1,
        **_experts(64, 6, 1408, scoring_func="softmax", topk_method="greedy"),
        max_position_embeddings=163840,
        rope_scaling=_yarn(40, 4096, 0.707),
    ),
    "DeepSeek-V3.1": _sizes(
        "deepseek_v3",
        129280,
        7168,
        18432,
        61,
        128,
        128,
        **_LATENT,
        **_experts(256, 8, 2048, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1),
        max_position_embeddings=163840,
        rope_scaling=_yarn(40, 4096, 1.0),
    ),
    "GLM-4.5-Air": _sizes(
        "glm4_moe",
        151552,
        4096,
        10944,
        46,
        96,
        8,
        head_dim=128,
        attention_bias=True,
        **_experts(128, 8, 1408),
    ),
    "GLM-4.7-Flash": _sizes(
        "glm4_moe_lite",
        154880,
        2048,
        10240,
        47,
        20,
        20,
        **_LATENT | {"qk_nope_head_dim": 192, "v_head_dim": 256},
        **_experts(64, 4, 1536),
    ),
    "Devstral-Small-2": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "text_config": _sizes(
            "ministral3",
            131072,
            5120,
            32768,
            40,
            32,
            8,
            max_position_embeddings=393216,
            rope_parameters=_yarn(48.0, 8192, 1.0) | {"rope_theta": 1e8, "llama_4_scaling_beta": 0.1},
        ),
    },
    "Qwen2.5-VL-7B": _sizes(
        "qwen2_5_vl",
        152064,
        3584,
        18944,
        28,
        28,
        4,
        rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]},
    ),
    "Qwen3-VL-30B-A3B": {
        "model_type": "qwen3_vl_moe",
        "text_config": _sizes(
            "qwen3_vl_moe_text",
            151936,
            2048,
            6144,
            48,
            32,
            4,
            head_dim=128,
            num_experts=128,
            num_experts_per_tok=8,
            moe_intermediate_size=768,
        ),
    },
    "Mixtral-8x7B": _sizes("mixtral", 32000, 4096, 14336, 32, 32, 8),
    "granite-3.1-3b-a800m": _sizes(
        "granitemoe",
        49155,
        1536,
        512,
        32,
        24,
        8,
        num_local_experts=40,
        num_experts_per_tok=8,
        tie_word_embeddings=True,
    ),
    "Olmo-3-7B": _sizes(
        "olmo3",
        100278,
        4096,
        11008,
        32,
        32,
        32,
        max_position_embeddings=65536,
        rope_scaling={"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192},
    ),
    "SmolLM3-3B": _sizes("smollm3", 128256, 2048, 11008, 36, 16, 4),
}
