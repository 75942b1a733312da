import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sennit import SamplingParams
from tests.server.harness import COMPLETIONS, MODEL, events, script, strict_json
from tests.support.checkpoints import reference
from tests.support.logprobs import TOLERANCE, random_tokens, reference_score
from tests.support.tokenizer import BOS, EOS

ENDLESS = {"ignore_eos": True}


def test_a_reply_is_the_offline_one(server, open_llm, hybrid_folder):
    options = {"max_tokens": 12, "seed": 3, "temperature": 0.8, "top_p": 0.9, "logit_bias": {"65": 2}}
    extra = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2}
    [expected] = open_llm(hybrid_folder).generate("Hello", SamplingParams(**options, **extra, logprobs=0))
    reply = server.complete(extra={**extra, "return_token_ids": True}, logprobs=0, **options)
    [choice], [sample] = reply.choices, expected.outputs
    assert (choice.text, choice.token_ids) == (sample.text, sample.token_ids)
    assert choice.logprobs.token_logprobs == [row.chosen[1] for row in sample.logprobs]
    assert choice.prompt_token_ids == [BOS, *b"Hello"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, len(sample.token_ids))


def test_sixteen_requests_at_once_return_what_they_do_alone(server):
    def ask(seed, salt):
        extra = {**ENDLESS, "cache_salt": salt}
        return server.complete(random_tokens(5 + 9 * seed, seed), extra, seed=seed, logprobs=3).choices

    alone = [ask(seed, "alone") for seed in range(16)]
    with ThreadPoolExecutor(16) as executor:
        with server.paused():
            together = executor.map(ask, range(16), ["together"] * 16)
            server.wait_for_metrics(num_waiting=16)
        assert list(together) == alone


def test_a_stream_adds_up_to_the_whole_reply(server):
    body = {
        "prompt": ["Héllo", "Bye"],
        "n": 2,
        "seed": 1,
        "logprobs": 2,
        "echo": True,
        "return_token_ids": True,
    }
    whole = server.post(COMPLETIONS, **body).json()
    stream = server.post(COMPLETIONS, **body, stream=True, stream_options={"include_usage": True})
    *chunks, last = events(stream.text)
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    for choice in whole["choices"]:
        parts = [x for chunk in chunks for x in chunk["choices"] if x["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [token for part in parts for token in part["token_ids"]] == choice["token_ids"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [
            choice["finish_reason"]
        ]
        for name, values in choice["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][name]] == values


@pytest.mark.parametrize(("max_tokens", "text", "reason"), [(16, "x", "stop"), (3, "xEN", "length")])
def test_no_part_of_a_stop_string_is_sent_early(server, max_tokens, text, reason):
    stream = server.complete(extra=script("xENDy"), stop="END", max_tokens=max_tokens, stream=True)
    choices = [chunk.choices[0] for chunk in stream]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (text, reason)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_batched_prompts_as_transformers_does(server, max_tokens):
    prompts = [random_tokens(33), random_tokens(150, 1), [7]]
    first, again = (
        server.complete(prompts, echo=True, logprobs=1, max_tokens=max_tokens, seed=0) for _ in "12"
    )
    assert first.choices == again.choices
    for prompt, choice in zip(prompts, first.choices, strict=True):
        found = choice.logprobs
        assert {len(values) for _, values in found} == {len(prompt) + max_tokens}
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        scores = reference_score(reference("qwen3_5"), prompt)
        expected = scores[np.arange(len(prompt) - 1), np.array(prompt[1:], int)]
        np.testing.assert_allclose(found.token_logprobs[1 : len(prompt)], expected, atol=TOLERANCE)
        best = [max(top.values()) for top in found.top_logprobs[1 : len(prompt)]]
        np.testing.assert_allclose(best, scores.max(axis=1), atol=TOLERANCE)


def test_offsets_point_into_the_text(server):
    [choice] = server.complete("aé", script("ñz"), echo=True, logprobs=0).choices
    assert choice.text == "aéñz"
    assert choice.logprobs.tokens[:3] == ["<s>", "a", "bytes:\\xc3"]
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 2, 2, 3, 4]


def test_prompt_logprobs_have_vllms_shape(server):
    [choice] = server.complete([5, 6, 7], {"prompt_logprobs": 1}, max_tokens=0).choices
    assert choice.prompt_logprobs[0] is None
    assert choice.prompt_logprobs[2]["7"].keys() == {"logprob", "rank", "decoded_token"}


@pytest.mark.parametrize("sampling", [{"top_k": 1}, {"top_k": 2}, {"temperature": 1e-4}])
def test_logprobs_stay_finite(guarded, sampling):
    response = guarded.post(COMPLETIONS, prompt="Hi", echo=True, logprobs=5, max_tokens=1, seed=0, **sampling)
    [choice] = strict_json(response.text)["choices"]
    lowest = min(choice["logprobs"]["top_logprobs"][-1].values())
    assert lowest == -9999 if sampling == {"top_k": 2} else lowest >= -9999


def test_trls_request_gets_choices_by_prompt_with_the_sampled_distribution(guarded):
    prompts = [[1, 2, 3], [4, 5]]
    extra = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "structured_outputs": {"regex": "a[bc]{4}"}}
    extra |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    choices = guarded.complete(prompts, extra, n=2, temperature=0.7, top_p=1.0, logprobs=0, seed=0).choices
    assert [choice.prompt_token_ids for choice in choices] == [prompts[0]] * 2 + [prompts[1]] * 2
    for choice in choices:
        found, names = choice.logprobs, [f"token_id:{token}" for token in choice.token_ids]
        assert re.fullmatch("a[bc]{4}", choice.text)
        assert found.tokens == names
        assert found.top_logprobs == [dict([x]) for x in zip(names, found.token_logprobs, strict=True)]
        assert found.token_logprobs[0] == pytest.approx(0, abs=1e-6)


def test_usage_counts_cached_tokens_and_a_salt_separates_tenants(server):
    def cached(salt):
        usage = server.complete(random_tokens(40, 77), {"cache_salt": salt}, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 39, 0]


def test_a_null_max_tokens_sets_no_limit(server):
    assert server.complete(extra=script("a" * 20)).choices[0].text == "a" * 16
    assert server.complete(extra=script("a" * 20), max_tokens=None, top_p=None).choices[0].text == "a" * 20


@pytest.mark.parametrize(("side", "kept"), [("left", [3, 4]), ("right", [1, 2])])
def test_a_prompt_is_truncated_on_request(server, side, kept):
    extra = {"truncate_prompt_tokens": 2, "truncation_side": side, "return_token_ids": True}
    assert server.complete([1, 2, 3, 4], extra, max_tokens=0).choices[0].prompt_token_ids == kept


def test_each_spelling_of_a_constraint_holds(server):
    schema = {
        "type": "object",
        "properties": {"a": {"enum": [7]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    for extra in ({"structured_outputs": {"json": schema}}, {"guided_json": json.dumps(schema)}):
        assert json.loads(server.complete(extra=extra, max_tokens=300, seed=0).choices[0].text) == {"a": 7}
    for extra in (
        {"structured_outputs": {"choice": ["yes"]}},
        {"guided_choice": ["yes"]},
        {"guided_regex": "yes"},
    ):
        assert server.complete(extra=extra).choices[0].text == "yes"


def test_tokenize_and_detokenize_are_inverses(server):
    found = server.post("/tokenize", prompt="hé", return_token_strs=True).json()
    assert (found["tokens"], found["count"], found["token_strs"][0]) == ([BOS, *"hé".encode()], 4, "<s>")
    assert server.post("/tokenize", prompt="h", add_special_tokens=False).json()["tokens"] == [*b"h"]
    assert server.post("/detokenize", tokens=[*found["tokens"], EOS]).json() == {"prompt": "<s>hé</s>"}


def test_the_model_is_listed(server):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [(MODEL, 2048)]
    assert server.client.models.retrieve(MODEL).id == MODEL
