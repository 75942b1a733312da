"""Tiny multimodal models, whose text models Sennit runs."""

import copy

from tests.support.checkpoints import randomize
from tests.support.families import COMMON, FAMILIES

_PIXTRAL = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 72}
_QWEN = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e5, "mrope_section": [2, 2, 2]}}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 19}

# The wrapper's type, its text config and its vision config.
WRAPPERS = {
    "mistral3": ("mistral3", FAMILIES["mistral"] | {"sliding_window": None}, _PIXTRAL),
    "mistral3-ministral3": ("mistral3", FAMILIES["ministral3"], _PIXTRAL),
    "gemma4-wrapped": ("gemma4", FAMILIES["gemma4"] | {"pad_token_id": 0}, None),
    "qwen2_vl": ("qwen2_vl", _QWEN, {"depth": 1, "embed_dim": 8, "hidden_size": 72, "num_heads": 2}),
    "qwen2_5_vl": ("qwen2_5_vl", _QWEN, _QWEN_VISION),
    "qwen3_vl": ("qwen3_vl", _QWEN | {"head_dim": 12}, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": ("qwen3_vl_moe", _QWEN | _QWEN_EXPERTS, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
}


def random_wrapper(name):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    torch.manual_seed(0)
    kind, text, vision = copy.deepcopy(WRAPPERS[name])
    text = COMMON | text
    config = AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, tie_word_embeddings=text["tie_word_embeddings"]
    )
    return randomize(
        AutoModelForImageTextToText.from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    )


def with_transposed_experts(tensors):
    """As Qwen3-VL is published."""
    return {
        name: tensor.mT.contiguous() if ".experts." in name else tensor for name, tensor in tensors.items()
    }
