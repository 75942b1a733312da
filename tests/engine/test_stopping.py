"""How a reply ends and how its text arrives, on models that follow a script."""

import pytest

from sennit import SamplingParams
from tests.support.checkpoints import edit_json, scripted_checkpoint
from tests.support.logprobs import random_tokens
from tests.support.tokenizer import BOS, EOS, TURN

START = ord("\n")  # ends the template's generation prompt
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def saying(open_llm, tmp_path):
    return lambda *tokens: open_llm(scripted_checkpoint(tmp_path, [START, *tokens]))


def reply(llm, **options):
    """The output, which a stream must agree with."""
    params = SamplingParams(temperature=0, **options)
    [output] = llm.generate("\n", params)[0].outputs
    deltas = list(llm.stream("\n", params))
    assert "".join(delta.text for delta in deltas) == output.text
    assert [token for delta in deltas for token in delta.token_ids] == output.token_ids
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [output.finish_reason]
    return output


@pytest.mark.parametrize(
    ("options", "text", "num_tokens", "finish_reason", "stop_reason"),
    [
        ({}, "xENDy", 7, "stop", None),
        ({"max_tokens": None}, "xENDy", 7, "stop", None),
        ({"max_tokens": 7}, "xENDy", 7, "stop", None),
        ({"max_tokens": 2}, "xE", 2, "length", None),
        ({"max_tokens": 0}, "", 0, "length", None),
        ({"ignore_eos": True, "max_tokens": 8}, "xENDyz", 8, "length", None),
        ({"skip_special_tokens": False}, "xENDy<|turn|>", 7, "stop", None),
        ({"detokenize": False}, "", 7, "stop", None),
        ({"stop": "END"}, "x", 4, "stop", "END"),
        ({"stop": "END", "max_tokens": 3}, "xEN", 3, "length", None),
        ({"stop": "END", "max_tokens": 4}, "x", 4, "stop", "END"),
        ({"stop": "ENDING"}, "xENDy", 7, "stop", None),
        ({"stop": ["Dy", "N"]}, "xE", 3, "stop", "N"),
        ({"stop": "\nx"}, "xENDy", 7, "stop", None),
        ({"stop": "END", "include_stop_str_in_output": True}, "xEND", 4, "stop", "END"),
        ({"stop": ["E", "y"], "min_tokens": 3}, "xEND", 5, "stop", "y"),
        ({"stop_token_ids": [ord("N")]}, "xE", 3, "stop", ord("N")),
        ({"stop_token_ids": [ord("N")], "ignore_eos": True}, "xE", 3, "stop", ord("N")),
        ({"stop_token_ids": [ord("N")], "include_stop_str_in_output": True}, "xEN", 3, "stop", ord("N")),
    ],
    ids=str,
)
def test_a_reply_ends_where_it_should(saying, options, text, num_tokens, finish_reason, stop_reason):
    script = [*b"xENDy", TURN, EOS, *b"z"]
    output = reply(saying(*script), **options)
    assert (output.text, output.token_ids) == (text, script[:num_tokens])
    assert (output.finish_reason, output.stop_reason) == (finish_reason, stop_reason)


def test_min_tokens_holds_the_end_token_back(llm):
    output = reply(llm, min_tokens=5, logit_bias={EOS: 100})
    assert output.token_ids.index(EOS) == 5


@pytest.mark.parametrize("end_token", [5, 6, EOS])
def test_chat_stops_on_the_end_tokens_of_all_three_files(open_llm, tmp_path, end_token):
    folder = scripted_checkpoint(tmp_path, [START, *b"ok", end_token, START])
    edit_json(folder / "config.json", eos_token_id=5)
    edit_json(folder / "generation_config.json", eos_token_id=[6])
    [output] = open_llm(folder).chat(MESSAGES, SamplingParams(temperature=0))[0].outputs
    assert (output.text, output.token_ids, output.finish_reason) == ("ok", [*b"ok", end_token], "stop")


def test_a_stream_holds_back_split_characters_and_replaces_invalid_bytes(saying):
    llm = saying(*"🙂".encode(), 0xFF, *"é".encode()[:1], EOS)
    deltas = list(llm.stream(MESSAGES, SamplingParams(temperature=0, logprobs=0)))
    assert [delta.text for delta in deltas] == ["", "", "", "🙂", "\ufffd", "", "\ufffd"]
    assert all(list(delta.logprobs[0]) == delta.token_ids for delta in deltas)


def test_a_stream_tells_its_samples_apart(llm):
    params = SamplingParams(n=3, seed=1)
    deltas = list(llm.stream("Hello", params))
    for output in llm.generate("Hello", params)[0].outputs:
        assert "".join(delta.text for delta in deltas if delta.index == output.index) == output.text


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_a_reply_ends_at_the_context_limit(open_llm, max_tokens):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    [output] = open_llm(max_model_len=40).generate([random_tokens(33)], params)[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (7, "length")


def test_only_chat_applies_the_template_and_both_have_one_bos(llm):
    params = SamplingParams(max_tokens=1)
    assert llm.generate("Hi", params)[0].prompt_token_ids == [BOS, *b"Hi"]
    expected = [BOS, TURN, *b"user\nHi", EOS, TURN, *b"assistant\n"]
    assert [output.prompt_token_ids for output in llm.chat([MESSAGES] * 2, params)] == [expected] * 2
