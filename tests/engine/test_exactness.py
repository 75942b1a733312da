"""A token's logprobs are the same bits however it came to be computed."""

import dataclasses
import itertools
import random
from collections import Counter

import pytest

from sennit import SamplingParams
from sennit.cache.pool import Pool
from sennit.cache.tree import PrefixTree
from sennit.machine import available_isas
from tests.support import engine
from tests.support.engine import assert_same_start
from tests.support.families import FAMILIES, SLOW_FAMILIES
from tests.support.logprobs import bits, random_tokens

LONGEST = engine.MAX_PROMPT_TOKENS + engine.MAX_REPLY_TOKENS
GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=-1)
DTYPES = ("float32", "bfloat16")
# Between them they use every kernel: delta rules, Mamba2, latent attention, experts and windows.
ON_EVERY_ISA = ("qwen3_5", "kimi_linear", "granite_hybrid-moe", "gemma2")


def cross_product(dtypes=DTYPES, seeds=None):
    """The quick part has each family on the fastest instruction set and a few on the others, in one dtype."""
    cases, fastest = [], available_isas()[-1]
    for (index, family), isa, dtype, seed in itertools.product(
        enumerate(FAMILIES), available_isas(), dtypes, seeds or [None]
    ):
        is_quick = (isa == fastest or family in ON_EVERY_ISA) and dtype == dtypes[index % len(dtypes)]
        is_quick &= family not in SLOW_FAMILIES
        values = (family, isa, dtype, seed) if seeds else (family, isa, dtype)
        cases.append(pytest.param(*values, marks=() if is_quick and not seed else pytest.mark.slow))
    return pytest.mark.parametrize("family,isa,dtype" + ",seed" * bool(seeds), cases, indirect=["isa"])


@pytest.fixture
def events(monkeypatch):
    """Counts evictions, and how often each unit of each pool is handed out."""
    counts = Counter()
    evict, allocate = PrefixTree.evict, Pool.allocate

    def counted_evict(tree):
        counts["evictions"] += (evicted := evict(tree))
        return evicted

    def counted_allocate(pool):
        counts[pool, unit := allocate(pool)] += 1
        return unit

    monkeypatch.setattr(PrefixTree, "evict", counted_evict)
    monkeypatch.setattr(Pool, "allocate", counted_allocate)
    return counts


@cross_product(seeds=range(9))
def test_any_schedule_gives_the_bits_of_solo_runs(family, isa, dtype, seed, open_llm, events):
    rng = random.Random(f"{family} {isa} {dtype} {seed}")
    jobs = engine.random_jobs(rng, 24)
    solo = open_llm(family, dtype=dtype, max_num_seqs=1, enable_prefix_caching=False, speculation=False)
    expected = [solo.generate([tokens], params)[0] for tokens, params in jobs]
    assert solo.stats().num_cached_tokens == solo.stats().num_preemptions == 0

    happened, drafts = Counter(), engine.ScriptedDrafts(expected)
    # More threads than cores are slow, so the quick seed has them only where they reach a new kernel.
    most_threads = rng.choice([2, 3, 5]) if seed or family in ON_EVERY_ISA else 1
    for threads, room, speculation in ((1, 9, drafts if seed % 2 else False), (most_threads, 3, drafts)):
        busy = open_llm(
            family,
            dtype=dtype,
            threads=threads,
            cache_memory=room * engine.budget_for(solo, LONGEST),
            max_num_seqs=rng.randint(3, 8),
            max_num_batched_tokens=engine.MAX_STEP_TOKENS,
            speculation=speculation,
        )
        if speculation:
            drafts.attach(busy)
        events.clear()
        requests = [engine.make_request(busy, *job) for job in jobs]
        engine.on_engine(busy, engine.fill_with_nan)
        engine.on_engine(busy, lambda core, requests=requests: engine.churn(core, requests, rng, abort_at=25))
        for request, alone in zip(requests, expected, strict=True):
            assert request.future.cancelled() or request.future.result(timeout=10).finished
            assert_same_start(request.output, alone)

        pools = engine.on_engine(busy, engine.required_pools)
        happened += Counter(
            preemptions=busy.stats().num_preemptions,
            hits=busy.stats().num_cached_tokens,
            aborts=sum(request.future.cancelled() for request in requests),
            evictions=events["evictions"],
            reuse=all(any(events[pool, unit] > 1 for unit in range(pool.capacity)) for pool in pools),
        )
        engine.on_engine(busy, engine.assert_nothing_is_held)
    assert set(happened) == {"preemptions", "hits", "aborts", "evictions", "reuse"}
    assert drafts.accepted_lengths == engine.EVERY_DRAFT_LENGTH and drafts.num_plain_steps


@cross_product()
def test_rescoring_gives_the_bits_of_generating(family, isa, dtype, open_llm):
    llm = open_llm(family, dtype=dtype, speculation=False)
    prompt = random_tokens(7)
    [output] = llm.generate([prompt], SamplingParams(max_tokens=140, seed=1, ignore_eos=True, logprobs=-1))
    [sample] = output.outputs
    [rescored] = llm.generate([prompt + sample.token_ids], SamplingParams(max_tokens=0, prompt_logprobs=-1))
    assert bits(rescored.prompt_logprobs[len(prompt) :]) == bits(sample.logprobs)


@cross_product(dtypes=["bfloat16"])
def test_a_long_sequence_is_the_same_on_any_number_of_threads(family, isa, dtype, open_llm):
    """Long enough for decoding to split the keys between threads."""
    prompt = random_tokens(1100)
    [alone] = open_llm(family, dtype=dtype, speculation=False).generate([prompt], GREEDY)
    for threads in (2, 3, 9, 64) if family in ON_EVERY_ISA else (3,):
        llm = open_llm(family, dtype=dtype, threads=threads, max_num_batched_tokens=333)
        assert_same_start(llm.generate([prompt], GREEDY)[0], alone)


def test_running_out_of_memory_preempts_and_changes_nothing(family, open_llm):
    prompts = [random_tokens(20, seed) for seed in range(2)]
    params = dataclasses.replace(GREEDY, max_tokens=600)
    roomy = open_llm(family, speculation=False)
    # Enough for both to start, and too little for both to finish.
    budget = max(engine.budget_for(roomy, 620), 2 * engine.budget_for(roomy, 20))
    tight = open_llm(family, cache_memory=budget, max_num_batched_tokens=engine.MAX_STEP_TOKENS)
    for output, alone in zip(tight.generate(prompts, params), roomy.generate(prompts, params), strict=True):
        assert_same_start(output, alone)
    assert tight.stats().num_preemptions > 0 == roomy.stats().num_preemptions


def test_a_slot_keeps_nothing_of_its_last_owner(family, open_llm):
    used = open_llm(family, max_num_batched_tokens=1, enable_prefix_caching=False)
    used.generate([random_tokens(20)], GREEDY)
    for prompt in ([5], random_tokens(17, seed=1)):
        [fresh] = open_llm(family, speculation=False).generate([prompt], GREEDY)
        assert_same_start(used.generate([prompt], GREEDY)[0], fresh)


def test_a_hit_resumes_at_or_before_the_match(family, open_llm):
    warm = open_llm(family, max_num_batched_tokens=13)
    cold = open_llm(family, enable_prefix_caching=False, speculation=False)
    shared, first, second = (random_tokens(length, seed=length) for length in (45, 9, 11))
    for prompt in (shared + first, shared + second, shared + first):
        [output] = warm.generate([prompt], GREEDY)
        assert_same_start(output, cold.generate([prompt], GREEDY)[0])
    assert len(shared) <= output.num_cached_tokens < len(prompt)


def test_prompt_logprobs_are_complete_on_a_repeat(family, open_llm):
    llm, params = open_llm(family), dataclasses.replace(GREEDY, prompt_logprobs=-1)
    first, second = (llm.generate([random_tokens(33)], params)[0] for _ in range(2))
    assert len(second.prompt_logprobs) == 33 and second.prompt_logprobs[0] is None
    assert_same_start(second, first)
