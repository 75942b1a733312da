"""Whole models without torch, for qemu and the sanitizers. The scripts run these after references.py."""

import numpy as np
import pytest

from sennit import SamplingParams
from sennit.checkpoint import Checkpoint
from sennit.engine.request import make_sampler
from sennit.load.loader import load_model
from sennit.options import EngineOptions
from sennit.quantize import save_quantized
from sennit.rollout.waves import Waves
from tests.native.references import CASES, QUANTIZATIONS, TOKENS, folder_of
from tests.support.logprobs import TOLERANCE, score

LLAMA = folder_of("llama", "float32")


def logprob_errors(open_llm, folder, dtype, **options):
    llm = open_llm(folder, dtype=dtype, threads=2, **options)
    return np.abs(score(llm, TOKENS) - np.load(folder / "logprobs.npy"))


@pytest.mark.parametrize(("name", "stored"), CASES)
def test_float32_matches_transformers_on_the_host(isa, open_llm, name, stored):
    assert logprob_errors(open_llm, folder_of(name, stored), "float32").max() < TOLERANCE


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_floats_stay_near_transformers_on_the_host(isa, open_llm, dtype):
    assert 0 < np.median(logprob_errors(open_llm, folder_of("llama", dtype), dtype)) < 0.05


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_int8_cache_stays_near_transformers_on_the_host(isa, open_llm, dtype):
    errors = logprob_errors(open_llm, folder_of("llama", dtype), dtype, kv_cache_dtype="int8")
    assert TOLERANCE < np.median(errors) < 0.05


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_a_folder_quantized_on_the_host_stays_near_its_logprobs_there(isa, open_llm, quantization):
    # The median, since activations are rounded too, and a last bit may tip one the other way.
    assert np.median(logprob_errors(open_llm, folder_of("llama", quantization), "float32")) < 0.05


def test_a_folder_saved_here_has_the_bits_of_quantizing_at_load(isa, open_llm, tmp_path):
    save_quantized(LLAMA, tmp_path, "int4", threads=2)
    saved = open_llm(tmp_path, threads=2, max_num_batched_tokens=13)
    expected = score(open_llm(LLAMA, quantization="int4"), TOKENS[:40])
    np.testing.assert_array_equal(score(saved, TOKENS[:40]), expected)


def test_the_decode_loop_gives_the_engines_tokens(isa, open_llm):
    prompts, params = [TOKENS[:1], TOKENS[:30]], SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
    checkpoint = Checkpoint.open(LLAMA)
    model = load_model(checkpoint.config, checkpoint.tensors(), EngineOptions(threads=2))
    waves = Waves(model, prompts, params.max_tokens, len(prompts))
    completions = waves.run(
        lambda row: make_sampler(
            params,
            prompts[row],
            num_prompt_tokens=len(prompts[row]),
            seed=0,
            sample_index=row,
            end_tokens=frozenset(),
        )
    )
    expected = [list(output.outputs[0].token_ids) for output in open_llm(LLAMA).generate(prompts, params)]
    assert [completion.token_ids for completion in completions] == expected
