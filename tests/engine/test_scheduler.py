"""The scheduler and the cache, with a model that is only integers."""

import dataclasses
import itertools
import random
from types import SimpleNamespace

import pytest

from sennit import SamplingParams
from sennit.backends.cpu import CpuBackend
from sennit.cache.manager import CacheManager
from sennit.cache.specs import CacheLayout, PagedSpec
from sennit.engine.core import EngineCore
from sennit.engine.queue import Share
from sennit.engine.request import Prompt, Request, Sequence
from sennit.options import EngineOptions
from sennit.program.limits import PAGE_TOKENS, count_pages
from sennit.program.step import Status, StepResult
from tests.support import engine
from tests.support.families import VOCAB_SIZE

PAGE_BYTES = 1 << 16  # no smaller than a slab, so that a budget is a number of pages


def digest(tokens):
    state = 0
    for token in tokens:
        yield (state := hash((state, token)))


class SimulatedExecutor:
    """A row holds a digest of the tokens up to it. Each step checks every row that attention would read.

    Like a real executor, it knows tables only from the changes that it has been sent.
    """

    def __init__(self):
        self.pages, self.tables = {}, {}
        self.steps = []
        self.scheduler = None  # for saying what the rows should be

    def run(self, step):
        assert step.seats and not step.picked_rows, "a step without work, or with drafts"
        self.tables.update({seat: [] for seat in step.arrivals})
        for seat, _, first, entries in step.each_table_change():
            assert first <= len(self.tables[seat])
            self.tables[seat][first:] = entries
        for source, target in zip(step.copies[1::3], step.copies[2::3], strict=True):
            self.pages[target] = dict(self.pages[source])

        seated = {sequence.seat: sequence for sequence in self.scheduler.running}
        assert len(seated) == len(self.scheduler.running)
        spans, digests = [], []
        for seat, start, rows in zip(
            step.seats, step.positions, itertools.pairwise(step.row_starts), strict=True
        ):
            tokens = seated[seat].tokens[:start] + step.tokens[slice(*rows)]
            assert tokens == seated[seat].tokens[: len(tokens)]
            spans.append((seat, start, list(digest(tokens))))
            digests += spans[-1][2][start:]
        self.steps.append([(seated[seat].request, start, len(rows)) for seat, start, rows in spans])
        for seat, start, rows in spans:
            for position in range(start, len(rows)):
                self._page(seat, position)[position % PAGE_TOKENS] = rows[position]
        for seat, _, rows in spans:
            assert [self._page(seat, at)[at % PAGE_TOKENS] for at in range(len(rows))] == rows
        tokens = [digests[row] % VOCAB_SIZE for row in step.output_rows]
        return StepResult(tokens, [Status.OK] * len(tokens), {}, 0.0)

    def _page(self, seat, position):
        return self.pages.setdefault(self.tables[seat][position // PAGE_TOKENS], {})


def simulated_core(num_pages=100, **options):
    layout, executor = CacheLayout(), SimulatedExecutor()
    layout.declare(PagedSpec("rows", PAGE_BYTES, (1,)))
    model = SimpleNamespace(
        options=EngineOptions(speculation=False, **options),
        cache=CacheManager(layout, num_pages * PAGE_BYTES, CpuBackend()),
        provenance=engine.SIMULATED,
        executors={"main": executor},
        drafter=None,
    )
    core = EngineCore(model)
    executor.scheduler = core.scheduler
    return core


def new_request(tokens, params):
    prompt, length = Prompt(list(tokens)), len(tokens) + params.max_tokens
    return Request(prompt, params, max_length=length, end_tokens=frozenset(), tokenizer=None)


def add(core, tokens, **params):
    core.add(request := new_request(tokens, SamplingParams(**params)))
    return request


def drain(core):
    while core.has_work:
        core.step()
    return core.model.executors["main"].steps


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
    assert max(map(len, core.model.executors["main"].steps)) <= max_num_seqs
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


def add_together(core, prompts, **params):
    requests = [new_request(tokens, SamplingParams(**params)) for tokens in prompts]
    share = Share(requests)
    for request in requests:
        core.add(request, share)
    return requests


def count_steps_until(core, is_done):
    for count in range(2000):
        if is_done():
            return count
        core.step()
    raise AssertionError("it never happened")


CROWDS = {
    "samples": lambda core: add(core, [1], n=64, max_tokens=200),
    "prompts": lambda core: add_together(core, [[token] * 40 for token in range(64)], max_tokens=200),
    "calls": lambda core: [add(core, [token], max_tokens=200) for token in range(64)],
    "long prompts": lambda core: [add(core, [token] * 500, max_tokens=200) for token in range(64)],
}


@pytest.mark.parametrize("num_pages", [44, 1000], ids=["memory is full", "seats are full"])
@pytest.mark.parametrize("crowd", CROWDS)
def test_a_brief_request_passes_any_crowd(crowd, num_pages):
    core = simulated_core(num_pages, max_num_seqs=32, max_num_batched_tokens=64)
    CROWDS[crowd](core)
    for _ in range(30):
        core.step()
    assert core.scheduler.waiting
    assert count_steps_until(core, add(core, range(100, 130), max_tokens=1).future.done) <= 2


@pytest.mark.parametrize("crowd", ["samples", "prompts"])
def test_two_large_calls_get_equal_seats(crowd):
    core = simulated_core(1000, max_num_seqs=16)
    CROWDS[crowd](core)
    count_steps_until(core, lambda: len(core.scheduler.running) == 16)
    second = add(core, [200], n=64, max_tokens=200)
    for _ in range(10):
        core.step()
    assert second.share.num_running == 8 and len(core.scheduler.running) == 16
    assert core.scheduler.num_preemptions == 8


def test_a_flood_of_brief_requests_stops_nobody():
    core = simulated_core(max_num_seqs=4)
    long = [add(core, [token], max_tokens=40) for token in range(6)]

    def flood():
        for _ in range(2):
            add(core, [99], max_tokens=8)
        return all(request.future.done() for request in long)

    assert count_steps_until(core, flood) < 6 * 40


def test_an_abort_looks_at_no_other_sequence(monkeypatch):
    core, comparisons = simulated_core(), []
    monkeypatch.setattr(Sequence, "__eq__", lambda self, other: comparisons.append(self) or self is other)
    requests = [add(core, [1]) for _ in range(200)]
    for request in reversed(requests):
        core.abort(request)
    assert not comparisons and not core.has_work


def test_an_aborted_prefill_keeps_what_it_computed():
    core = simulated_core(max_num_batched_tokens=37)
    aborted = add(core, range(100))
    core.step()
    core.abort(aborted)
    again = add(core, range(100))
    drain(core)
    assert aborted.future.cancelled() and again.output.num_cached_tokens == 37
