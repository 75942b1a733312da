"""The settings of a Gemma 4 file, whose counts vary by layer."""

from sennit.checkpoint.gguf.model_keys import ModelKeys, Settings

_INPUT_TABLE = "per_layer_token_embd.weight"


def gemma4(model: ModelKeys) -> Settings:
    keys = model.keys
    kinds = model.layer_types("attention.sliding_window_pattern", 6, "sliding_attention")
    if kinds[-1] != "full_attention":
        raise keys.refuse("attention.sliding_window_pattern", "a last layer without a window")
    local_dim = model.read_head_dim("attention.key_length_swa", model.head_dim)
    keys.require("attention.value_length_swa", local_dim)
    keys.require("rope.dimension_count_swa", local_dim)
    dims = {"full_attention": model.head_dim, "sliding_attention": local_dim}
    kv_heads = model.per_layer("attention.head_count_kv", model.num_heads)
    widths = model.per_layer("feed_forward_length")
    num_shared = keys.integer("attention.shared_kv_layers", 0, minimum=0)
    storing = set(range(model.num_layers - num_shared))
    experts = model.experts()
    return {
        **model.common("gemma4_text", kv_heads=kv_heads[0], width=widths[0]),
        **model.rms(),
        **model.rotated_heads_by_kind(),
        **_layer_inputs(model),
        "layer_types": kinds,
        "per_layer_config": {
            str(index): {"head_dim": dims[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
        },
        "sliding_window": keys.integer("attention.sliding_window"),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
        "num_kv_shared_layers": num_shared,
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "attention_k_eq_v": bool(
            storing.difference(model.layers_with("attn_v.weight"), model.layers_with("attn_qkv.weight"))
        ),
        "enable_moe_block": bool(experts["num_local_experts"]),
        "num_experts": experts["num_local_experts"],
        "top_k_experts": experts["num_experts_per_tok"],
        "moe_intermediate_size": model.expert_width(),
    }


def _layer_inputs(model: ModelKeys) -> Settings:
    key = "embedding_length_per_layer_input"
    if _INPUT_TABLE not in model.tensors:
        model.keys.require(key, 0)
        return {"hidden_size_per_layer_input": 0}
    shape = model.tensors[_INPUT_TABLE].shape
    if (width := model.keys.integer(key)) * model.num_layers != shape[-1]:
        raise model.keys.refuse(key, f"each layer's share of the {shape[-1]} columns of {_INPUT_TABLE}")
    return {"hidden_size_per_layer_input": width, "vocab_size_per_layer_input": shape[0]}
