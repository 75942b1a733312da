"""The policy, against a simulated clock."""

import itertools
import random
from types import SimpleNamespace

import pytest

from sennit import SamplingParams
from sennit.engine import guessing
from sennit.engine.policy import RowCosts
from sennit.program.program import Work
from tests.support import drafters, engine
from tests.support.checkpoints import checkpoint, scripted_checkpoint
from tests.support.families import VOCAB_SIZE
from tests.support.logprobs import random_tokens

PROMPT = random_tokens(40)
PARAMS = SamplingParams(max_tokens=250, seed=1, ignore_eos=True)
GUESS, PREFILL = 0.08, 0.015  # a pass of the drafter and each further row of it, in plain steps


def bound_by_memory(num_rows):
    return 1 + 0.04 * (num_rows - 1)


def bound_by_arithmetic(num_rows):
    return num_rows


class Simulation:
    """An engine whose steps take the time that `cost` says, and whose drafter is right as `chance` says."""

    def __init__(self, open_llm, monkeypatch, chance, cost=bound_by_memory, model="llama"):
        self.now, self.num_passes, self.text, rng = 0.0, 0, [], random.Random(0)
        self._plain = open_llm(model, speculation=False)
        self.llm = open_llm(model, draft_model=checkpoint("llama-biased"))
        monkeypatch.setattr(guessing, "time", SimpleNamespace(perf_counter=lambda: self.now))
        speculator = engine.on_engine(self.llm, lambda core: core._speculator)
        speculator.policy.guess._expected, speculator.policy.prefill._expected = GUESS, PREFILL
        drafter, end_step = speculator.guesser.drafter, speculator.end_step
        run, guess = drafter._pass, drafter.guess

        def timed_step(chunks, _):
            seconds = cost(sum(1 + len(chunk.draft) for chunk in chunks))
            self.now += seconds
            end_step(chunks, seconds * rng.uniform(0.95, 1.05))

        def timed_pass(name, step, rows):
            self.now += GUESS + PREFILL * (len(step.tokens) - 1)
            self.num_passes += 1
            run(name, step, rows)

        def steered(chunks, drafts):
            position = chunks[0].end + len(drafts[0])
            confidence = chance(position, rng)
            token = (self.text[position] + (rng.random() >= confidence)) % VOCAB_SIZE
            return [each._replace(token=token, confidence=confidence) for each in guess(chunks, drafts)]

        speculator.end_step, drafter._pass, drafter.guess = timed_step, timed_pass, steered

    def speed(self, prompt=PROMPT, params=PARAMS):
        """Over that of plain decoding."""
        reply = self._plain.generate([prompt], params)[0].outputs[0].token_ids
        self.text, started = prompt + reply, self.now
        assert self.llm.generate([prompt], params)[0].outputs[0].token_ids == reply
        return len(reply) / (self.now - started)


def best_fixed_speed(chance):
    speeds = (sum(chance**i for i in range(k + 1)) / (bound_by_memory(k + 1) + k * GUESS) for k in range(12))
    return max(speeds)


@pytest.fixture
def simulate(open_llm, monkeypatch):
    return lambda *arguments, **options: Simulation(open_llm, monkeypatch, *arguments, **options)


def test_a_steady_drafter_gets_near_the_best_fixed_length(simulate):
    assert simulate(lambda *_: 0.7).speed() > 0.88 * best_fixed_speed(0.7)


def test_confidence_beats_every_fixed_length(simulate):
    assert simulate(lambda _, rng: 0.99 if rng.random() < 2 / 3 else 0.12).speed() > best_fixed_speed(0.7)


def test_a_useless_drafter_costs_under_5_percent(simulate):
    assert simulate(lambda *_: 0).speed() > 0.95


def test_one_reply_teaches_that_rows_are_too_dear(simulate):
    simulation = simulate(lambda *_: 0.7, bound_by_arithmetic)
    assert simulation.speed() > 0.88 and simulation.speed(random_tokens(40, seed=1)) > 0.95


def test_a_drafter_that_was_useless_is_tried_again(simulate):
    chances = [0]
    simulation = simulate(lambda *_: chances[-1])
    simulation.speed()
    chances.append(0.9)
    assert simulation.speed(random_tokens(9, seed=1)) > 2


def test_a_long_prompt_is_not_read_for_a_short_reply(simulate):
    simulation = simulate(lambda *_: 0.7)
    simulation.speed(random_tokens(900), SamplingParams(max_tokens=12, seed=1, ignore_eos=True))
    assert not simulation.num_passes


def test_lookup_takes_over_while_a_reply_quotes(simulate, tmp_path):
    text = list(range(60, 125))
    simulation = simulate(lambda *_: 0.7, model=scripted_checkpoint(tmp_path, [*text, text[0]]))
    assert simulation.speed(text + text[:1], SamplingParams(max_tokens=250, temperature=0)) > 6
    assert simulation.num_passes < 15


def test_16_streams_never_run_the_drafter(open_llm):
    llm = drafters.mtp("qwen3_5").open(open_llm)
    llm.generate(
        [random_tokens(9, seed) for seed in range(16)], SamplingParams(max_tokens=9, ignore_eos=True)
    )
    assert llm.stats().cache_group_bytes["draft"] == 0 == llm.stats().num_drafted_tokens


@pytest.mark.parametrize("seed", range(3))
def test_costs_are_learned_through_noise_drift_and_stalls(seed):
    true, rng = [0, 146, 151, 231, 244, 250, 261], random.Random(seed)
    costs = RowCosts(Work(weight_bytes=1))
    for step in range(600):
        rows, stall = rng.randint(1, 6), 5 if step % 50 == 9 else 1
        costs.observe([step // 100], rows, true[rows] * (1 + step / 200) * rng.uniform(0.97, 1.03) * stall)
    assert costs.by_rows[1:7] == pytest.approx([each / true[1] for each in true[1:]], rel=0.1)
    assert all(low <= high for low, high in itertools.pairwise(costs.by_rows))
