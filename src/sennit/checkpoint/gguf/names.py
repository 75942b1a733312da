"""transformers' names for GGUF's tensors. A name keeps its `.weight` or `.bias`, unless it is listed with it."""

OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "position_embd": "model.embed_positions",
    "output_norm": "model.norm",
    "output": "lm_head",
    "token_types": "model.embed_types",
    "token_embd_norm": "model.embed_norm",
    "cls": "model.pooler.dense",
    "cls.output.weight": "model.classifier.weight",
    "cls.output.bias": "model.classifier.bias",
}
# What a block that drafts tokens has beside a usual one's tensors. Its copies of the model's tables aren't used.
AROUND_MTP = {
    "nextn.eh_proj.weight": "mtp.fc.weight",
    "nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "mtp.norm.weight",
}


def _feed_forward_names(dense: str, sparse: str, shared: str) -> dict[str, str]:
    """Where a family keeps its MLP, its experts and its shared expert. `*` stands for all experts, stacked."""
    names = {"ffn_gate_inp": f"{sparse}.gate", "ffn_gate_up_exps": f"{sparse}.experts.*.gate_up_proj"}
    for part in ("gate", "up", "down"):
        names[f"ffn_{part}"] = f"{dense}.{part}_proj"
        names[f"ffn_{part}_exps"] = f"{sparse}.experts.*.{part}_proj"
        names[f"ffn_{part}_shexp"] = f"{shared}.{part}_proj"
    return names


USUAL = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    **_feed_forward_names("mlp", "mlp", "mlp.shared_expert"),
}
LLAMA4 = _feed_forward_names("feed_forward", "feed_forward", "feed_forward.shared_expert")
ENCODER = {"attn_output_norm": "post_attention_layernorm", "layer_output_norm": "post_mlp_layernorm"}
GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
GPT2 = {f"attn_{part}": f"attn.{part[0]}_proj" for part in ("q", "k", "v", "output")}
QWEN_HYBRID = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}


def _mamba_names(layer: str) -> dict[str, str]:
    parts = {
        "in": "in_proj",
        "conv1d": "conv1d",
        "norm": "norm",
        "out": "out_proj",
        "a": "A_log",
        "d": "D",
        "dt.bias": "dt_bias",
    }
    return {f"ssm_{part}": f"{layer}.{name}" for part, name in parts.items()}


GRANITE = _feed_forward_names("shared_mlp", "block_sparse_moe", "shared_mlp") | _mamba_names("mamba")
NEMOTRON_H = {
    **_feed_forward_names("mixer", "mixer", "mixer.shared_experts"),
    **_mamba_names("mixer"),
    **{f"attn_{part}": f"mixer.{part[0]}_proj" for part in ("q", "k", "v", "output")},
    "attn_norm": "norm",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
DEEPSEEK = {
    **_feed_forward_names("mlp", "mlp", "mlp.shared_experts"),
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b")},
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}
KIMI = {
    **DEEPSEEK,
    **{f"ssm_conv1d_{part}": f"self_attn.{part}_conv1d" for part in "qkv"},
    **{f"ssm_{part}": f"self_attn.{part}_proj" for part in ("f_a", "f_b", "g_a", "g_b")},
    "ssm_beta": "self_attn.b_proj",
    "ssm_norm": "self_attn.o_norm",
    "ssm_a": "self_attn.A_log",
    "ssm_dt.bias": "self_attn.dt_bias",
}
GEMMA4 = {
    **GEMMA,
    **{f"ffn_{part}_exps": f"experts.*.{part}_proj" for part in ("gate", "up", "down", "gate_up")},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
GEMMA4_OUTER = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
LFM = {
    **_feed_forward_names("feed_forward", "feed_forward", "feed_forward.shared_experts"),
    "shortconv": "conv",
    "attn_norm": "operator_norm",
    "attn_gate": "self_attn.gate_proj",
    "post_attention_norm": "post_operator_norm",
    "ffn_norm": "ffn_norm",
    "post_ffw_norm": "post_ffn_norm",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
LFM_OUTER = {"token_embd_norm": "model.norm"}
