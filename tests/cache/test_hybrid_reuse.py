"""What snapshots save a hybrid or a windowed model, and that no state leaks from one sequence into another."""

import dataclasses

import pytest

from sennit import SamplingParams
from tests.support import engine
from tests.support.checkpoints import random_model, save
from tests.support.logprobs import bits, random_tokens

GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=-1)
# Replies of plain letters, which the tokenizer reads back as they were written.
LETTERS = dataclasses.replace(GREEDY, max_tokens=20, logit_bias=dict.fromkeys(b"abcdefgh", 100))
SYSTEM = {"role": "system", "content": "Answer in one line, and name your sources. " * 3}


@pytest.fixture(params=["qwen3_5", "kimi_linear", "granite_hybrid", "gemma3", "llama4"])
def family(request):
    """One for each kind of recurrent layer and of window."""
    return request.param


@pytest.fixture
def assert_cold(family, open_llm):
    """Checks outputs against solo runs that have no cache to draw on."""
    cold = open_llm(family, enable_prefix_caching=False, max_num_seqs=1)

    def check(outputs, params=GREEDY):
        for output in outputs:
            [solo] = cold.generate([output.prompt_token_ids], params)
            assert [bits(one.logprobs) for one in output.outputs] == [
                bits(one.logprobs) for one in solo.outputs
            ]

    return check


def user(text):
    return {"role": "user", "content": text}


def cached(outputs):
    return [output.num_cached_tokens for output in outputs]


def branches(num_shared, count):
    return [[*random_tokens(num_shared), first, *random_tokens(29, first)] for first in range(count)]


@pytest.mark.parametrize("reply_start", ["", "<think></think>"], ids=["kept", "rewritten"])
def test_a_later_turn_computes_only_what_is_new(family, open_llm, assert_cold, reply_start):
    llm, messages, options = open_llm(family), [user("Name a river.")], {"reply_start": reply_start}
    [last] = llm.chat(messages, LETTERS, chat_template_kwargs=options)
    for question in ("And another?", "Which is longer?"):
        messages += [{"role": "assistant", "content": last.outputs[0].text}, user(question)]
        computed = llm.stats().num_computed_tokens
        [turn] = llm.chat(messages, LETTERS, chat_template_kwargs=options)
        if reply_start:  # the template drops it from past turns, so the reply is read again
            expected = len(last.prompt_token_ids) - len(f"#assistant\n{reply_start}")
        else:  # a reply's last token was never fed back
            expected = len(last.prompt_token_ids) + LETTERS.max_tokens - 1
        assert turn.num_cached_tokens == expected
        new = len(turn.prompt_token_ids) - expected + LETTERS.max_tokens - 1
        assert llm.stats().num_computed_tokens - computed == new
        assert_cold([last := turn], LETTERS)


@pytest.mark.parametrize("num_shared", [100, 369, 1500])
def test_a_shared_prefix_is_reused_from_the_third_request(family, open_llm, assert_cold, num_shared):
    llm = open_llm(family)
    outputs = [llm.generate([prompt], GREEDY)[0] for prompt in branches(num_shared, 4)]
    assert cached(outputs) == [0, 0, num_shared, num_shared]
    assert_cold(outputs[-1:])


def test_a_system_message_is_reused_from_the_second_request(family, open_llm, assert_cold):
    llm = open_llm(family)
    outputs = [llm.chat([SYSTEM, user(text)], GREEDY)[0] for text in ("Why?", "How?", "Since when?")]
    shared = len(f"##system\n{SYSTEM['content']}##user\n")  # a special token is one "#"
    assert cached(outputs) == [0, shared, shared]
    assert_cold(outputs)


@pytest.mark.parametrize("step_tokens", [64, 123, 380, 512])
def test_requests_that_arrive_together_compute_their_prefix_once(family, open_llm, assert_cold, step_tokens):
    llm = open_llm(family, max_num_batched_tokens=step_tokens)
    outputs = llm.generate(branches(369, 5), GREEDY)
    assert cached(outputs) == [0, 369, 369, 369, 369]
    assert llm.stats().num_computed_tokens == 369 + 5 * (30 + GREEDY.max_tokens - 1)
    assert_cold(outputs)


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("prompt_logprobs", [None, 0])
def test_samples_compute_their_prompt_once(family, open_llm, assert_cold, caching, prompt_logprobs):
    llm = open_llm(family, enable_prefix_caching=caching)
    params = dataclasses.replace(GREEDY, n=6, temperature=1, seed=1, prompt_logprobs=prompt_logprobs)
    outputs = llm.generate([random_tokens(200)], params)
    assert llm.stats().num_computed_tokens == 199 + 6 * params.max_tokens
    assert_cold(outputs, params)


def test_an_aborted_prefill_keeps_its_work(family, open_llm, assert_cold):
    llm, prompt = open_llm(family), random_tokens(300)
    request = engine.make_request(llm, prompt, GREEDY)

    def interrupt(core):
        core.add(request)
        core.step(100)
        core.step(37)
        core.abort(request)

    engine.on_engine(llm, interrupt)
    outputs = llm.generate([prompt], GREEDY)
    assert cached(outputs) == [137]
    assert_cold(outputs)


def test_prompt_logprobs_are_complete_when_the_prompt_is_cached(family, open_llm):
    warm, prompt, params = (
        open_llm(family),
        random_tokens(70),
        dataclasses.replace(GREEDY, prompt_logprobs=-1),
    )
    assert cached(warm.generate([prompt], GREEDY) + warm.generate([prompt], GREEDY)) == [0, 69]
    [hit], [cold] = (llm.generate([prompt], params) for llm in (warm, open_llm(family)))
    assert len(hit.prompt_logprobs) == 70
    assert bits(hit.prompt_logprobs[1:]) == bits(cold.prompt_logprobs[1:])


def test_a_continuation_of_several_tokens_starts_from_the_state(family, open_llm, assert_cold):
    llm, prompt = open_llm(family), random_tokens(36)
    llm.generate([prompt[:20]], dataclasses.replace(GREEDY, max_tokens=1))
    outputs = llm.generate([prompt], GREEDY)
    assert cached(outputs) == [20]
    assert_cold(outputs)


def test_packed_sequences_and_their_snapshots_equal_solo_runs(family, open_llm, assert_cold):
    llm = open_llm(family, max_num_batched_tokens=128)
    prompts = [random_tokens(length, seed=length) for length in (500, 700, 900)]
    first, second = (llm.generate(prompts, GREEDY) for _ in range(2))
    assert cached(first + second) == [0, 0, 0, 499, 699, 899]
    assert_cold(first + second)


def test_a_snapshot_within_a_long_prompt_is_filed_under_its_own_position(family, open_llm, tmp_path):
    folder = save(random_model(family, max_position_embeddings=4096), tmp_path)
    warm, prompts = open_llm(folder, max_num_batched_tokens=311), branches(2100, 2)
    outputs = [warm.generate([prompt], GREEDY)[0] for prompt in prompts]
    assert cached(outputs) == [0, 2048]
    [cold] = open_llm(folder).generate(prompts[1:], GREEDY)
    assert bits(outputs[1].outputs[0].logprobs) == bits(cold.outputs[0].logprobs)


def test_aborted_streams_leave_their_slots_clean_and_free(family, open_llm, assert_cold):
    llm = open_llm(family, max_num_seqs=2, enable_prefix_caching=False)
    requests = [engine.make_request(llm, random_tokens(15, seed), GREEDY) for seed in range(4)]

    def run(core):
        for request in requests:
            core.add(request)
        for victim in (requests[0], requests[2]):
            core.step()
            assert victim.sequences[0] in core.scheduler.running
            core.abort(victim)
        while core.has_work:
            core.step()

    engine.on_engine(llm, run)
    assert_cold([request.future.result(timeout=0) for request in requests[1::2]])
    assert not any(llm.stats().cache_group_bytes.values())
