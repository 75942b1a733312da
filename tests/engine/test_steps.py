"""What the engine sends to an executor, and what it makes of the answer."""

import itertools
import json
import re

import pytest

from sennit import HiddenStatesParams, SamplingParams
from sennit.engine.steps import build_step, count_accepted
from tests.docs.manual import PAGES
from tests.support import engine
from tests.support.logprobs import random_tokens

GREEDY = {"temperature": 0, "ignore_eos": True}


def watch_steps(llm):
    """The list that the main program's steps are added to, from now on."""
    executor, steps = engine.on_engine(llm, lambda core: core.model.executors["main"]), []
    run = executor.run
    executor.run = lambda step: steps.append(step) or run(step)
    return steps


@pytest.mark.parametrize(
    ("draft", "sampled", "count"),
    [((), [7], 0), ((1, 2), [1, 2, 9], 2), ((1, 2, 3), [1, 9, 3, 4], 1), ((1,), [-1, 1], 0)],
)
def test_a_draft_is_accepted_up_to_its_first_miss(draft, sampled, count):
    assert count_accepted(draft, sampled) == count


def test_the_manuals_worked_example_is_what_a_hybrid_does(open_llm):
    llm = open_llm("qwen3_5", max_num_batched_tokens=24, speculation=False)
    steps = watch_steps(llm)
    for max_tokens in (2, 1):
        llm.generate([random_tokens(40)], SamplingParams(max_tokens=max_tokens, **GREEDY))

    found, tables = [], {}
    for step in steps:
        assert step.seats == [0]
        sent = {}
        for _, track, first, entries in step.each_table_change():
            tables[track], sent[track] = tables.get(track, [])[:first] + entries, entries
        [position] = step.positions
        found.append(
            [position, position + len(step.tokens) - 1, tables[0], tables[1], sent.get(1, []), step.copies]
        )
    rows = re.findall(
        r"^\| \d \| (\d+) to (\d+) \| `(.*?)` \| `(.*?)` \| `(.*?)` \| `(.*?)` \|",
        PAGES["architecture"].read_text(),
        re.MULTILINE,
    )
    assert found == [list(map(json.loads, row)) for row in rows]


def test_each_page_is_sent_once_however_long_the_reply(open_llm):
    llm = open_llm("gemma3", speculation=False)  # one track with a window, and one without
    steps = watch_steps(llm)
    llm.generate([[1, 2, 3]], SamplingParams(max_tokens=300, **GREEDY))
    changes = list(itertools.chain.from_iterable(step.each_table_change() for step in steps))
    assert sum(len(entries) for *_, entries in changes) == 2 * 10
    assert [bool(step.arrivals) for step in steps] == [True] + [False] * 299


def test_scheduling_and_building_leave_the_output_alone(open_llm):
    llm, prompt = open_llm(), random_tokens(50)
    llm.generate([prompt], SamplingParams(max_tokens=1))
    request = engine.make_request(llm, prompt, SamplingParams(logprobs=1))

    def script(core):
        core.add(request)
        before = repr(request.output)
        chunks = core.scheduler.schedule(100)
        assert chunks[0].start == 49 and build_step(chunks) == build_step(chunks)
        assert repr(request.output) == before
        with pytest.raises(AttributeError):
            chunks[0].end = 0
        core.abort(request)

    engine.on_engine(llm, script)


def test_a_cache_key_parts_what_must_not_be_shared(open_llm):
    def digest(llm, salt=None, **params):
        request = engine.make_request(llm, {"prompt": "Hi", "cache_salt": salt}, SamplingParams(**params))
        llm.engine.submit([request])
        request.future.result()
        return request.cache_key.digest()

    llm, private = open_llm(), open_llm(enable_prefix_caching=False)
    plain = digest(llm)
    assert plain == digest(llm, temperature=0) == digest(open_llm(threads=2, max_num_seqs=3))
    assert plain == digest(llm, max_tokens=0, hidden_states=HiddenStatesParams(layers=[-1]))
    others = [
        digest(llm, salt="tenant"),
        digest(llm, max_tokens=0, hidden_states=HiddenStatesParams(layers=[1])),
        digest(open_llm("llama-biased")),
        digest(open_llm(dtype="float16")),
        digest(open_llm(kv_cache_dtype="int8")),
        digest(private),
        digest(private),
    ]
    llm.load_weights({})
    assert len({plain, *others, digest(llm)}) == len(others) + 2
