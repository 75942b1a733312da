"""The ways in which a checkpoint may be stored, and those in which it may be wrong."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import copy_checkpoint, edit_json, edit_weights, random_model, reference, save
from tests.support.engine import on_engine
from tests.support.errors import refused
from tests.support.logprobs import assert_matches_transformers, random_tokens, reference_score, score

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"


def test_shards_load_as_one_file_does(tmp_path):
    save(reference(), tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert_matches_transformers(tmp_path, reference())


@pytest.mark.parametrize(("dtype", "rounding"), [("float16", 2**-11), ("bfloat16", 2**-8)])
def test_16_bit_weights_stay_16_bits_unless_widened(dtype, rounding, isa, open_llm, tmp_path):
    model = random_model(hidden_size=96, intermediate_size=128)  # AMX pads depths to a multiple of 32
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype))
    save(model, tmp_path)
    assert_matches_transformers(tmp_path, model.float())

    llm, tokens = open_llm(tmp_path), random_tokens(100)
    assert llm.dtype == dtype
    assert llm.stats().weight_bytes < 0.6 * open_llm(tmp_path, dtype="float32").stats().weight_bytes
    assert np.abs(score(llm, tokens) - reference_score(model, tokens)).mean() < 10 * rounding


@pytest.mark.parametrize("stored_as", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_tied_embeddings_are_held_once_under_either_name(stored_as, open_llm, tmp_path):
    def rename(tensors):
        table = tensors.pop(EMBEDDING)
        return tensors | {name: table.clone() for name in stored_as}

    model = random_model(tie_word_embeddings=True)
    edit_weights(save(model, tmp_path), rename)
    assert_matches_transformers(tmp_path, model)
    saved = open_llm().stats().weight_bytes - open_llm(tmp_path).stats().weight_bytes
    assert saved >= model.lm_head.weight.nbytes


def test_an_explicit_head_dim_sizes_the_cache(open_llm, tmp_path):
    model = random_model(hidden_size=64, num_attention_heads=4, head_dim=32)
    assert_matches_transformers(save(model, tmp_path), model)
    [group] = on_engine(open_llm(tmp_path), lambda core: core.model.cache.layout.required_tracks.values())
    assert group.spec.shape[-1] == 32


def test_null_and_absent_sizes_are_derived(tmp_path):
    model = random_model(num_key_value_heads=6)
    config = save(model, tmp_path) / "config.json"
    edit_json(config, head_dim=None, num_key_value_heads=None)
    assert_matches_transformers(tmp_path, model)
    edit_json(config, "head_dim", "num_key_value_heads")
    assert_matches_transformers(tmp_path, model)


@pytest.mark.parametrize("setting", [{"rms_norm_eps": 0.01}, {"hidden_act": "gelu_pytorch_tanh"}], ids=str)
def test_settings_that_change_the_result_are_followed(setting, tmp_path):
    model = random_model(**setting)
    assert_matches_transformers(save(model, tmp_path), model)


def test_stored_rotary_frequencies_are_left_aside(tmp_path):
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    edit_weights(copy_checkpoint(tmp_path), lambda tensors: tensors | extra)
    assert_matches_transformers(tmp_path, reference())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "t5"}, "architecture.*'t5'.*llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rotary type.*'spiral'"),
        ({"rope_scaling": {"type": "spiral"}}, "rotary type.*'spiral'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "sine"}, "'sine'"),
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"head_dim": 13}, "even"),
        ({"num_hidden_layers": 3}, "missing.*layers.2"),
        ({"num_hidden_layers": 1}, "surplus.*layers.1"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"attention_bias": True}, "missing.*bias"),
        ({"vocab_size": 300}, "shape"),
        ({"tie_word_embeddings": True}, "differs from the embedding"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized with bitsandbytes"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_followed_is_refused(changes, cause, open_llm, tmp_path):
    edit_json(copy_checkpoint(tmp_path) / "config.json", **changes)
    with refused(cause):
        open_llm(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: {name: x for name, x in tensors.items() if name != KEYS}, f"missing '{KEYS}'"),
        (lambda tensors: tensors | {"model.adapter": torch.ones(3)}, "surplus tensor 'model.adapter'"),
        (lambda tensors: tensors | {KEYS: tensors[KEYS].T.contiguous()}, rf"{KEYS}.*\[72, 24\].*\[24, 72\]"),
        (lambda tensors: tensors | {KEYS: torch.tensor(1.0)}, f"{KEYS}.*shape"),
        (lambda tensors: tensors | {KEYS: tensors[KEYS].to(torch.int8)}, KEYS),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(change, cause, open_llm, tmp_path):
    edit_weights(copy_checkpoint(tmp_path), change)
    with refused(cause):
        open_llm(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("kept", [0, 0.99])
def test_a_truncated_file_is_refused(name, kept, open_llm, tmp_path):
    path = copy_checkpoint(tmp_path) / name
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with refused("truncated|JSON|malformed"):
        open_llm(tmp_path)
