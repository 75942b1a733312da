"""Whole models: against transformers, against the CPU's sampler, and against themselves."""

import random

import numpy as np
import pytest

from sennit import HiddenStatesParams, SamplingParams
from tests.cuda.support import ON_GPU, cases, needs_gpu
from tests.support import engine
from tests.support.checkpoints import checkpoint, random_model, reference, save
from tests.support.families import COMPARED_TOKENS, FAMILIES
from tests.support.logprobs import TOLERANCE, assert_matches_transformers, bits, random_tokens, score

SMALL = {"device": "cuda", "cache_memory": "64MiB"}
# Sizes of real models, which take other tiles than the tiny ones.
WIDE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "head_dim": 256,
    "num_attention_heads": 8,
    "vocab_size": 40000,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


# Between them they use every op and every setting of one.
INTERPRETED = ["llama4", "qwen3_5", "kimi_linear-grouped", "granite_hybrid"]
INTERPRETED += ["gemma4", "gemma4-moe", "gpt_oss", "lfm3", "nemotron_h-moe", "deepseek_v2"]


@pytest.mark.parametrize("name", cases(INTERPRETED, FAMILIES))
def test_logprobs_match_transformers(name):
    assert_matches_transformers(checkpoint(name), reference(name), COMPARED_TOKENS if ON_GPU else 9, **SMALL)


@pytest.mark.parametrize("dtype", cases(["bfloat16"], ["float16"]))
def test_half_precision_stays_near_float32(open_llm, dtype):
    tokens = random_tokens(9)
    difference = score(open_llm("qwen3_5", dtype=dtype, **SMALL), tokens) - score(open_llm("qwen3_5"), tokens)
    assert 0 < np.abs(difference).mean() < 0.05


def test_hidden_states_match_the_cpu(open_llm):
    params = SamplingParams(max_tokens=0, hidden_states=HiddenStatesParams(layers=[1, "norm"]))
    ours, theirs = (
        open_llm("llama", **options).generate([random_tokens(8)], params)[0] for options in (SMALL, {})
    )
    np.testing.assert_allclose(ours.outputs[0].hidden_states, theirs.outputs[0].hidden_states, atol=TOLERANCE)


def test_bits_ignore_batch_chunks_and_drafts(open_llm):
    prompts = [random_tokens(7), random_tokens(2, seed=1)]
    params = SamplingParams(max_tokens=4, seed=3, logprobs=-1, ignore_eos=True)
    expected = open_llm("qwen3_5", speculation=False, **SMALL).generate(prompts[:1], params)
    drafts = engine.RightDrafts(expected)
    llm = drafts.attach(open_llm("qwen3_5", max_num_batched_tokens=5, speculation=drafts, **SMALL))
    engine.assert_same_start(llm.generate(prompts, params)[0], expected[0])
    assert max(drafts.accepted_lengths) > 0


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["qwen3_5_moe", "kimi_linear", "granite_hybrid", "gemma2"])
def test_bits_survive_preemption_and_cache_hits(open_llm, name, dtype):
    rng = random.Random(0)
    jobs = engine.random_jobs(rng, 16)
    alone = open_llm(name, dtype=dtype, speculation=False, enable_prefix_caching=False, **SMALL)
    expected = [alone.generate([tokens], params)[0] for tokens, params in jobs]
    drafts = engine.ScriptedDrafts(expected)
    llm = drafts.attach(
        open_llm(
            name, dtype=dtype, speculation=drafts, max_num_batched_tokens=engine.MAX_STEP_TOKENS, **SMALL
        )
    )
    requests = [engine.make_request(llm, *job) for job in jobs]
    engine.on_engine(llm, lambda core: engine.churn(core, requests, rng))
    finished = [
        (request, solo)
        for request, solo in zip(requests, expected, strict=True)
        if not request.future.cancelled()
    ]
    for request, solo in finished:
        engine.assert_same_start(request.future.result(), solo)
    stats = llm.engine.stats().result()
    assert finished and stats.num_preemptions and stats.num_cached_tokens and stats.num_accepted_tokens
    assert engine.on_engine(
        llm, lambda core: any(replay.is_captured for replay in core.model.executors["main"].replays.values())
    )


@needs_gpu
def test_a_wide_model_decodes_the_bits_that_it_prefills(open_llm, tmp_path):
    folder = save(random_model("qwen3_5", **WIDE), tmp_path)
    llm = open_llm(folder, dtype="bfloat16", device="cuda", enable_prefix_caching=False, speculation=False)
    prompts = [random_tokens(length, seed=length) for length in (1100, *range(1, 70, 2))]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=40, seed=0, logprobs=5, ignore_eos=True))
    for prompt, output in list(zip(prompts, outputs, strict=True))[::7]:
        [sample] = output.outputs
        [scored] = llm.generate([prompt + sample.token_ids], SamplingParams(max_tokens=0, prompt_logprobs=5))
        assert bits(scored.prompt_logprobs[len(prompt) :]) == bits(sample.logprobs)
    assert np.abs(score(llm, prompts[-1]) - score(open_llm(folder), prompts[-1])).mean() < 0.05
