"""Keys that change the result are applied or refused."""

import numpy as np
import pytest

from sennit.models import open_model
from tests.gguf.files import HEADS, HIDDEN, llama_tensors, read, write
from tests.support.errors import refused

DIM = HIDDEN // HEADS
FREQUENCIES = 10_000.0 ** -(np.arange(0, DIM, 2) / DIM)
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256}
LLAMA4 = {
    "interleave_moe_layer_step": 2,
    "expert_feed_forward_length": 32,
    "expert_count": 16,
    "expert_used_count": 1,
}


@pytest.fixture
def family(tmp_path):
    def build(architecture="llama", keys=None, extra=None, num_layers=1, max_model_len=None):
        keys = {"block_count": num_layers, **(keys or {})}
        path = write(tmp_path / "a.gguf", architecture, keys, llama_tensors(num_layers) | (extra or {}))
        return open_model(read(path).config, max_model_len)

    return build


@pytest.mark.parametrize(
    ("architecture", "keys", "cause"),
    [
        ("mamba\n", {}, r"architecture 'mamba\\n'; Sennit supports bert, "),
        ("clip", {}, "is a vision or audio projector"),
        ("llama", {"general.type": "mmproj"}, "is a vision or audio projector"),
        ("llama", {"general.type": "adapter"}, "is an adapter"),
        ("llama", {"general.type": "imatrix"}, "is an importance matrix"),
        ("llama", {"prism.hadamard.version": 1}, "expect rotated inputs"),
        ("llama", {"block_count": None}, "has no llama.block_count"),
        ("llama", {"block_count": 2**31 - 1}, "'llama.block_count' is 2147483647"),
        ("llama", {"nextn_predict_layers": 2}, "'llama.block_count' is 1"),
        ("llama", {"embedding_length": "64"}, "'llama.embedding_length' is '64'; expected an integer"),
        ("llama", {"attention.head_count": 0}, "'llama.attention.head_count' is 0"),
        ("llama", {"block_count": 2, "attention.head_count_kv": [2, 4]}, "the same count in every layer"),
        ("llama", {"block_count": 2, "feed_forward_length": [96]}, "a list of 2 numbers"),
        ("llama", {"embedding_length": 2**31 - 1}, "expected 64, as in the tensor token_embd.weight"),
        ("llama", {"feed_forward_length": None}, "has no llama.feed_forward_length; expected 96"),
        ("llama", {"attention.key_length": 2**30}, "heads of at most 4096 channels"),
        ("llama", {"attention.layer_norm_rms_epsilon": 0.0}, "epsilon' is 0.0; expected a positive number"),
        ("qwen3moe", {"expert_count": 2**30}, "no layer has a router"),
        ("llama", {"attention.causal": False}, "'llama.attention.causal' is False"),
        ("llama", {"attention.value_length": 8}, "'llama.attention.value_length' is 8; expected 16"),
        ("llama", {"attention.max_alibi_bias": 8.0}, "'llama.attention.max_alibi_bias' is 8.0"),
        ("llama", {"attention.future": 1}, "'llama.attention.future' is 1; expected no such key"),
        ("llama", {"final_logit_softcapping": 30.0}, "'llama.final_logit_softcapping' is 30.0"),
        ("llama", {"expert_count": 8}, "no layer has a router"),
        ("llama", {"rope.dimension_count": 8}, "this family rotates whole heads"),
        ("llama", {"rope.freq_base": float("nan")}, "'llama.rope.freq_base' is nan"),
        ("llama", {"rope.scaling.type": "ntk"}, "'llama.rope.scaling.type' is 'ntk'"),
        ("llama", {"rope.scaling.attn_factor": 1.5}, "'llama.rope.scaling.attn_factor' is 1.5"),
        ("llama", YARN | {"rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier' is 0.1"),
        ("llama", YARN | {"rope.scaling.yarn_ext_factor": 0.5}, "yarn_ext_factor' is 0.5"),
        ("qwen3", {"attention.sliding_window": 64}, "'qwen3.attention.sliding_window' is 64"),
        ("qwen3moe", {"expert_gating_func": 2}, "'qwen3moe.expert_gating_func' is 2"),
        ("qwen3moe", {"expert_weights_scale": 2.5}, "'qwen3moe.expert_weights_scale' is 2.5"),
        ("gemma2", {"rope.freq_base_swa": 500.0}, "'gemma2.rope.freq_base_swa' is 500.0"),
        ("llama", {"general.sampling.mirostat": 2}, "'general.sampling.mirostat' is 2"),
        ("llama", {"general.sampling.xtc_probability": 0.5}, "xtc_probability' is 0.5"),
        ("llama", {"general.sampling.sequence": "top_p;top_k"}, "'general.sampling.sequence'"),
        (
            "llama",
            {"general.sampling.penalty_repeat": 1.1, "general.sampling.penalty_last_n": 64},
            "last_n' is 64",
        ),
    ],
)
def test_what_is_not_computed_is_refused(family, architecture, keys, cause):
    with refused(cause):
        family(architecture, keys)


def router(num_experts):
    return {"blk.1.ffn_gate_inp.weight": np.ones((num_experts, HIDDEN), np.float32)}


@pytest.mark.parametrize(
    ("count", "used", "cause"),
    [(2**30, 1, "expected 4, as in the tensor"), (4, 5, "expected 1 to 4"), (4, None, "expected 1 to 4")],
)
def test_the_counts_of_experts_must_fit_the_router(family, count, used, cause):
    with refused(cause):
        family("qwen3moe", {"expert_count": count, "expert_used_count": used}, router(4), num_layers=2)


def test_keys_without_effect_are_accepted(family):
    old = {"expert_count": 0, "expert_used_count": 0, "use_parallel_residual": True, "attention.causal": True}
    assert family("qwen2", old).config.raw == family("qwen2").config.raw


def test_a_draft_head_or_a_vocabulary_alone_is_refused(tmp_path):
    tensors = {name.replace("blk.0", "blk.1"): tensor for name, tensor in llama_tensors().items()}
    with refused("is a draft head"):
        read(write(tmp_path / "a", "qwen35", {"block_count": 2, "nextn_predict_layers": 1}, tensors))
    with refused("has no tensor token_embd.weight"):
        read(write(tmp_path / "b", tensors={}))


@pytest.mark.parametrize(
    ("keys", "divisor"),
    [
        ({"rope.scale_linear": 4.0}, 4),
        ({"rope.scaling.factor": 2.0}, 2),
        ({"rope.scaling.factor": 2.0, "rope.scaling.type": "none"}, 1),
    ],
)
def test_linear_scaling_in_each_spelling(family, keys, divisor):
    np.testing.assert_allclose(family(keys=keys).rotary.frequencies, FREQUENCIES / divisor, rtol=1e-6)


def test_stored_divisors_scale_the_frequencies(family):
    divisors = np.linspace(1, 8, DIM // 2, dtype=np.float32)
    rotary = family(extra={"rope_freqs.weight": divisors}).rotary
    np.testing.assert_allclose(rotary.frequencies, FREQUENCIES / divisors, rtol=1e-6)
    with refused(r"rope_freqs.weight has shape \[7\]; expected \[8\]"):
        family(extra={"rope_freqs.weight": divisors[1:]})


def test_the_context_picks_longropes_factors(family):
    keys = {"rope.scaling.original_context_length": 128, "rope.scaling.attn_factor": 1.25}
    extra = {
        f"rope_factors_{name}.weight": np.full(DIM // 2, value, np.float32)
        for name, value in (("short", 2), ("long", 5))
    }
    for max_model_len, divisor in ((None, 2), (129, 5)):
        rotary = family("phi3", keys, extra, max_model_len=max_model_len).rotary
        np.testing.assert_allclose(rotary.frequencies, FREQUENCIES / divisor, rtol=1e-6)
        assert rotary.scale == 1.25


@pytest.mark.parametrize(
    ("keys", "scale"),
    [
        ({}, 1.138629),
        ({"rope.scaling.attn_factor": 2.0}, 2.277259),
        ({"rope.scaling.yarn_attn_factor": 1.5}, 1.5),
        ({"rope.scaling.yarn_attn_factor": 0.8782489}, 1),
    ],
)
def test_yarns_magnitude(family, keys, scale):
    assert family(keys=YARN | keys).rotary.scale == pytest.approx(scale)


def test_a_partial_rotary_has_the_stored_width(family):
    """30 / 44 * 44 is just under 30."""
    assert (
        len(family("phi3", {"attention.key_length": 44, "rope.dimension_count": 30}).rotary.frequencies) == 15
    )


@pytest.mark.parametrize(
    ("architecture", "num_layers", "scalar"),
    [("gemma2", 46, 16), ("gemma2", 62, 24), ("gemma3", 62, 16), ("gemma3", 46, 24)],
)
def test_only_the_largest_gemmas_scale_by_the_hidden_size(family, architecture, num_layers, scalar):
    model = family(architecture, {"attention.key_length": 24}, num_layers=num_layers)
    assert model.config.raw["query_pre_attn_scalar"] == scalar


@pytest.mark.parametrize(
    ("architecture", "keys", "full"),
    [
        ("gemma2", {}, [1, 3, 5]),
        ("gemma3", {}, [0, 1, 2, 3, 4, 5]),
        ("gemma3", {"attention.sliding_window": 32}, [5]),
        ("gemma3", {"attention.sliding_window": 32, "attention.sliding_window_pattern": 3}, [2, 5]),
        (
            "gemma3",
            {"attention.sliding_window": 32, "attention.sliding_window_pattern": [False] + [True] * 5},
            [0],
        ),
    ],
)
def test_which_layers_have_a_window(family, architecture, keys, full):
    assert np.flatnonzero(family(architecture, keys, num_layers=6).is_full).tolist() == full


def test_a_llama_with_a_window_is_a_mistral(family):
    model = family(keys={"attention.sliding_window": 32})
    assert (model.is_local, model.config.raw["sliding_window"]) == ([True], 32)


def test_llama4_has_the_published_settings_that_no_key_records(family):
    scout, maverick = (
        family("llama4", LLAMA4 | {"expert_count": count}, router(count), num_layers=4) for count in (16, 128)
    )
    assert scout.is_rotated == scout.is_chunked == [True, True, True, False]
    assert (scout.config.raw["attention_chunk_size"], scout.config.raw["moe_layers"]) == (8192, [1, 3])
    assert (scout.config.raw["use_qk_norm"], maverick.config.raw["use_qk_norm"]) == (True, False)
    small = family("llama4", LLAMA4 | {"attention.sliding_window": 0}, router(16), num_layers=4)
    assert (small.is_rotated, small.is_chunked) == ([True] * 4, [False] * 4)


def test_sampling_defaults_come_from_the_file(tmp_path, open_llm):
    values = {"temp": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "penalty_repeat": 1.1, "mirostat": 0}
    path = write(tmp_path / "a", keys={f"general.sampling.{key}": value for key, value in values.items()})
    params = open_llm(path).default_sampling_params()
    assert (params.temperature, params.top_p, params.top_k, params.min_p) == (0.6, 0.95, 20, 0.05)
    assert params.repetition_penalty == 1.1
    llm = open_llm(write(tmp_path / "b", keys={"tokenizer.ggml.suppress_tokens": [5]}))
    assert llm.default_sampling_params().logit_bias == {5: -np.inf}
    assert llm.default_sampling_params(logit_bias={7: 1}).logit_bias == {5: -np.inf, 7: 1}
