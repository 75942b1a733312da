"""Families as they are published: at their sizes, in wrappers, in blocks, and with the settings that vary."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from sennit.checkpoint import Config
from sennit.info import describe
from sennit.load.loader import design
from sennit.options import EngineOptions
from tests.models.published import PUBLISHED
from tests.models.test_hybrids import unread
from tests.support.checkpoints import copy_checkpoint, edit_json, edit_weights, random_model, reference, save
from tests.support.errors import refused
from tests.support.logprobs import assert_matches_transformers, random_tokens, reference_score, score
from tests.support.wrappers import WRAPPERS, random_wrapper, with_transposed_experts


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_declares_the_tensors_of_transformers_model(name):
    config = AutoConfig.for_model(**copy.deepcopy(PUBLISHED[name]))
    auto = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    with torch.device("meta"):
        tensors = auto.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    blueprint = design(Config(PUBLISHED[name]), unread(tensors), EngineOptions.parse())
    blueprint.weights.check(blueprint.tensors)
    used = [
        tensor.numel()
        for key, tensor in tensors.items()
        if not {"visual", "vision_tower", "multi_modal_projector"} & set(key.split("."))
    ]
    assert blueprint.weights.num_parameters == sum(used)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_multimodal_checkpoint_runs_as_its_text_model(tmp_path, open_llm, name):
    model, tokens = random_wrapper(name), random_tokens(40)
    assert_matches_transformers(save(model, tmp_path), model)
    live = open_llm(tmp_path, load_format="dummy")
    live.load_weights(model.state_dict())
    assert score(live, tokens).tobytes() == score(open_llm(tmp_path), tokens).tobytes()


def test_experts_with_a_row_for_each_input_are_read(tmp_path):
    model = random_wrapper("qwen3_vl_moe")
    edit_weights(save(model, tmp_path), with_transposed_experts)
    assert_matches_transformers(tmp_path, model)


def test_a_wrapper_around_an_unknown_text_model_is_refused(tmp_path, open_llm):
    edit_json(
        copy_checkpoint(tmp_path) / "config.json",
        model_type="mistral3",
        text_config={"model_type": "mistral9"},
    )
    with refused("model_type. is 'mistral9'"):
        open_llm(tmp_path)


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path, open_llm):
    model, packed = random_model("gpt_oss", hidden_size=96, intermediate_size=64), {}
    for name, stack in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            count, inputs, outputs = stack.shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save(model, tmp_path)
    edit_weights(
        tmp_path,
        lambda stored: {name: stored[name] for name in stored if f"{name}_blocks" not in packed} | packed,
    )
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    llm, tokens = open_llm(tmp_path, dtype="float32"), random_tokens(60)
    assert describe(tmp_path)["quantization"] == "MXFP4"
    # Blocks multiply inputs of 8 bits. The median, since that rounding may send a token to another expert.
    assert np.median(np.abs(score(llm, tokens) - reference_score(model, tokens))) < 0.02


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_a_stored_layer_that_drafts_is_passed_over(tmp_path, family):
    def with_draft_layer(tensors):
        return tensors | {name.replace(".layers.1.", ".layers.2."): tensors[name].clone() for name in tensors}

    edit_weights(copy_checkpoint(tmp_path, family), with_draft_layer)
    assert_matches_transformers(tmp_path, reference(family))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma4", {"attention_bias": True, "attention_k_eq_v": True, "final_logit_softcapping": None}),
        ("gemma4-moe", {"hidden_size_per_layer_input": 9, "vocab_size_per_layer_input": 320}),
        ("gemma4-moe", {"model_type": "gemma4_unified_text", "enable_moe_block": False}),
        ("gpt_oss", {"attention_bias": False, "layer_types": ["full_attention", "sliding_attention"]}),
        ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_L_cache": 2, "norm_eps": 0.1}),
        ("lfm2", {"block_ffn_dim_multiplier": 1.3}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.4}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False, "conv_bias": True}),
        ("lfm3", {"attention_bias": True}),
        ("nemotron_h", {"use_bias": True, "use_conv_bias": False, "time_step_limit": (0.3, 2.0)}),
        ("nemotron_h", {"time_step_min": 0.9, "time_step_max": 0.95, "layer_norm_epsilon": 0.1}),
        ("nemotron_h-moe", {"moe_latent_size": None, "mlp_bias": True, "norm_topk_prob": False}),
        ("nemotron_h-moe", {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "mlp_bias": True}),
        (
            "deepseek_v2",
            {"topk_method": "greedy", "q_lora_rank": 17, "mlp_bias": True, "attention_bias": True},
        ),
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "rms_norm_eps": 0.1}),
        ("deepseek_v3", {"rope_parameters": {"rope_type": "default"}, "n_shared_experts": 2}),
        ("glm4_moe", {"use_qk_norm": False, "attention_bias": False, "n_group": 3, "topk_group": 1}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"], "rms_norm_eps": 0.1}),
        ("ministral3", {"sliding_window": 21}),
        ("mixtral", {"sliding_window": 21, "head_dim": 20}),
        ("granitemoe", {"attention_bias": True, "logits_scaling": 1.5, "attention_multiplier": 0.2}),
        ("olmo3", {"attention_bias": True}),
        ("smollm3", {"no_rope_layers": [0, 1], "attention_bias": True, "mlp_bias": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_settings_mean_what_they_do_in_transformers(tmp_path, family, settings):
    model = random_model(family, **settings)
    assert_matches_transformers(save(model, tmp_path), model)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit is 5.0"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek_v2", {"topk_method": "gready"}, "topk_method is 'gready'"),
        (
            "nemotron_h",
            {"layers_block_type": None, "hybrid_override_pattern": "MX"},
            "hybrid_override_pattern is 'MX'",
        ),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "layer_types is"),
    ],
)
def test_what_is_not_computed_is_refused(tmp_path, open_llm, family, settings, cause):
    edit_json(copy_checkpoint(tmp_path, family) / "config.json", **settings)
    with refused(cause):
        open_llm(tmp_path)
