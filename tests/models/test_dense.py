"""The dense families as they are published: trained, wrapped, and in the config spellings of their day."""

from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from sennit import SamplingParams
from sennit.checkpoint import Checkpoint
from tests.support.checkpoints import copy_checkpoint, edit_json, random_model, reference, save
from tests.support.families import COMMON, COMPARED_TOKENS, FAMILIES
from tests.support.logprobs import (
    TOLERANCE,
    assert_matches_transformers,
    random_tokens,
    reference_score,
    score,
)

GPT2 = "openai-community/gpt2"
VISION = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def load(folder, loader=AutoModelForCausalLM):
    return loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def test_trained_gpt2_gives_the_logprobs_and_the_text_of_transformers(open_llm, record_property):
    folder = Checkpoint.open(GPT2).folder
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    llm = open_llm(GPT2, dtype="float32", threads=None)
    tokens = tokenizer.encode(Path(__file__).with_name("prose.txt").read_text())[:257]
    error = np.abs(score(llm, tokens) - reference_score(model, tokens)).max()
    record_property("largest_error", float(error))
    assert error <= TOLERANCE

    prompt = "The café by the river opens at"
    [output] = llm.generate([prompt], SamplingParams(max_tokens=16, temperature=0))
    [expected] = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=16, do_sample=False)
    assert prompt + output.outputs[0].text == tokenizer.decode(expected)


@pytest.mark.parametrize(
    ("family", "vision", "spellings"),
    [
        ("gemma3", {"image_size": 32, "patch_size": 2}, {"rope_theta": 3e5, "rope_local_base_freq": 900.0}),
        (
            "llama4",
            {"image_size": 28, "vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8},
            {
                "no_rope_layers": [],
                "rope_theta": 3e5,
                "rope_scaling": {
                    "rope_type": "llama3",
                    "factor": 16.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 1.0,
                    "original_max_position_embeddings": 64,
                },
            },
        ),
    ],
    ids=["gemma3", "llama4"],
)
def test_a_multimodal_checkpoint_runs_as_its_text_model(tmp_path, family, vision, spellings):
    text, language = COMMON | FAMILIES[family] | spellings, random_model(family, **spellings)
    config = AutoConfig.for_model(family, text_config=language.config, vision_config=VISION | vision)
    wrapper = AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    decoder = wrapper.get_decoder()
    getattr(decoder, "model", decoder).load_state_dict(language.model.state_dict())
    wrapper.get_output_embeddings().load_state_dict(language.lm_head.state_dict())
    assert_matches_transformers(save(wrapper, tmp_path), language)

    del text["tie_word_embeddings"]  # the published files leave out what is default
    edit_json(tmp_path / "config.json", "tie_word_embeddings", text_config=text)
    assert_matches_transformers(tmp_path, load(tmp_path, AutoModelForImageTextToText))
    if family == "llama4":  # as first released, which transformers no longer reads
        edit_json(tmp_path / "config.json", text_config=text | {"attn_temperature_tuning": 4})
        assert_matches_transformers(tmp_path, language)


@pytest.mark.parametrize("spelling", ["longrope", "su"])
def test_max_model_len_picks_the_longrope_factors(tmp_path, open_llm, spelling):
    original = 100
    model = random_model("phi3", original_max_position_embeddings=original)
    scaling = {"type": spelling, **FAMILIES["phi3"]["rope_scaling"]}
    del scaling["rope_type"]
    edit_json(save(model, tmp_path) / "config.json", "rope_parameters", rope_scaling=scaling)
    short, long = (open_llm(tmp_path, dtype="float32", max_model_len=length) for length in (None, 200))
    assert short.max_model_len == original
    tokens = random_tokens(COMPARED_TOKENS)
    start = tokens[: original - 1]
    # transformers picks by the length of its input instead.
    short_scores, long_scores = reference_score(model, start), reference_score(model, tokens)
    assert np.abs(short_scores - long_scores[: len(short_scores)]).max() > 100 * TOLERANCE
    np.testing.assert_allclose(score(short, start), short_scores, rtol=0, atol=TOLERANCE)
    np.testing.assert_allclose(score(long, tokens), long_scores, rtol=0, atol=TOLERANCE)
    np.testing.assert_array_equal(score(long, start), score(long, tokens)[: len(short_scores)])


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "granite", "phi3"])
def test_a_null_or_absent_head_dim_is_hidden_size_over_heads(tmp_path, family):
    path = copy_checkpoint(tmp_path, family) / "config.json"
    edit_json(path, head_dim=None)
    assert_matches_transformers(tmp_path, reference(family))
    edit_json(path, "head_dim")
    assert_matches_transformers(tmp_path, reference(family))


def test_the_cache_is_as_wide_as_head_dim(open_llm):
    config, llm = reference("qwen3").config, open_llm("qwen3", dtype="float32")
    assert config.hidden_size // config.num_attention_heads == 16
    llm.generate([random_tokens(20)], SamplingParams(max_tokens=1))
    # One page of 32 tokens: layers, keys and values, heads, width, fp32.
    assert llm.stats().cache_group_bytes == {"attention": 32 * 2 * 2 * 2 * 32 * 4, "hidden": 0}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"attention_bias": True, "layer_types": ["full_attention", "sliding_attention"]}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("gemma3", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
        ("llama4", {"use_qk_norm": False, "attn_temperature_tuning": False, "moe_layers": [0]}),
        ("llama4", {"attention_chunk_size": None, "no_rope_layers": [0, 1], "attention_bias": True}),
        ("llama4", {"rms_norm_eps": 0.1, "attn_scale": 0.5, "num_experts_per_tok": 1}),
        ("mistral", {"sliding_window": None, "head_dim": 20}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", {"attention_bias": True, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
        ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 21}),
        ("granite", {"attention_bias": True, "mlp_bias": True}),
        ("phi2", {"qk_layernorm": False, "tie_word_embeddings": True, "layer_norm_eps": 0.1}),
        ("phi3", {"rope_scaling": None, "partial_rotary_factor": 0.5}),
        ("gpt2", {"scale_attn_weights": False, "n_inner": 37, "reorder_and_upcast_attn": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_settings_mean_what_they_do_in_transformers(tmp_path, family, settings):
    model = random_model(family, **settings)
    assert_matches_transformers(save(model, tmp_path), model)


@pytest.mark.parametrize(("family", "num_factors"), [("gemma3", 12), ("llama4", 10)])
def test_longrope_sets_the_context_and_factors_of_any_family(tmp_path, open_llm, family, num_factors):
    scaling = {
        "rope_type": "longrope",
        "factor": 32.0,
        "original_max_position_embeddings": 64,
        "short_factor": [1.0] * num_factors,
        "long_factor": [3.0] * num_factors,
    }
    model = random_model(family, rope_scaling=scaling)
    assert open_llm(save(model, tmp_path)).max_model_len == 64
    assert_matches_transformers(tmp_path, model, max_model_len=256)
