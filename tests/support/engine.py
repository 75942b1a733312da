"""Driving an engine step by step, which the public interface doesn't allow."""

from collections import Counter, deque

from sennit import HiddenStatesParams, SamplingParams
from sennit.cache.key import Provenance
from sennit.cache.manager import sequence_bytes
from sennit.cache.pool import Budget
from sennit.engine.speculation import MAX_DRAFT_TOKENS
from tests.support.families import VOCAB_SIZE
from tests.support.logprobs import bits

MAX_PROMPT_TOKENS, MAX_REPLY_TOKENS = 130, 30
MAX_STEP_TOKENS = 48
EVERY_DRAFT_LENGTH = set(range(MAX_DRAFT_TOKENS + 1))
_MAX_STEPS = 20_000
SIMULATED = Provenance(weights="none", options=(), backend="simulated", build="")


def on_engine(llm, script):
    """Run `script(core)` on the engine's thread. The only steps meanwhile are those that it takes."""
    return llm.engine._thread.post(script).result()


def make_request(llm, tokens, params):
    return llm.engine.prepare(llm.engine.intake.prompt(tokens), params)


def required_pools(core):
    """The pools that every sequence uses, which leaves out that of the taps."""
    cache = core.model.cache
    return [cache.pools[track] for track in cache.layout.required_tracks]


def fill_with_nan(core):
    for pool in core.model.cache.budget.pools:
        pool.memory.units.fill(0xFF)


def budget_for(llm, num_tokens):
    layout = on_engine(llm, lambda core: core.model.cache.layout)
    return sequence_bytes(layout, Budget(1), num_tokens, MAX_STEP_TOKENS)


def assert_same_start(output, expected):
    """All that `output` holds is in `expected`, and all of `expected` unless it was aborted."""
    for sample, solo in zip(output.outputs, expected.outputs, strict=True):
        length = len(sample.token_ids) if sample.finish_reason == "abort" else None
        assert sample.token_ids == solo.token_ids[:length]
        assert bits(sample.logprobs) == bits(solo.logprobs[:length])
        if output.finished and solo.hidden_states is not None:
            assert sample.hidden_states.tobytes() == solo.hidden_states.tobytes()
    if expected.prompt_logprobs is not None:
        length = None if output.finished else len(output.prompt_logprobs)
        assert bits(output.prompt_logprobs[1:]) == bits(expected.prompt_logprobs[1:length])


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


def churn(core, requests, rng, *, disturbance=0.1, abort_at=None):
    """Run requests to their end, with random arrivals, step sizes, preemptions and aborts.

    If chance has aborted nothing by step `abort_at`, an abort follows then. Each step must make progress:
    the oldest running sequence gives way to no other, and two steps in a row never compute nothing.
    """
    pending, scheduler, budget = deque(requests), core.scheduler, core.model.cache.budget
    num_idle = 0
    for step in range(_MAX_STEPS):
        while pending and (not core.has_work or rng.random() < 0.12):
            core.add(pending.popleft())
        if not core.has_work:
            return
        oldest, num_steps = next(iter(scheduler.running), None), core._num_steps
        core.step(rng.choice([1, 2, 3, 11, 13, 16, 17, rng.randint(1, MAX_STEP_TOKENS), MAX_STEP_TOKENS]))
        num_idle = num_idle + 1 if core._num_steps == num_steps else 0
        assert num_idle < 2
        assert oldest is None or oldest.lease or oldest.output.finish_reason or oldest.stalled_at >= 0
        assert budget.committed_bytes <= budget.limit_bytes
        if scheduler.running and rng.random() < disturbance:
            scheduler.preempt(rng.choice(list(scheduler.running)))
        is_due = abort_at is not None and step >= abort_at
        if core.has_work and (is_due or rng.random() < disturbance / 5):
            abort_at = None
            core.abort(rng.choice([*scheduler.running, *scheduler.waiting]).request)
    raise AssertionError(f"the requests were not done after {_MAX_STEPS} steps")


def assert_nothing_is_held(core):
    """Every unit is free or evictable. Empties the cache."""
    cache = core.model.cache
    assert not core.has_work
    cache.evict_all()
    assert not any(pool.num_live for pool in cache.budget.pools)
    assert cache.budget.live_slabs == 0


def drafting_freely(llm):
    """Time is worth nothing to its policy, so every draft is as long as it can be."""
    on_engine(llm, lambda core: core._speculator).policy.rate = lambda num_rows: 0.0
    return llm


def without_clock(llm):
    """Its policy keeps the costs that it starts with, so its drafts don't depend on the machine."""
    on_engine(llm, lambda core: core._speculator).policy.rows.observe = lambda *_: None
    return llm


class ScriptedDrafts:
    """A proposer that knows the replies, and goes wrong after each number of tokens in turn."""

    def __init__(self, outputs=()):
        self.texts = [out.prompt_token_ids + sample.token_ids for out in outputs for sample in out.outputs]
        self.verified = Counter()  # steps, by the tokens drafted and accepted
        self.num_plain_steps = 0  # that came straight after an accepted draft

    @property
    def accepted_lengths(self):
        return {accepted for drafted, accepted in self.verified if drafted}

    def choose(self, context):
        """How many tokens to get right: the length that has happened least. None drafts nothing."""
        counts = Counter()
        for (drafted, accepted), count in self.verified.items():
            counts[accepted] += count if drafted else 0
        if context.state.get("has_accepted") and self.num_plain_steps < counts[1]:
            return None
        return min(range(context.limit, -1, -1), key=counts.__getitem__)

    def propose(self, context):
        known, num_right = context.token_ids, self.choose(context)
        text = next((text for text in self.texts if text[: len(known)] == known), known)
        draft = [] if num_right is None else text[len(known) :][: context.limit]
        if draft and num_right < len(draft):
            draft[num_right] = (draft[num_right] + 1) % VOCAB_SIZE
        context.state["has_accepted"] = bool(draft and num_right)
        return draft

    def attach(self, llm):
        """Watch the steps of the LLM that has this proposer, and switch off its adaptive draft length."""
        speculator = on_engine(llm, lambda core: core._speculator)
        observe, has_accepted = speculator.observe, set()

        def watch(chunk, num_accepted):
            self.verified[len(chunk.draft), num_accepted] += 1
            self.num_plain_steps += chunk.lease in has_accepted and not chunk.draft
            (has_accepted.add if num_accepted else has_accepted.discard)(chunk.lease)
            observe(chunk, num_accepted)

        speculator.observe = watch
        return drafting_freely(llm)


class RightDrafts(ScriptedDrafts):
    def choose(self, context):
        return context.limit
