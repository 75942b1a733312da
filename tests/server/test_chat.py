import json

import pydantic
import pytest

from tests.server.harness import CHAT, COMPLETIONS, HELLO, MODEL, events, exchange, script
from tests.server.models import NAN_TOKEN
from tests.support.tokenizer import BOS

PARAMETERS = {
    "type": "object",
    "properties": {"text": {"enum": ["a", "b"]}},
    "required": ["text"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("say", "shout")
]
THINK = {"chat_template_kwargs": {"enable_thinking": True}}


def call(name, text):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'text': text}})}\n</tool_call>"


def calls_of(choice):
    return [(x.function.name, json.loads(x.function.arguments)) for x in choice.message.tool_calls or ()]


def rendered(server, messages, **options):
    tokens = server.post(f"{CHAT}/render", messages=messages, **options).json()["token_ids"]
    return server.post("/detokenize", tokens=tokens).json()["prompt"]


@pytest.fixture(params=["whole", "streamed"])
def reply(request, server):
    """The one choice of a reply. The official client's own helper puts a stream together."""

    def ask(extra, **options):
        if request.param == "whole":
            return server.chat(extra=extra, **options).choices[0]
        stream = server.client.chat.completions.stream(
            model=MODEL, messages=HELLO, extra_body=extra, **options
        )
        with stream as chunks:
            return chunks.until_done().current_completion_snapshot.choices[0]

    return ask


def test_split_and_invalid_characters_arrive_as_text(reply):
    data = [*"🙂".encode(), 0xFF]
    choice = reply(script(data), logprobs=True, top_logprobs=2)
    assert choice.message.content == "🙂\ufffd"
    assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)
    assert len(choice.logprobs.content) == len(data) + 1


def test_logprob_bytes_spell_the_reply(server):
    extra = {"guided_choice": ["🙂"], "reasoning_effort": "none"}
    [choice] = server.chat(extra=extra, logprobs=True).choices
    assert [entry.bytes for entry in choice.logprobs.content] == [[byte] for byte in "🙂".encode()]
    [choice] = server.chat(logit_bias={"255": 100}, max_tokens=1, logprobs=True).choices
    assert (choice.message.content, choice.logprobs.content[0].bytes) == ("\ufffd", [255])


def test_choices_of_one_seed_are_independent_and_repeatable(server):
    def texts(chunks):
        return [
            "".join(x.delta.content or "" for c in chunks for x in c.choices if x.index == i)
            for i in range(4)
        ]

    options = {"n": 4, "seed": 5, "max_completion_tokens": 12}
    *chunks, last = server.chat(**options, stream=True, stream_options={"include_usage": True})
    whole = server.chat(**options)
    assert texts(chunks) == [choice.message.content for choice in whole.choices]
    assert len(set(texts(chunks))) == 4
    assert all(chunk.usage is None for chunk in chunks)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_running_usage_is_sent_on_request(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.chat(extra=script("abc"), stream=True, stream_options=options)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 4, 4]


def test_line_separators_dont_split_an_event(server):
    chunks = events(server.post(CHAT, messages=HELLO, stream=True, **script("a\u2028\x85b")).text)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "a\u2028\x85b"


def test_a_prompt_has_one_bos_and_is_the_rendered_one(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    tokens = server.chat(parts, {"return_token_ids": True}, max_tokens=1).prompt_token_ids
    assert tokens.count(BOS) == 1
    assert tokens == server.post(f"{CHAT}/render", messages=HELLO).json()["token_ids"]
    assert tokens == server.post("/tokenize", messages=HELLO).json()["tokens"]


def test_render_takes_the_options_of_speculators(server):
    long = [{"role": "developer", "content": "x" * 3000}]
    options = {"add_generation_prompt": False, "truncate_prompt_tokens": 11, "truncation_side": "right"}
    assert rendered(server, long, **options) == "<s><|turn|>system\nxx"
    assert rendered(server, HELLO, **THINK).endswith("<think>")
    assert rendered(server, HELLO, reasoning_effort="low").endswith("<think>")
    assert rendered(server, HELLO, continue_final_message=True).endswith("Hello")


def test_calls_are_parsed_and_can_be_replayed(server, reply):
    choice = reply(script("Sure." + call("say", "</tool_call>") + call("shout", "b")), tools=TOOLS)
    assert calls_of(choice) == [("say", {"text": "</tool_call>"}), ("shout", {"text": "b"})]
    assert (choice.message.content, choice.finish_reason) == ("Sure.", "tool_calls")
    first, second = choice.message.tool_calls
    assert first.id != second.id
    turn = [
        *HELLO,
        choice.message.model_dump(),
        {"role": "tool", "tool_call_id": first.id, "content": "said"},
    ]
    assert "<tool_call>shout text=b</tool_call>" in rendered(server, turn, tools=TOOLS)
    assert server.chat(turn, tools=TOOLS, max_tokens=1).choices


def test_tool_choice_none_and_single_calls_are_obeyed(reply):
    text = call("say", "a") + call("shout", "b")
    choice = reply(script(text), tools=TOOLS, tool_choice="none")
    assert (choice.message.content, calls_of(choice), choice.finish_reason) == (text, [], "stop")
    assert calls_of(reply(script(text), tools=TOOLS, parallel_tool_calls=False)) == [("say", {"text": "a"})]


@pytest.mark.parametrize("forced", ["required", {"type": "function", "function": {"name": "shout"}}])
def test_a_forced_call_follows_its_schema(reply, forced):
    options = {"parallel_tool_calls": False, "seed": 0}
    choice = reply({"reasoning_effort": "none"}, tools=TOOLS, tool_choice=forced, max_tokens=400, **options)
    [(name, arguments)] = calls_of(choice)
    assert name == "shout" or forced == "required"
    assert arguments["text"] in ("a", "b")
    assert choice.finish_reason == "tool_calls"


@pytest.mark.parametrize(("extra", "opening"), [({}, "<think>"), (THINK, "")])
def test_reasoning_is_split_from_content(reply, extra, opening):
    message = reply({**extra, **script(f"{opening}I could use <tool_call>.</think>Hi")}, tools=TOOLS).message
    assert message.reasoning_content == message.reasoning == "I could use <tool_call>."
    assert (message.content, message.tool_calls) == ("Hi", None)


def test_text_held_for_a_stop_string_still_reaches_the_parser(reply):
    message = reply({**THINK, **script("xEND")}, stop="END", max_tokens=3).message
    assert (message.reasoning_content, message.content) == ("xEN", "")


def test_a_response_format_gives_an_object_of_the_clients_class(server):
    class Answer(pydantic.BaseModel):
        is_true: bool

    parse = server.client.chat.completions.parse
    reply = parse(
        model=MODEL, messages=HELLO, response_format=Answer, seed=0, extra_body={"reasoning_effort": "none"}
    )
    assert isinstance(reply.choices[0].message.parsed, Answer)


def test_json_mode_gives_an_object(guarded):
    reply = guarded.chat(response_format={"type": "json_object"}, logit_bias={str(ord("}")): 100})
    assert reply.choices[0].message.content == "{}"


def test_with_tools_and_a_format_the_reply_is_a_call_or_formatted_content(reply):
    def ask(first_character):
        extra = {"reasoning_effort": "none", "guided_choice": ["yes"]}
        bias = {str(ord(first_character)): 100}
        return reply(extra, tools=TOOLS, parallel_tool_calls=False, logit_bias=bias, seed=0, max_tokens=200)

    assert (ask("y").message.content, len(calls_of(ask("<")))) == ("yes", 1)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_template_without_a_call_format_gets_tools_as_text(guarded, choice):
    extra = script(call("say", "a")) if choice == "auto" else None
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "seed": 0}
    [answer] = guarded.chat(extra=extra, **options).choices
    [(name, arguments)] = calls_of(answer)
    results = [{"role": "tool", "content": text} for text in "12"]
    text = rendered(guarded, [*HELLO, answer.message.model_dump(), *results, *HELLO], tools=TOOLS)
    _, system, _, second, *results, last, _ = text.split("<|turn|>")
    assert all(json.dumps(tool["function"]) in system for tool in TOOLS)
    assert second == f"assistant\n{call(name, arguments['text'])}</s>"
    assert [result.partition("\n\n")[0] for result in results] == [
        f"user\nResult of {name}: 1",
        "user\nResult of the call: 2",
    ]
    assert last == "user\nHello</s>"


def test_the_habits_of_llama_servers_clients_are_understood(server, guarded):
    def content(**fields):
        poisoned = {str(NAN_TOKEN): -100}  # an unseeded reply would draw it now and then
        body = {"messages": HELLO, "model": "b", "max_tokens": 12, "logit_bias": poisoned, **fields}
        return guarded.post("/chat/completions", **body).json()["choices"][0]["message"]["content"]

    assert content(seed=-1, min_tokens=12) != content(seed=-1, min_tokens=12)
    assert content(top_p=0) == content(temperature=0)
    assert content(max_tokens=-1, **script("a" * 20)) == "a" * 20
    assert content(json_schema={"const": 7}).strip() == "7"
    for kind in ("json_object", "json_schema"):
        assert content(response_format={"type": kind, "schema": {"const": 7}}).strip() == "7"
    assert server.http.get("/models").json() == server.http.get("/v1/models").json()


@pytest.mark.parametrize(
    ("path", "body", "logprobs"),
    [
        (CHAT, {"messages": HELLO}, {"logprobs": True, "top_logprobs": 3}),
        (COMPLETIONS, {"prompt": "a"}, {"logprobs": 3}),
    ],
)
def test_llama_servers_spellings_mean_the_same(server, path, body, logprobs):
    def choices(**fields):
        return server.post(path, **body, temperature=0, **fields).json()["choices"]

    ours = {"max_tokens": 40, "n": 2, "return_token_ids": True, **logprobs}
    theirs = {"n_predict": 40, "n_cmpl": 2, "return_tokens": True, "n_probs": 3, "repeat_last_n": -1}
    assert choices(**theirs, repeat_penalty=0.3) == choices(**ours, repetition_penalty=0.3) != choices(**ours)
    assert choices(**ours, logit_bias=[[97, 100], [98, False]])[0]["token_ids"] == [97] * 40


def test_the_keys_that_vllm_always_sends_are_null_unless_asked_for(server):
    chat = server.post(CHAT, messages=HELLO, **script("a")).json()
    [choice], [completion] = chat["choices"], server.post(COMPLETIONS, prompt="a").json()["choices"]
    for holder, keys in [
        (chat, ["prompt_logprobs", "prompt_token_ids", "kv_transfer_params", "system_fingerprint"]),
        (choice, ["token_ids", "logprobs"]),
        (choice["message"], ["reasoning", "refusal"]),
        (completion, ["prompt_logprobs", "prompt_token_ids", "token_ids", "logprobs"]),
    ]:
        assert [holder[key] for key in keys] == [None] * len(keys)


def test_allowed_tools_limit_the_calls_and_leave_the_prompt(server, reply):
    def allowing(mode):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "shout"}}]}
        return {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}

    choice = reply(script(call("say", "a") + call("shout", "b")), **allowing("auto"))
    assert (choice.message.content, calls_of(choice)) == (call("say", "a"), [("shout", {"text": "b"})])
    forced = reply({"reasoning_effort": "none"}, **allowing("required"), parallel_tool_calls=False, seed=0)
    assert [name for name, _ in calls_of(forced)] == ["shout"]
    assert rendered(server, HELLO, **allowing("auto")) == rendered(server, HELLO, tools=TOOLS)


def test_what_openai_accepts_is_accepted(server):
    for stop in ("", [""]):
        assert server.chat(extra=script("ab"), stop=stop, verbosity="low").choices[0].message.content == "ab"
    expected = rendered(server, [*HELLO, {"role": "assistant", "content": "No."}, *exchange("f", {}, "")])
    for refusal in (
        {"content": [{"type": "refusal", "refusal": "No."}]},
        {"content": None, "refusal": "No."},
    ):
        assert (
            rendered(server, [*HELLO, {"role": "assistant", **refusal}, *exchange("f", {}, None)]) == expected
        )
    freeform = {"type": "custom", "custom": {"name": "patch"}}
    assert rendered(server, HELLO, tools=[freeform, *TOOLS]) == rendered(server, HELLO, tools=TOOLS)
