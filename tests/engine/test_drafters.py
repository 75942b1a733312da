"""A drafter of any kind guesses what its reference does, and changes nothing but the number of steps."""

import dataclasses
import random

import numpy as np
import pytest

from sennit import SamplingParams, StructuredOutputsParams
from sennit.load import drafter as loading
from tests.support import drafters, engine
from tests.support.drafters import Watch
from tests.support.engine import assert_same_start
from tests.support.logprobs import random_tokens

PAIRS = {
    "dense for hybrid": lambda: drafters.small_model("qwen3_5", "llama"),
    "hybrid for dense": lambda: drafters.small_model("llama", "qwen3_5"),
    "windowed for windowed": lambda: drafters.small_model("mistral", "gemma2"),
    "mtp qwen3_5": lambda: drafters.mtp("qwen3_5"),
    "eagle3": lambda: drafters.eagle3("llama", "norm_before_residual", vocab_size=97),
    "assistant": drafters.assistant,
}
# These differ from one above only in their arithmetic.
VARIANTS = {
    "mtp qwen3_5_moe": lambda: drafters.mtp("qwen3_5_moe"),
    "mtp qwen3_next": lambda: drafters.mtp("qwen3_next"),
    "mtp glm4_moe": lambda: drafters.mtp("glm4_moe"),
    "mtp glm4_moe_lite": lambda: drafters.mtp("glm4_moe_lite"),
    "mtp deepseek_v3": lambda: drafters.mtp("deepseek_v3"),
    "assistant with clusters": lambda: drafters.assistant("gemma4-moe", clustered=True),
    "gemma4 for dense": lambda: drafters.small_model("llama", "gemma4"),
    "eagle3 for gemma4": lambda: drafters.eagle3("gemma4"),
    "eagle3 on layers that share a cache": lambda: drafters.eagle3("gemma4", points=(1, 2, 3)),
    "eagle3.1 for hybrid": lambda: drafters.eagle3("qwen3_5", "norm_before_fc", "norm_output", window=9),
    "eagle3 of qwen3 layers": lambda: drafters.eagle3("llama", "fc_norm", layer_type="qwen3", num_layers=2),
}
PROMPT = random_tokens(27)
PAST_WINDOWS = random_tokens(63)
PARAMS = SamplingParams(max_tokens=22, seed=1, ignore_eos=True, logprobs=-1)


@pytest.fixture(params=PAIRS)
def pair(request):
    return (PAIRS | VARIANTS)[request.param]()


@pytest.fixture
def in_floats(monkeypatch):
    monkeypatch.setattr(loading, "QUANTIZATION", None)


@pytest.mark.parametrize("pair", PAIRS | VARIANTS, indirect=True)
def test_logits_match_the_reference_after_accepted_and_rejected_drafts(pair, open_llm, in_floats):
    params = dataclasses.replace(PARAMS, max_tokens=14)
    expected = pair.open(open_llm, speculation=False).generate([PAST_WINDOWS], params)
    watch = Watch(pair.open(open_llm, max_num_batched_tokens=16), expected)
    assert_same_start(watch.llm.generate([PAST_WINDOWS], params)[0], expected[0])
    assert watch.accepted_lengths == {0, 1, 2, 3}
    for (tokens, draft), logits in watch.logits.items():
        np.testing.assert_allclose(logits, pair.logits(list(tokens), list(draft)), atol=1e-3)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))])
def test_any_schedule_gives_the_bits_of_solo_runs(pair, seed, open_llm):
    """`Watch` also asserts that the drafter's logits are the same bits wherever a sequence recurs."""
    rng = random.Random(seed)
    jobs = engine.random_jobs(rng, 14)
    regex = StructuredOutputsParams(regex=r"[a-f]{12,20}-\d{4}")
    jobs.append((PROMPT, SamplingParams(n=2, max_tokens=30, seed=1, logprobs=-1, structured_outputs=regex)))
    solo = pair.open(open_llm, speculation=False, max_num_seqs=1, enable_prefix_caching=False)
    expected = [solo.generate([tokens], params)[0] for tokens, params in jobs]
    budget = engine.budget_for(solo, engine.MAX_PROMPT_TOKENS + engine.MAX_REPLY_TOKENS)
    logits = {}
    for room, threads in ((40, 1), (5, 1 + seed % 3)):
        limits = {"cache_memory": room * budget, "max_num_batched_tokens": engine.MAX_STEP_TOKENS}
        watch = Watch(pair.open(open_llm, threads=threads, max_num_seqs=5, **limits), expected)
        watch.logits, llm = logits, watch.llm
        requests = [engine.make_request(llm, *job) for job in jobs]
        engine.on_engine(llm, engine.fill_with_nan)
        engine.on_engine(llm, lambda core, requests=requests: engine.churn(core, requests, rng))
        for request, alone in zip(requests, expected, strict=True):
            assert request.future.cancelled() or request.future.result(timeout=10).finished
            assert_same_start(request.output, alone)
        assert watch.accepted_lengths == {0, 1, 2, 3} and llm.stats().num_cached_tokens
        engine.on_engine(llm, engine.assert_nothing_is_held)


def test_an_assistant_sits_out_a_step_after_one_with_many_outputs(open_llm, in_floats):
    pair, params = drafters.assistant(), dataclasses.replace(PARAMS, max_tokens=4, prompt_logprobs=0)
    for length, num_outputs in ((72, 72), (73, 0)):
        watch, prompt = Watch(pair.open(open_llm), length=1), random_tokens(length)
        watch.llm.generate([prompt], params)
        assert min(len(tokens) for tokens, _ in watch.logits) == length + (1 if num_outputs else 2)
        for (tokens, draft), logits in watch.logits.items():
            np.testing.assert_allclose(logits, pair.logits(list(tokens), list(draft)), atol=1e-3)


def count_rows(llm):
    """A list that gains the number of rows of each of the drafter's passes."""
    counts, drafter = [], engine.on_engine(llm, lambda core: core._speculator.guesser.drafter)
    run = drafter._pass
    drafter._pass = lambda name, step, rows: counts.append(len(step.tokens)) or run(name, step, rows)
    return counts


def test_drafts_are_the_same_on_a_prefix_hit_as_cold(pair, open_llm):
    prompt = random_tokens(300)
    warm = Watch(pair.open(open_llm))
    reply = warm.llm.generate([prompt], PARAMS)[0].outputs[0].token_ids
    rows = count_rows(warm.llm)
    for later in (prompt, [*prompt[:-1], 7, 8], prompt + reply + PROMPT):
        warm.logits, warm.guesses, cold = {}, {}, Watch(pair.open(open_llm, enable_prefix_caching=False))
        [output], _ = (watch.llm.generate([later], PARAMS) for watch in (warm, cold))
        assert output.num_cached_tokens >= 299 and max(rows) < 40
        shared = warm.guesses.keys() & cold.guesses.keys()  # a cold start may take a step longer
        assert len(shared) > 40 and all(warm.guesses[key] == cold.guesses[key] for key in shared)
        assert not cold.llm.stats().cache_group_bytes.get("draft")


def test_the_first_token_comes_before_the_drafter_reads_the_prompt(pair, open_llm):
    llm = Watch(pair.open(open_llm, max_num_batched_tokens=8)).llm
    rows, before = count_rows(llm), []
    request = llm.engine.prepare(llm.engine.intake.prompt(PROMPT), PARAMS, lambda _: before.append(len(rows)))
    llm.engine.submit([request])
    request.future.result()
    assert before[0] == 0 < before[1]


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0}, {"top_k": 9, "frequency_penalty": 1.5, "logit_bias": {5: 4.0}, "n": 2}],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_drafter_draws_the_targets_random_numbers(family, options, open_llm, in_floats):
    """So a model that drafts for itself is never wrong, at any temperature."""
    llm = Watch(drafters.small_model(family, family).open(open_llm), length=5).llm
    llm.generate([PROMPT], dataclasses.replace(PARAMS, **options))
    assert llm.stats().num_accepted_tokens == llm.stats().num_drafted_tokens >= 15


@pytest.mark.parametrize("name", ["mtp qwen3_5", "eagle3", "assistant"])
def test_a_head_draws_them_too(name, open_llm):
    """At a very high temperature the draw alone decides the token, or its rank in a smaller vocabulary."""
    watch = Watch(PAIRS[name]().open(open_llm))
    [output] = watch.llm.generate([PROMPT], dataclasses.replace(PARAMS, temperature=1e6))
    text = PROMPT + output.outputs[0].token_ids
    gaps = [guess.token - text[len(tokens) + len(draft)] for (tokens, draft), guess in watch.guesses.items()]
    assert len(gaps) > 10 and max(map(abs, gaps)) <= (40 if name == "eagle3" else 0)


def test_a_drafter_gives_way_before_any_sequence_does(open_llm):
    pair, params = drafters.small_model("llama", "llama-biased"), dataclasses.replace(PARAMS, max_tokens=229)
    plain = pair.open(open_llm, speculation=False)
    expected = plain.generate([PROMPT], params)
    watch = Watch(pair.open(open_llm, cache_memory=engine.budget_for(plain, 256)), expected)
    assert_same_start(watch.llm.generate([PROMPT], params)[0], expected[0])
    assert not watch.llm.stats().num_preemptions and 40 < max(len(tokens) for tokens, _ in watch.logits) < 200


def test_new_weights_drop_the_drafters_cache(pair, open_llm):
    watch = Watch(pair.open(open_llm))
    [before] = watch.llm.generate([PROMPT], PARAMS)
    watch.llm.load_weights({})
    assert not any(watch.llm.stats().cache_group_bytes.values())
    assert_same_start(watch.llm.generate([PROMPT], PARAMS)[0], before)
