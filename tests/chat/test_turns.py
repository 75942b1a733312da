"""Whole turns through an engine, whose model is made to write given replies."""

import json
import random

import pytest
import tokenizers

from sennit import SamplingParams, StructuredOutputsParams
from sennit.chat.parsing import detect_format
from sennit.engine.request import Sequence
from sennit.program.limits import PAGE_TOKENS
from sennit.server import wire
from sennit.server.api import Api
from sennit.server.settings import Settings
from tests.chat.histories import DEMANDS, TOOLS, say, template
from tests.support.checkpoints import copy_checkpoint
from tests.support.errors import refused
from tests.support.replies import DIALECTS, THINKS, Dialect, harmony_call, tool
from tests.support.tokenizer import EOS

HARMONY = Dialect("<|channel|><|message|>", lambda calls: harmony_call(*calls[0]))
FORMATS = {**DIALECTS, "harmony": HARMONY, "plain": DIALECTS["tags"]._replace(template="")}
WORDS = ["oak", "", " é🙂\n", 'a "b" \\ {c}', "007", "null", "</tool_call>", "x\n\ny"]
GO = [say("user", "Go")]


@pytest.fixture
def scripted(open_llm, tmp_path, monkeypatch):
    """Opens a model whose markers are special tokens. Its `will_say(text)` sets the next replies."""

    def open_model(source):
        path = str(copy_checkpoint(tmp_path) / "tokenizer.json")
        backend = tokenizers.Tokenizer.from_file(path)
        backend.add_special_tokens(list(detect_format(source).special_markers))
        backend.save(path)
        llm, append = open_llm(tmp_path, chat_template=source, speculation=False), Sequence.append

        def will_say(text):
            script = [*llm.get_tokenizer().encode(text, add_special_tokens=False), EOS]
            monkeypatch.setattr(
                Sequence, "append", lambda it, _, *rest: append(it, script[len(it.output.token_ids)], *rest)
            )

        llm.will_say = will_say
        return llm

    return open_model


def random_reply(rng, name):
    """Its text, and the calls in it unless it is damaged."""
    arguments = [{"word": rng.choice(WORDS), "limit": rng.randint(-9, 9)} for _ in range(2)]
    calls = [*(("find", each) for each in arguments), ("wait", {})]
    calls = rng.sample(calls, 1 if name == "harmony" else rng.randint(1, 3))
    text, thought, lead = FORMATS[name].write(calls), "<think>Hm.</think>", "Let me look."
    if name == "harmony":
        form = "<|channel|>{}<|message|>{}<|end|><|start|>assistant".format
        thought, lead = form("analysis", "Hm."), form("commentary", lead)
    elif name in ("llama", "pythonic"):
        lead = ""
    text = rng.choice(["", thought]) + rng.choice(["", lead]) + text
    if rng.random() < 0.6:
        return text, calls
    cut = rng.randrange(len(text))
    return text[:cut] + rng.choice(["", text[cut + 1 :], "\\ud83d" + text[cut:]]), None


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_comes_back_can_be_sent_again_and_finds_the_last_prompt_cached(scripted, name):
    rng, num_calls = random.Random(name), 0
    llm = scripted(template(FORMATS[name].template + THINKS, rng.sample(DEMANDS, 4)))
    api = Api(llm.engine, Settings(model_name="tiny"))
    for case in range(5):
        messages, last_length = [say("system", f"Case {case}."), *GO], 0
        for _ in range(3):
            text, expected = random_reply(rng, name)
            llm.will_say(text)
            body = {"messages": messages, "tools": TOOLS, "return_token_ids": True}
            call = api.chat(wire.decode(json.dumps(body).encode()))
            llm.engine.submit(call.requests)
            reply = call.response()
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > last_length - PAGE_TOKENS
            last_length = len(reply["prompt_token_ids"])

            message = reply["choices"][0]["message"]
            calls = message.get("tool_calls", [])
            found = [(x["function"]["name"], json.loads(x["function"]["arguments"])) for x in calls]
            assert expected in (None, found)
            results = [say("tool", "done", tool_call_id=x["id"]) for x in calls]
            messages += [message, *(rng.sample(results, len(results)) or GO)]
            num_calls += len(calls)
    assert num_calls >= 5


def test_the_library_gives_reasoning_and_calls_and_takes_them_back(scripted):
    llm, write = (
        scripted(template(DIALECTS["mistral_args"].template + THINKS)),
        DIALECTS["mistral_args"].write,
    )
    llm.will_say(text := "<think>Hm.</think>Sure." + write([("find", {"word": "oak"}), ("wait", {})]))
    [sample] = llm.chat(GO, tools=TOOLS, parallel_tool_calls=False)[0].outputs
    [call] = sample.message["tool_calls"]
    assert (sample.text, call["function"]) == (text, {"name": "find", "arguments": '{"word": "oak"}'})
    assert (sample.message["reasoning_content"], sample.message["content"]) == ("Hm.", "Sure.")
    [second] = llm.chat([*GO, sample.message, say("tool", "done")], tools=TOOLS, tool_choice="none")
    assert f"tool:#{call['id']} done" in second.prompt
    assert "tool_calls" not in second.outputs[0].message
    assert llm.generate("Go")[0].outputs[0].message is None


def test_the_library_forces_a_call_or_constrains_the_whole_reply(open_llm):
    llm, tools = open_llm(), [tool("f", {"a": {"enum": [1]}}, ["a"])]
    for output in llm.chat([GO, GO], tools=tools, tool_choice="required", parallel_tool_calls=False):
        [call] = output.outputs[0].message["tool_calls"]
        assert call["function"] == {"name": "f", "arguments": '{"a": 1}'}
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))
    assert llm.chat(GO, params)[0].outputs[0].message == say("assistant", "yes")
    with refused("tool_choice forces a call"):
        llm.chat(GO, params, tools=tools, tool_choice="required")
    with refused("a request whose tools hold such a function"):
        llm.chat(GO, tools=tools, tool_choice={"type": "function", "function": {"name": "g"}})


@pytest.mark.parametrize("form", ["text", "utf-8-sig", "utf-16", "json"])
def test_a_template_can_be_replaced(open_llm, tmp_path, form):
    given = source = "{{ messages[0].content }}\r\né"
    if form == "json":
        (given := tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": source}))
    elif form != "text":
        (given := tmp_path / "mine.jinja").write_bytes(source.encode(form))
    assert open_llm(chat_template=given).chat(GO, SamplingParams(max_tokens=1))[0].prompt == "Go\né"


def test_a_bad_template_is_refused_before_the_model_is_read(open_llm, tmp_path):
    (tmp_path / "empty.jinja").touch()
    for given, message in [
        ("chatml", "Can't read chatml"),
        (tmp_path / "empty.jinja", "holds no template"),
        ("\n{% if %}", "line 2"),
        (3, "a Jinja file"),
    ]:
        with refused(message):
            open_llm(tmp_path / "no model", chat_template=given)
