import copy
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from sennit import SamplingParams, _native
from sennit.cache.pool import Pool
from sennit.rollout import SamplingConfig
from tests.support.checkpoints import reference
from tests.support.errors import refused
from tests.support.logprobs import random_tokens
from tests.support.rollouts import first_call, open_rollout

# What is prefilled ends nowhere, before a page's edge, on it, and past a window.
PROMPTS = [random_tokens(length, seed=length) for length in (1, 32, 33, 200)]
SAMPLED = SamplingConfig(40, n_samples_per_prompt=3)


def endless(family):
    model = copy.deepcopy(reference(family))
    model.generation_config.eos_token_id = None
    return model


@pytest.mark.parametrize("family", ["llama", "gemma3", "llama4", "qwen3_5", "kimi_linear", "granite_hybrid"])
def test_rows_have_the_bits_of_the_paged_engine_whatever_the_memory_held(family, open_llm):
    rollout = open_rollout(endless(family), eos=None, max_num_batched_tokens=21, cache_memory="8MiB")
    for pool in rollout._model.cache.budget.pools:
        pool.memory.units.fill(0xFF)  # NaN in every float type
    completions = rollout.complete(PROMPTS, SamplingConfig(130, n_samples_per_prompt=2))
    llm = open_llm(family)
    for row, completion in enumerate(completions):
        tokens = PROMPTS[row // 2] + completion.token_ids
        [output] = llm.generate([tokens], SamplingParams(max_tokens=0, prompt_logprobs=0))
        scored = zip(output.prompt_logprobs[-130:], completion.token_ids, strict=True)
        assert completion.logprobs == [logprobs[token].logprob for logprobs, token in scored]


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("qwen3", [("attention", (2, 2, 320, 32))] * 2),
        ("gemma3", [("window", (2, 2, 96, 24)), ("attention", (2, 2, 320, 24))]),
        (
            "kimi_linear",
            [("recurrent", (2, 3, 19, 19)), ("latent", (2, 1, 320, 43)), ("recurrent", (2, 3, 19, 19))],
        ),
    ],
)
def test_each_layer_reserves_what_its_spec_asks_for(family, layers):
    rollout = open_rollout(reference(family))
    rollout.complete([[1, 2, 3]], SamplingConfig(300, n_samples_per_prompt=2))
    assert [(layer.kind, layer.shape) for layer in rollout.stats.layers] == layers


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_nothing_is_allocated_once_prefill_begins(family, monkeypatch):
    rollout, sizes = open_rollout(reference(family)), []
    executor = rollout._model.executors["main"]

    def begin_prefill(step):
        monkeypatch.delattr(Pool, "allocate")
        del executor.run
        sizes.append(rollout.cache_bytes)
        return executor.run(step)

    class WatchedLoop(_native.DecodeLoop):
        def run(self, plan, pool, _):
            assert plan is executor._plan
            sizes.append(rollout.cache_bytes)
            return super().run(plan, pool, 1)

    executor.run = begin_prefill
    monkeypatch.setattr(_native, "DecodeLoop", WatchedLoop)
    rollout.complete(PROMPTS, SAMPLED)
    assert sizes == [rollout.stats.reserved_bytes] * 41


def test_equal_prompts_share_a_prefill_and_finished_rows_leave_the_step():
    model = endless("llama")
    model.generation_config.eos_token_id = list(range(30))
    rollout = open_rollout(model)
    lengths = [len(completion.token_ids) for completion in rollout.complete(PROMPTS * 2, SAMPLED)]
    stats = rollout.stats
    assert (stats.num_waves, stats.num_prefill_tokens) == (1, sum(len(prompt) - 1 for prompt in PROMPTS))
    assert stats.num_decode_steps == max(lengths)
    assert stats.num_decode_tokens == sum(lengths) < len(lengths) * max(lengths) / 2


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_waves_and_threads_change_no_bit(family):
    model = reference(family)
    whole = open_rollout(model, cache_memory="8MiB")
    expected = whole.complete(PROMPTS, SAMPLED)
    assert whole.stats.num_waves == 1
    assert first_call(whole, PROMPTS, replace(SAMPLED, continuous_batch_size=5)) == expected
    assert whole.stats.num_waves == 3
    budget = whole.stats.reserved_bytes * 2 // 3
    for options in (
        {"cache_memory": budget},
        {"max_num_seqs": 2, "threads": 2},
        {"max_num_batched_tokens": 7},
    ):
        rollout = open_rollout(model, **options)
        assert rollout.complete(PROMPTS, SAMPLED) == expected
        assert rollout.stats.num_waves > 1
        assert rollout.cache_bytes <= options.get("cache_memory", rollout.cache_bytes)


def test_a_row_that_the_budget_cannot_hold_is_refused():
    rollout = open_rollout(reference("mistral"), cache_memory="64KiB", max_num_batched_tokens=8)
    with refused("row 1 needs .* bytes of cache.*raise cache_memory"):
        rollout.complete(PROMPTS[::3], SamplingConfig(90))
    with refused("the cache budget of 65536 bytes holds .*raise cache_memory"):
        open_rollout(reference(), cache_memory="64KiB").complete(PROMPTS, SAMPLED)
    assert rollout.complete(PROMPTS[:1], SamplingConfig(90))


def test_released_memory_goes_back_to_the_system_and_comes_again():
    rollout = open_rollout(reference("qwen3_5"), cache_memory="8MiB")
    expected = rollout.complete(PROMPTS, SAMPLED)
    cache = rollout._model.cache
    views = [cache.pools[track].memory.units for track in cache.layout.required_tracks]
    assert rollout.cache_bytes and all(view.any() for view in views)
    rollout.release_cache()
    assert not rollout.cache_bytes and not any(view.any() for view in views)  # unmapped pages read as zero
    assert first_call(rollout, PROMPTS, SAMPLED) == expected


def test_threads_sleep_between_rollouts_and_end_at_shutdown():
    model, tasks = reference(), Path("/proc/self/task")
    before, python_threads = set(tasks.iterdir()), threading.active_count()
    rollout = open_rollout(model, threads=2)
    rollout.complete(PROMPTS, SamplingConfig(2))
    [helper] = set(tasks.iterdir()) - before
    assert threading.active_count() == python_threads
    deadline = time.monotonic() + 30
    while "sleeping" not in (helper / "status").read_text():
        assert time.monotonic() < deadline
    rollout.shutdown()
    while helper.exists():
        assert time.monotonic() < deadline
