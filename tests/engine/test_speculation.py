"""Speculation changes how many steps a reply takes, and nothing else."""

import dataclasses
from types import SimpleNamespace

import pytest

from sennit import HiddenStatesParams, SamplingParams, StructuredOutputsParams
from tests.support import engine
from tests.support.cases import family_cases
from tests.support.checkpoints import scripted_checkpoint
from tests.support.engine import EVERY_DRAFT_LENGTH, RightDrafts, ScriptedDrafts
from tests.support.families import RECURRENT
from tests.support.logprobs import bits, random_tokens
from tests.support.tokenizer import EOS

KINDS = ["llama", "gemma2", "qwen3_5"]  # dense, windowed, hybrid
PROMPT = random_tokens(21)
# Enough for a draft of each accepted length.
LONG = SamplingParams(max_tokens=110, seed=1, ignore_eos=True, logprobs=-1)
LETTERS = dict.fromkeys(range(ord("a"), ord("z") + 1), 30.0)


def outcome(output):
    return [
        (
            sample.token_ids,
            sample.text,
            sample.finish_reason,
            sample.stop_reason,
            sample.logprobs and bits(sample.logprobs),
            None if sample.hidden_states is None else sample.hidden_states.tobytes(),
        )
        for sample in output.outputs
    ]


@pytest.fixture
def compare(open_llm):
    """Generates without and with scripted drafts, and asserts that the outputs are equal."""

    def run(model, params, prompts=(PROMPT,), script=ScriptedDrafts, **options):
        plain = open_llm(model, speculation=False, **options)
        expected = plain.generate(prompts, params)
        drafts = script(expected)
        llm = drafts.attach(open_llm(model, speculation=drafts, **options))
        assert list(map(outcome, llm.generate(prompts, params))) == list(map(outcome, expected))
        assert llm.stats().num_accepted_tokens > 0 == plain.stats().num_drafted_tokens
        return SimpleNamespace(llm=llm, plain=plain, drafts=drafts, sample=expected[0].outputs[0])

    return run


def states_by_position(llm):
    """The bytes of the convolution and recurrent states after each step of one reply."""

    def record(core):
        request, states = engine.make_request(llm, PROMPT, LONG), {}
        core.add(request)
        while core.has_work:
            core.step()
            for lease in core.scheduler.running.values():
                states[lease.num_computed] = [
                    holding.pool.memory.units[holding.units()].tobytes()
                    for track, holding in lease.holdings.items()
                    if core.model.cache.layout.tracks[track].spec.kind == "recurrent"
                ]
        return request.output, states

    return engine.on_engine(llm, record)


@pytest.mark.parametrize("family", family_cases(RECURRENT))
def test_state_holds_exactly_the_accepted_tokens(family, isa, open_llm):
    expected, plain_states = states_by_position(open_llm(family, speculation=False))
    drafts = ScriptedDrafts([expected])
    output, states = states_by_position(drafts.attach(open_llm(family, speculation=drafts)))
    assert outcome(output) == outcome(expected)
    assert all(states.values()) and states == {position: plain_states[position] for position in states}
    assert drafts.accepted_lengths == EVERY_DRAFT_LENGTH and drafts.num_plain_steps


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.6, "top_p": 0.8, "top_k": 20, "logprobs": 3},
        {"temperature": 5, "min_p": 0.5, "logprobs_mode": "processed_logprobs"},
        {"temperature": 0, "repetition_penalty": 1.5, "logprobs": None},
        {"presence_penalty": 1.5, "frequency_penalty": -0.3, "logit_bias": LETTERS},
        {"n": 4, "prompt_logprobs": 0},
        {"hidden_states": HiddenStatesParams(layers=[0, -1, "norm"], include_output_tokens=True)},
        {"hidden_states": HiddenStatesParams(layers=[1])},
    ],
    ids=lambda options: "+".join(options),
)
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_sampling_is_unchanged(family, options, compare):
    run = compare(family, dataclasses.replace(LONG, **options))
    assert run.drafts.accepted_lengths == EVERY_DRAFT_LENGTH


@pytest.mark.parametrize(
    "options", [{"quantization": "int8"}, {"quantization": "int4"}, {"kv_cache_dtype": "int8"}], ids=str
)
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_quantised_models_are_unchanged(family, options, compare):
    assert compare(family, LONG, **options).drafts.accepted_lengths == EVERY_DRAFT_LENGTH


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "abcdefg"),
        ({"stop": "cd"}, "ab"),
        ({"stop": "cd", "include_stop_str_in_output": True}, "abcd"),
        ({"stop": ["b", "f"], "min_tokens": 3}, "abcde"),
        ({"stop_token_ids": [ord("e")]}, "abcd"),
        ({"max_tokens": 5}, "abcde"),
    ],
    ids=str,
)
def test_a_reply_ends_inside_a_draft_that_runs_on(options, text, open_llm, tmp_path):
    script = [*b"\nabcdefg", EOS, *b"hijklmn"]
    folder = scripted_checkpoint(tmp_path, script)
    params = dataclasses.replace(LONG, temperature=0, ignore_eos=False, **options)
    [expected] = open_llm(folder, speculation=False).generate([script[:1]], params)
    drafts = RightDrafts()
    drafts.texts = [script]
    llm = drafts.attach(open_llm(folder, speculation=drafts))
    [output] = llm.generate([script[:1]], params)
    assert outcome(output) == outcome(expected) and output.outputs[0].text == text
    assert llm.stats().num_steps == 2
    engine.on_engine(llm, engine.assert_nothing_is_held)


@pytest.mark.parametrize("min_tokens", [4, 12, 13, 14])
def test_min_tokens_runs_out_inside_a_draft(min_tokens, compare):
    params = SamplingParams(max_tokens=30, seed=1, logit_bias={EOS: 100}, min_tokens=min_tokens)
    assert compare("llama", params, script=RightDrafts).sample.token_ids[min_tokens:] == [EOS]


@pytest.mark.parametrize("family", KINDS)
def test_drafts_stop_at_the_end_of_the_context(family, compare):
    run = compare(family, dataclasses.replace(LONG, max_tokens=None), script=RightDrafts, max_model_len=48)
    assert len(PROMPT + run.sample.token_ids) == 48 and run.llm.stats().num_computed_tokens == 47


@pytest.mark.parametrize("script", [ScriptedDrafts, RightDrafts])
@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": r"[a-f]{20,30}-\d{9}"},
        {"choice": ["the first answer", "the second answer"]},
        {"json": {"type": "array", "items": {"enum": ["north", "south", 17]}, "minItems": 4, "maxItems": 6}},
    ],
    ids=lambda constraint: "".join(constraint),
)
def test_structured_output_is_unchanged(constraint, script, compare):
    params = SamplingParams(
        n=3,
        max_tokens=200,
        seed=1,
        logprobs=2,
        logit_bias=dict.fromkeys(b" \t\r\n", -5.0),
        structured_outputs=StructuredOutputsParams(**constraint),
    )
    assert compare("qwen3_5", params, script=script).sample.finish_reason == "stop"


def test_a_stream_has_the_same_deltas(compare):
    params = dataclasses.replace(LONG, n=2, stop="never")
    run = compare("qwen3_5", params)

    def deltas(llm):
        ordered = sorted(llm.stream(PROMPT, params), key=lambda delta: delta.index)
        return [dataclasses.replace(delta, logprobs=bits(delta.logprobs)) for delta in ordered]

    accepted = run.llm.stats().num_accepted_tokens
    assert deltas(run.llm) == deltas(run.plain) and run.llm.stats().num_accepted_tokens > accepted


@pytest.mark.parametrize("ending", ["length", "stop"])
@pytest.mark.parametrize("family", [*KINDS, "kimi_linear", "granite_hybrid"])
def test_the_next_turn_hits_the_cache_of_a_speculated_reply(family, ending, open_llm):
    taps = HiddenStatesParams(layers=[1], include_output_tokens=True)
    params = dataclasses.replace(LONG, max_tokens=46, hidden_states=taps)
    cold = open_llm(family, speculation=False, enable_prefix_caching=False)
    [whole] = cold.generate([PROMPT], params)
    drafts, reply = RightDrafts([whole]), whole.outputs[0].token_ids
    if ending == "stop":  # in the middle of a draft, whose other tokens must stay out of the cache
        stop = next(reply[i] for i in (*range(27, 36), *range(15, 24)) if reply.index(reply[i]) == i)
        params = dataclasses.replace(params, stop_token_ids=[stop])
    llm = drafts.attach(open_llm(family, speculation=drafts))
    history = PROMPT + llm.generate([PROMPT], params)[0].outputs[0].token_ids
    assert any(accepted < drafted for drafted, accepted in drafts.verified) == (ending == "stop")

    [output], [expected] = (each.generate([history + random_tokens(5)], params) for each in (llm, cold))
    assert outcome(output) == outcome(expected) and output.num_cached_tokens == len(history) - 1


@pytest.mark.parametrize("family", KINDS)
def test_drafts_fit_the_least_budget(family, open_llm):
    prompts, params = [PROMPT, random_tokens(20, 1)], dataclasses.replace(LONG, max_tokens=400)
    plain = open_llm(family, speculation=False)
    drafts = ScriptedDrafts(expected := plain.generate(prompts, params))
    budget = max(engine.budget_for(plain, 421), 2 * engine.budget_for(plain, 21))
    options = {"cache_memory": budget, "max_num_batched_tokens": engine.MAX_STEP_TOKENS}
    llm = drafts.attach(open_llm(family, speculation=drafts, **options))
    assert list(map(outcome, llm.generate(prompts, params))) == list(map(outcome, expected))
    assert llm.stats().num_preemptions and drafts.accepted_lengths == EVERY_DRAFT_LENGTH
    engine.on_engine(llm, engine.assert_nothing_is_held)


@pytest.mark.parametrize("step_tokens", [2, 5])
def test_drafts_keep_to_the_step_limit(step_tokens, compare):
    run = compare("qwen3_5", LONG, max_num_batched_tokens=step_tokens)
    assert max(drafted for drafted, _ in run.drafts.verified) == step_tokens - 1


def test_many_drafts_share_a_step(compare):
    prompts = [random_tokens(9, seed) for seed in range(7)]
    assert compare("granite_hybrid", LONG, prompts).drafts.accepted_lengths == EVERY_DRAFT_LENGTH
