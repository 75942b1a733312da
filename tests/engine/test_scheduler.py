"""The scheduler and the cache, with a model that is only integers."""

import dataclasses
import random
from types import SimpleNamespace

import pytest

from sennit import SamplingParams
from sennit._native import PAGE_TOKENS
from sennit.cache.manager import CacheManager
from sennit.cache.specs import CacheLayout, PagedSpec, count_pages
from sennit.engine.core import EngineCore
from sennit.engine.options import EngineOptions
from sennit.engine.request import Prompt, Request
from tests.support import engine
from tests.support.families import VOCAB_SIZE

PAGE_BYTES = 1 << 16  # no smaller than a slab, so that a budget is a number of pages


def digest(tokens):
    state = 0
    for token in tokens:
        yield (state := hash((state, token)))


class SimulatedRunner:
    """A row holds a digest of the tokens up to it. Each step checks every row that attention would read."""

    def __init__(self):
        self.pages = {}
        self.steps = []

    def run(self, chunks):
        assert chunks, "a step without work"
        self.steps.append([(chunk.sequence.request, chunk.start, chunk.end) for chunk in chunks])
        for chunk in chunks:
            if (copy := chunk.lease.holdings[0].copy) is not None:
                self.pages[copy[1]] = dict(self.pages[copy[0]])
        expected = [list(digest(chunk.sequence.tokens[: chunk.end])) for chunk in chunks]
        for chunk, rows in zip(chunks, expected, strict=True):
            for position in range(chunk.start, chunk.end):
                self._page(chunk, position)[position % PAGE_TOKENS] = rows[position]
        for chunk, rows in zip(chunks, expected, strict=True):
            assert [self._page(chunk, at)[at % PAGE_TOKENS] for at in range(chunk.end)] == rows
        return [
            [(rows[-1] % VOCAB_SIZE, None)]
            if chunk.sequence.sampler and chunk.end == len(chunk.sequence.tokens)
            else []
            for chunk, rows in zip(chunks, expected, strict=True)
        ]

    def apply_accepted(self, chunks):
        assert not any(chunk.draft for chunk in chunks)

    def _page(self, chunk, position):
        return self.pages.setdefault(chunk.lease.holdings[0].table[position // PAGE_TOKENS], {})


def simulated_core(num_pages=100, **options):
    layout = CacheLayout()
    layout.declare(PagedSpec("rows", PAGE_BYTES, (1,)))
    cache = CacheManager(layout, num_pages * PAGE_BYTES)
    return EngineCore(
        SimpleNamespace(
            options=EngineOptions(speculation=False, **options), cache=cache, runner=SimulatedRunner()
        )
    )


def new_request(tokens, params):
    prompt, length = Prompt(list(tokens)), len(tokens) + params.max_tokens
    return Request(prompt, params, max_length=length, end_tokens=frozenset(), tokenizer=None)


def add(core, tokens, **params):
    core.add(request := new_request(tokens, SamplingParams(**params)))
    return request


def drain(core):
    while core.has_work:
        core.step()
    return core.model.runner.steps


@pytest.mark.parametrize("seed", range(24))
def test_random_load_reads_only_its_own_rows_and_leaks_nothing(seed):
    rng = random.Random(seed)
    one_sequence = count_pages(engine.MAX_PROMPT_TOKENS + engine.MAX_REPLY_TOKENS)
    core = simulated_core(
        one_sequence * rng.choice([1, 1, 2, 20]),
        max_num_seqs=(max_num_seqs := rng.choice([1, 3, 64])),
        enable_prefix_caching=seed % 4 > 0,
    )
    requests = [
        new_request(tokens, dataclasses.replace(params, prompt_logprobs=None))
        for tokens, params in engine.random_jobs(rng, 30)
    ]
    engine.churn(core, requests, rng, disturbance=rng.choice([0, 0.2]))

    for request in requests:
        lengths = {len(sample.token_ids) for sample in request.output.outputs}
        assert request.future.cancelled() or lengths == {request.params.max_tokens}
    assert max(map(len, core.model.runner.steps)) <= max_num_seqs
    assert (core.scheduler.num_cached_tokens > 0) == core.model.options.enable_prefix_caching
    engine.assert_nothing_is_held(core)


def test_a_long_prompt_is_chunked_while_others_keep_decoding():
    core = simulated_core(max_num_batched_tokens=10)
    short, long = add(core, [1, 2], max_tokens=4), add(core, range(100, 125), max_tokens=1)
    assert drain(core) == [
        [(short, 0, 2), (long, 0, 8)],
        [(short, 2, 3), (long, 8, 17)],
        [(short, 3, 4), (long, 17, 25)],
        [(short, 4, 5)],
    ]


def test_a_waiting_request_takes_a_finished_ones_place_at_once():
    core = simulated_core(max_num_seqs=2)
    first, second, third = (add(core, [length], max_tokens=length) for length in (1, 3, 2))
    batches = [[request for request, _, _ in step] for step in drain(core)]
    assert batches == [[first, second], [second, third], [second, third]]


def test_the_newest_sequence_gives_way_when_memory_runs_out():
    core = simulated_core(num_pages=4)
    old, new = (add(core, [token], max_tokens=3 * PAGE_TOKENS) for token in (1, 2))
    has_old = [any(request is old for request, _, _ in step) for step in drain(core)]
    assert core.scheduler.num_preemptions == 1
    assert has_old[: 3 * PAGE_TOKENS] == [True] * 3 * PAGE_TOKENS
    assert old.output.finished and new.output.finished


@pytest.mark.parametrize(("num_requests", "n"), [(4, 1), (1, 4)])
def test_a_common_prefix_is_computed_once(num_requests, n):
    core = simulated_core()
    for last in range(num_requests):
        add(core, [*range(100), last], n=n, max_tokens=1)
    assert sum(end - start for step in drain(core) for _, start, end in step) == 100 + 4


def test_an_aborted_prefill_keeps_what_it_computed():
    core = simulated_core(max_num_batched_tokens=37)
    aborted = add(core, range(100))
    core.step()
    core.abort(aborted)
    again = add(core, range(100))
    drain(core)
    assert aborted.future.cancelled() and again.output.num_cached_tokens == 37
