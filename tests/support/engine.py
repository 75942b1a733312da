"""Driving an engine step by step, which the public interface doesn't allow."""

from collections import deque

from sennit import HiddenStatesParams, SamplingParams
from tests.support.families import VOCAB_SIZE

MAX_PROMPT_TOKENS, MAX_REPLY_TOKENS = 130, 30
MAX_STEP_TOKENS = 48
_MAX_STEPS = 20_000


def on_engine(llm, script):
    """Run `script(core)` on the engine's thread. The only steps meanwhile are those that it takes."""
    return llm._engine.post(script).result()


def make_request(llm, tokens, params):
    return llm._intake.request(llm._intake.prompt(tokens), params)


def random_jobs(rng, count):
    """Prompts with their parameters. Many repeat an earlier prompt, extend it or part from it."""
    jobs = []
    for seed in range(count):
        earlier = rng.choice(jobs)[0] if jobs else []
        shared = rng.choice([[], earlier, earlier, earlier[: rng.randint(0, len(earlier))]])
        num_new = max(rng.choice([0, 1, rng.randint(2, 20), rng.randint(20, 100)]), not shared)
        taps = HiddenStatesParams(
            layers=rng.choice([[1], [1], [-1, 1], ["norm", 0]]), include_output_tokens=rng.random() < 0.5
        )
        params = SamplingParams(
            n=rng.choice([1, 1, 1, 3]),
            max_tokens=max(rng.randint(-4, MAX_REPLY_TOKENS), 0),
            temperature=rng.choice([0, 0.7, 1]),
            top_p=rng.choice([1, 0.9]),
            frequency_penalty=rng.choice([0, 0.5]),
            seed=seed,
            logprobs=-1,
            prompt_logprobs=rng.choice([None, None, None, -1]),
            hidden_states=rng.choice([None, None, taps]),
        )
        jobs.append(((shared + rng.choices(range(VOCAB_SIZE), k=num_new))[:MAX_PROMPT_TOKENS], params))
    return jobs


def churn(core, requests, rng, *, disturbance=0.1):
    """Run requests to their end, with random arrivals, step sizes, preemptions and aborts."""
    pending, scheduler, budget = deque(requests), core.scheduler, core.model.cache.budget
    for _ in range(_MAX_STEPS):
        while pending and (not core.has_work or rng.random() < 0.12):
            core.add(pending.popleft())
        if not core.has_work:
            return
        core.step(rng.choice([1, 2, 3, 11, 13, 16, 17, rng.randint(1, MAX_STEP_TOKENS), MAX_STEP_TOKENS]))
        assert budget.committed_bytes <= budget.limit_bytes
        if scheduler.running and rng.random() < disturbance:
            scheduler.preempt(rng.choice(list(scheduler.running)))
        if core.has_work and rng.random() < disturbance / 5:
            core.abort(rng.choice([*scheduler.running, *scheduler.waiting]).request)
    raise AssertionError(f"the requests were not done after {_MAX_STEPS} steps")


def assert_nothing_is_held(core):
    """Every unit is free or evictable. Empties the cache."""
    cache = core.model.cache
    assert not core.has_work
    cache.evict_all()
    assert not any(pool.num_live for pool in cache.budget.pools)
    assert cache.budget.live_slabs == 0
