"""The pacer over the real scheduler, on a simulated machine whose steps cost what their arithmetic does."""

from collections import Counter
from typing import NamedTuple

import pytest

from sennit import SamplingParams
from sennit.backends.cpu import CpuBackend
from sennit.cache.manager import CacheManager
from sennit.cache.specs import CacheLayout, PagedSpec
from sennit.engine.pacer import Pacer
from sennit.engine.request import Prompt, Request
from sennit.engine.scheduler import Scheduler
from sennit.program.program import Work
from tests.support.engine import SIMULATED

# About a model of 360M parameters: at 4,096 tokens, attention costs nearly as much as the weights.
WORK = Work(flops=6e8, head_flops=1e8, attention=Counter({None: 1.2e5}))
BOUND, MAX_TOKENS, PAGE_BYTES = 0.1, 512, 1 << 16
SLACK = 1.1


class Step(NamedTuple):
    seconds: float
    num_decoded: int
    num_prefilled: int


class Machine:
    def __init__(self, flop_rate=2e11, least_seconds=0.02):
        """No step takes less than `least_seconds`, the time to read the weights."""
        layout = CacheLayout()
        layout.declare(PagedSpec("rows", PAGE_BYTES, (1,)))
        self.scheduler = Scheduler(
            CacheManager(layout, 2000 * PAGE_BYTES, CpuBackend()), SIMULATED, 64, prefix_caching=True
        )
        self.pacer = Pacer(WORK, BOUND)
        self.flop_rate, self.least_seconds = flop_rate, least_seconds

    def add(self, tokens, max_tokens=1, **params):
        params = SamplingParams(max_tokens=max_tokens, **params)
        length = len(tokens) + max_tokens
        request = Request(Prompt(tokens), params, max_length=length, end_tokens=frozenset(), tokenizer=None)
        self.scheduler.add(request)
        return request.sequences[0]

    def start_streams(self, count=4):
        streams = [self.add([100 + i] * 20, max_tokens=3000) for i in range(count)]
        while not all(len(stream.output.token_ids) > 2 for stream in streams):
            self.step()

    def step(self):
        chunks = self.scheduler.schedule(self.pacer.limit(self.scheduler, MAX_TOKENS))
        num_decoded = sum(chunk.sequence.is_decoding for chunk in chunks)
        num_outputs = sum(
            chunk.end - chunk.start
            if chunk.sequence.first_unscored is not None
            else chunk.end == len(chunk.sequence.tokens)
            for chunk in chunks
        )
        flops = sum(WORK.token_flops(at + 1) for chunk in chunks for at in range(chunk.start, chunk.end))
        seconds = max(self.least_seconds, (flops + num_outputs * WORK.head_flops) / self.flop_rate)
        self.pacer.observe(chunks, num_outputs, seconds)
        for chunk in chunks:
            self.scheduler.commit(chunk)
            if chunk.end == len(chunk.sequence.tokens):
                chunk.sequence.append(0, None)
                if chunk.sequence.output.finish_reason:
                    self.scheduler.finish(chunk.sequence)
        return Step(seconds, num_decoded, sum(chunk.end - chunk.start for chunk in chunks) - num_decoded)

    def finish(self, sequence):
        steps = []
        while not sequence.output.finish_reason:
            steps.append(self.step())
        return steps


def longest(steps):
    return max(step.seconds for step in steps)


def test_a_prompt_alone_takes_whole_steps():
    machine = Machine()
    steps = machine.finish(machine.add([1] * 4096))
    assert [step.num_prefilled for step in steps] == [MAX_TOKENS] * 8
    assert longest(steps) > 10 * BOUND


@pytest.mark.parametrize("flop_rate", [2e11, 1e12, 4e12])
@pytest.mark.parametrize("params", [{}, {"prompt_logprobs": 0}])
def test_a_long_prompt_fills_the_bound_and_no_stream_misses_a_step(flop_rate, params):
    machine = Machine(flop_rate)
    machine.start_streams()
    steps = machine.finish(machine.add([1] * 4096, **params))
    assert longest(steps) <= SLACK * BOUND
    assert all(step.num_decoded == 4 for step in steps)
    assert sum(step.seconds for step in steps) >= 0.7 * BOUND * len(steps)


def test_a_prompt_that_resumes_deep_in_the_cache_is_bounded_too():
    machine = Machine()
    machine.finish(machine.add([1] * 6000))
    machine.start_streams()
    steps = machine.finish(machine.add([1] * 6000 + [2] * 200))
    assert sum(step.num_prefilled for step in steps) < 300
    assert longest(steps) <= SLACK * BOUND


def test_a_preempted_stream_is_recomputed_within_the_bound():
    machine = Machine()
    machine.start_streams()
    sequence = machine.add([1] * 1000, max_tokens=20)
    while len(sequence.output.token_ids) < 5:
        machine.step()
    machine.scheduler.preempt(sequence)
    machine.scheduler.finish(next(iter(machine.scheduler.running)))  # only a departure lets it back in
    machine.scheduler.cache.evict_all()
    steps = machine.finish(sequence)
    assert sum(step.num_prefilled for step in steps) >= 1000
    assert longest(steps) <= SLACK * BOUND


def test_steps_shrink_when_the_machine_slows():
    machine = Machine(1e12)
    machine.start_streams()
    sequence = machine.add([1] * 4096)
    for _ in range(5):
        machine.step()
    machine.flop_rate /= 3
    steps = machine.finish(sequence)
    assert steps[0].seconds > 2 * BOUND
    assert longest(steps[10:]) <= SLACK * BOUND


def test_where_decoding_alone_exceeds_the_bound_a_prefill_gets_as_long_again():
    machine = Machine(1e11)
    machine.start_streams(32)
    decode_seconds = machine.step().seconds
    steps = machine.finish(machine.add([1] * 1000))
    assert decode_seconds > 2 * BOUND
    assert 1.7 * decode_seconds < longest(steps) <= SLACK * 2 * decode_seconds


def test_a_prefill_advances_however_slow_the_machine():
    machine = Machine(1e8)
    machine.start_streams(1)
    assert [step.num_prefilled for step in machine.finish(machine.add([1] * 80))] == [8] * 10
