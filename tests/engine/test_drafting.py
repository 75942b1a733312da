"""What is drafted: prompt lookup, the adaptive length, the counts, and proposers that misbehave."""

import gc
import itertools
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from sennit import DraftContext, HiddenStatesParams, SamplingParams
from sennit.engine.speculation import MAX_DRAFT_TOKENS
from sennit.proposers import PromptLookup
from sennit.server.metrics import Metrics
from tests.support import engine
from tests.support.checkpoints import scripted_checkpoint
from tests.support.engine import RightDrafts, ScriptedDrafts, assert_same_start
from tests.support.errors import refused
from tests.support.families import VOCAB_SIZE
from tests.support.logprobs import random_tokens

PARAMS = SamplingParams(max_tokens=40, seed=1, ignore_eos=True, logprobs=0)
PROMPTS = [random_tokens(9, seed) for seed in range(16)]


def look_up(text, limit=4):
    return bytes(PromptLookup().propose(DraftContext("0", 0, list(text), limit)))


@pytest.mark.parametrize(
    ("text", "draft"),
    [
        (b"a", b""),
        (b"abcdef", b""),
        (b"abcdefgh-abcd", b"efgh"),
        (b"abcd1234 abcd5678 abcd", b"5678"),  # the latest
        (b"abcd1234 xycd5678 abcd", b"1234"),  # the longest, before the latest
        (b"xyxyxyxy", b"xyxy"),  # a loop runs on past the text's end
    ],
)
def test_lookup_drafts_what_followed_the_best_match(text, draft):
    assert look_up(text) == draft


def test_lookup_trusts_a_longer_match_further():
    text = bytes(range(60))
    lengths = [len(look_up(text + text[:matched], limit=11)) for matched in range(1, 17)]
    assert lengths == sorted(lengths) and lengths[0] < lengths[4] < lengths[-1] == 11


def test_lookup_takes_any_token_id():
    tokens = [0xD800, 4_194_303, 0x110000, 0, 0xDC00]
    assert PromptLookup().propose(DraftContext("0", 0, tokens + tokens[:3], 2)) == tokens[3:]


def test_a_reply_that_quotes_its_prompt_takes_few_steps_by_default(open_llm, tmp_path):
    text = list(range(60, 125))
    llm = engine.without_clock(open_llm(scripted_checkpoint(tmp_path, text)))
    [output] = llm.generate([text + text[:1]], SamplingParams(temperature=0, max_tokens=64))
    assert output.outputs[0].token_ids == text[1:] and llm.stats().num_steps <= 12


def test_the_draft_length_falls_to_none_and_recovers(open_llm):
    class Lapsing(ScriptedDrafts):
        def choose(self, context):
            return 0 if 80 <= len(context.token_ids) < 160 else context.limit

    params = SamplingParams(max_tokens=260, seed=1, ignore_eos=True)
    drafts = Lapsing(open_llm(speculation=False).generate([PROMPTS[0]], params))
    llm = engine.without_clock(open_llm(speculation=drafts))

    def rows_by_position(core):
        request, rows = engine.make_request(llm, PROMPTS[0], params), {}
        core.add(request)
        while core.has_work:
            position, before = len(request.sequences[0].tokens), core.stats().num_drafted_tokens
            core.step()
            rows[position] = core.stats().num_drafted_tokens - before
        return rows

    rows = engine.on_engine(llm, rows_by_position)
    lengths = [{rows[p] for p in rows if start <= p < start + 30} for start in (50, 130, 210)]
    assert lengths == [{MAX_DRAFT_TOKENS}, {0}, {MAX_DRAFT_TOKENS}]


def test_larger_batches_draft_less_and_16_streams_nothing(open_llm):
    drafts = RightDrafts(open_llm(speculation=False).generate(PROMPTS, PARAMS))
    drafted = []
    for count in (1, 8, 16):
        llm = engine.without_clock(open_llm(speculation=drafts))
        llm.generate(PROMPTS[:count], PARAMS)
        drafted.append(llm.stats().num_drafted_tokens / count)
    assert drafted[0] > drafted[1] > drafted[2] == 0


def test_stats_and_metrics_count_drafted_and_accepted_tokens(open_llm):
    plain = open_llm(speculation=False)
    drafts = ScriptedDrafts(plain.generate([PROMPTS[0]], PARAMS))
    llm = drafts.attach(open_llm(speculation=drafts))
    llm.generate([PROMPTS[0]], PARAMS)
    stats, (drafted, accepted) = llm.stats(), map(sum, zip(*drafts.verified.elements(), strict=True))
    assert (stats.num_drafted_tokens, stats.num_accepted_tokens) == (drafted, accepted)
    assert 0 < accepted < drafted and plain.stats().num_drafted_tokens == 0
    assert stats.num_steps + accepted == stats.num_generated_tokens == plain.stats().num_steps
    assert stats.num_computed_tokens == plain.stats().num_computed_tokens
    lines = Metrics("tiny").render(stats).decode().splitlines()
    assert f"sennit_num_drafted_tokens_total {drafted}.0" in lines
    assert f"sennit_num_accepted_tokens_total {accepted}.0" in lines


def raising(error):
    def propose(context):
        raise error

    return propose


FAULTS = {
    "raises": raising(RuntimeError("no weights")),
    "exits": raising(SystemExit(1)),
    "raises while yielding": lambda context: (1 // divisor for divisor in (1, 0)),
    "negative id": lambda context: [1, -1],
    "id past the vocabulary": lambda context: [VOCAB_SIZE],
    "huge id": lambda context: [10**5000],
    "past the context": lambda context: [1] * (65 - len(context.token_ids)),
    "endless": lambda context: itertools.repeat(1),
    "None": lambda context: None,
    "number": lambda context: 5,
    "text": lambda context: "abc",
    "floats": lambda context: [1.0],
    "nested": lambda context: np.ones((2, 2), int),
}
MEDDLING = {
    "rewrites its tokens": lambda context: context.token_ids.reverse(),
    "extends its tokens": lambda context: context.token_ids.extend([-1] * 99),
    "clears its tokens": lambda context: context.token_ids.clear(),
    "loses its tokens": lambda context: setattr(context, "token_ids", None),
    "raises its limit": lambda context: setattr(context, "limit", 99),
}


def run_beside_a_sound_request(open_llm, faulty):
    """Returns how often `faulty` was called. It gets the first request, and right drafts the others."""
    options, params = {"max_model_len": 64}, SamplingParams(**vars(PARAMS) | {"n": 2})
    expected = open_llm("qwen3_5", speculation=False, **options).generate(PROMPTS[:2], params)
    drafts, calls = RightDrafts(expected), []

    def propose(context):
        if calls and context.request_id != calls[0]:
            return np.array(drafts.propose(context))
        calls.append(context.request_id)
        return faulty(context)

    llm = drafts.attach(open_llm("qwen3_5", speculation=SimpleNamespace(propose=propose), **options))
    for _ in range(2):  # the second time, both are new requests
        accepted = llm.stats().num_accepted_tokens
        for output, alone in zip(llm.generate(PROMPTS[:2], params), expected, strict=True):
            assert_same_start(output, alone)
            assert output.prompt_token_ids == alone.prompt_token_ids
        assert llm.stats().num_accepted_tokens - accepted > PARAMS.max_tokens
    engine.on_engine(llm, engine.assert_nothing_is_held)
    return len(calls)


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_proposer_costs_one_request_its_drafts(name, open_llm, caplog):
    assert run_beside_a_sound_request(open_llm, FAULTS[name]) == 1
    [warning] = caplog.messages
    assert "goes on without drafts" in warning and "\n" not in warning


@pytest.mark.parametrize("name", MEDDLING)
def test_a_proposer_changes_no_output_through_its_context(name, open_llm):
    assert run_beside_a_sound_request(open_llm, lambda context: MEDDLING[name](context) or [7] * 12)


@pytest.mark.parametrize("value", ["ngram", 3, None, look_up, PromptLookup])
def test_speculation_is_a_flag_or_a_proposer(value, open_llm):
    with refused("speculation"):
        open_llm(speculation=value)


def test_a_context_names_the_sample_whose_hidden_states_a_connector_gets(open_llm):
    opened, drafted = set(), set()

    def open_writer(header):
        opened.add((header.request_id, header.index))
        return SimpleNamespace(write=len, finish=len)

    def propose(context):
        drafted.add((context.request_id, context.index))
        return []

    head = SimpleNamespace(open=open_writer, propose=propose)
    params = SamplingParams(n=2, ignore_eos=True, hidden_states=HiddenStatesParams(connector=head))
    open_llm(speculation=head).generate(PROMPTS[:2], params)
    assert opened == drafted and len(drafted) == 4


@pytest.mark.parametrize("ending", ["finishes", "is aborted", "loses its drafts"])
def test_a_proposers_state_ends_with_the_request(ending, open_llm):
    contexts = []

    def propose(context):
        contexts.append(weakref.ref(context))
        return [-1 if ending == "loses its drafts" else 1]

    llm = open_llm(speculation=SimpleNamespace(propose=propose))
    gc.disable()  # it must not wait for a collection
    try:
        stream = llm.stream(
            PROMPTS[0], SamplingParams(max_tokens=1500 if ending == "is aborted" else 9, ignore_eos=True)
        )
        assert len(list(itertools.islice(stream, 10))) >= 9
        stream.close()
        del stream
        assert not llm.stats().num_running
        assert contexts and not any(context() for context in contexts)
    finally:
        gc.enable()
