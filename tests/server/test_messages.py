import json
import time

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message

from tests.server.dialects import SAY, anthropic_tool, call_text, message_events, typed
from tests.server.harness import HELLO, MESSAGES, MODEL, exchange, named_events, script
from tests.server.models import KEY, NAN_TOKEN
from tests.support.errors import refused

TOOLS = [anthropic_tool(SAY)]
BODY = {"model": MODEL, "messages": HELLO, "max_tokens": 200}
NO_THINKING = {"thinking": {"type": "disabled"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
DOCUMENT = {
    "type": "document",
    "title": "A",
    "source": {"type": "content", "content": [{"type": "text", "text": line} for line in "bc"]},
}


def ask(server, **fields):
    response = server.post(MESSAGES, **BODY | fields)
    assert response.status_code == 200, response.text
    return typed(Message, response.json())


def failure(response, status=400):
    assert response.status_code == status, response.text
    return typed(ErrorResponse, response.json()).error


def turn(role, *blocks):
    return {"role": role, "content": [text(x) if isinstance(x, str) else x for x in blocks]}


def text(value):
    return {"type": "text", "text": value}


def use(name, arguments, kind="tool_use"):
    return {"type": kind, "id": "1", "name": name, "input": arguments}


def result(content, kind="tool_result", **fields):
    return {"type": kind, "tool_use_id": "1", "content": content, **fields}


def test_a_stream_opens_fills_and_closes_each_block(server):
    fields = {"tools": TOOLS, "stream": True, **script("<think>Hm</think>Hi" + call_text("abcdef"))}
    found = message_events(server.post(MESSAGES, **BODY, **fields))
    kinds = [x.delta.type if x.type == "content_block_delta" else x.type for x in found]
    assert [kind for kind, following in zip(kinds, [*kinds[1:], ""], strict=True) if kind != following] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert kinds.count("input_json_delta") > 6
    assert [event.index for event in found if event.type == "content_block_stop"] == [0, 1, 2]
    assert found[-2].delta.stop_reason == "tool_use"


def test_each_ending_has_its_reason(server):
    def ending(**fields):
        message = ask(server, **script("abENDc") | fields)
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert ending() == ("abENDc", "end_turn", None)
    assert ending(stop_sequences=["END"]) == ("ab", "stop_sequence", "END")
    assert ending(max_tokens=1) == ("a", "max_tokens", None)
    room = 2048 - server.anthropic.messages.count_tokens(model=MODEL, messages=HELLO).input_tokens
    long = [turn("user", "Hello" + "o" * (room - 2))]
    assert ending(messages=long) == ("ab", "model_context_window_exceeded", None)


def test_a_call_that_is_cut_off_is_no_reason_to_use_a_tool(server):
    written = call_text("abcdef")[:-18]
    fields = {"tools": TOOLS, "max_tokens": len(written)}
    assert [block.text for block in ask(server, **fields, **script(written)).content] == [written]
    with server.anthropic.messages.stream(**BODY | fields, extra_body=script(written)) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.content[-1].text) == ("max_tokens", written)


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_goes_on_without_a_thread(server, stream):
    error = server.post(MESSAGES, **BODY, thread={"type": "create"}).json()["error"]
    assert error["details"] == {"error_code": "thread_unsupported_request"}
    runner = server.anthropic.beta.messages.tool_runner(
        **BODY, tools=[], stream=stream, extra_body=script("Hi")
    )
    assert runner.until_done().content[0].text == "Hi"


def test_count_tokens_counts_the_prompt_even_beyond_the_context(server):
    fields = {"system": "Be brief.", "tools": TOOLS, **NO_THINKING}
    count, usage = server.anthropic.messages.count_tokens, ask(server, max_tokens=1, **fields).usage
    short = count(model=MODEL, messages=HELLO, **fields).input_tokens
    assert short == usage.input_tokens + usage.cache_read_input_tokens
    assert (
        count(model=MODEL, messages=[turn("user", "Hello" + "o" * 3000)], **fields).input_tokens
        == short + 3000
    )


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "wait"}])
def test_a_call_can_be_forced(server, choice):
    tools, choice = [{"name": "wait", "input_schema": {"properties": {}}}], {**choice}
    choice["disable_parallel_tool_use"] = True
    message = ask(server, tools=tools, tool_choice=choice, seed=0, **NO_THINKING)
    assert [(block.name, block.input) for block in message.content] == [("wait", {})]


def test_an_output_format_gives_an_object_of_the_clients_class(server):
    class Answer(pydantic.BaseModel):
        is_true: bool

    message = server.anthropic.messages.parse(
        **BODY, output_format=Answer, extra_body={"seed": 0}, **NO_THINKING
    )
    assert isinstance(message.parsed_output, Answer)


def test_a_request_like_claude_codes_is_answered_and_its_start_is_reused(server):
    def send(serial):
        hint = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
        return server.anthropic.beta.messages.create(
            model=MODEL,
            max_tokens=32_000,
            timeout=120,
            system=[text(f"x-anthropic-billing-header: cch={serial};"), text("You write code.") | hint],
            messages=[turn("user", "A reminder.", text("Go.") | hint), turn("system", "Mind the time.")],
            tools=[TOOLS[0] | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web_search"}],
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": "me"},
            betas=["interleaved-thinking-2025-05-14"],
            extra_body=script("Hm</think>" + call_text("a")),
        )

    first, second = send("1a"), send("2b")
    assert [block.type for block in first.content] == ["thinking", "tool_use"]
    assert second.usage.input_tokens == 1
    assert server.log().count("type 'web_search_20250305' can't be") == 1


@pytest.mark.parametrize(
    ("turns", "messages"),
    [
        (
            [
                turn("assistant", {"type": "thinking", "thinking": "Hm"}, {"type": "redacted_thinking"}),
                turn("assistant", use("f", {"a": [1]})),
                turn("user", "Also", result("no", is_error=True)),
            ],
            [
                *exchange("f", {"a": [1]}, "Error: no", reasoning_content="Hm"),
                {"role": "user", "content": "Also"},
            ],
        ),
        (
            [turn("assistant", use("f", {})), turn("user", result([IMAGE]))],
            exchange("f", {}, "[image left out: only text can be read]"),
        ),
        ([turn("assistant", use("f", {})), turn("user", result(None))], exchange("f", {}, "")),
        (
            [
                turn(
                    "assistant",
                    use("web_search", {"query": "é"}, "server_tool_use"),
                    result([{"title": "é", "encrypted_content": "AAAA"}], "web_search_tool_result"),
                    "Found.",
                ),
                turn("user", {"type": "document", "title": "A", "source": {"type": "text", "data": "b"}}),
            ],
            [
                *exchange("web_search", {"query": "é"}, '[{"title": "é"}]'),
                {"role": "assistant", "content": "Found."},
                {"role": "user", "content": "A\nb"},
            ],
        ),
        ([turn("assistant")], []),
        (
            [turn("assistant", use("read", {})), turn("user", result([DOCUMENT]), DOCUMENT)],
            [*exchange("read", {}, "A\nb\nc"), {"role": "user", "content": "A\nb\nc"}],
        ),
    ],
    ids=["error", "image", "nothing", "hosted", "empty_prefill", "document"],
)
def test_blocks_stand_for_chat_messages(shown, turns, messages):
    assert shown.message(messages=[*HELLO, *turns], max_tokens=1) == shown.chat(messages=[*HELLO, *messages])


def test_a_turn_of_very_many_blocks_is_refused_in_linear_time(shown):
    blocks = [{"type": "thinking", "thinking": "a" * 1000}, use("f", {}), "a" * 1000] * 7000
    started = time.process_time()
    with refused("context"):
        shown.message(messages=[*HELLO, turn("assistant", *blocks)], max_tokens=1)
    assert time.process_time() - started < 3


def test_a_last_message_of_the_assistant_is_continued(shown):
    assert shown.message(messages=[*HELLO, turn("assistant", "It is")], max_tokens=1).endswith("\nIt is")


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [turn("user", IMAGE)]}, "messages[0].content[0].type"),
        ({"messages": [turn("assistant", use("f", "{}"))]}, "messages[0].content[0].input"),
        ({"system": 1}, "system"),
        ({"stop_sequences": [1]}, "stop_sequences[0]"),
        ({"stop_sequences": list(map(str, range(257)))}, "stop_sequences"),
        ({"temperature": -1}, "temperature"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}, "tool_choice"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "output_config.format",
        ),
        ({"container": "a"}, "container"),
    ],
)
def test_a_bad_request_is_refused_by_field(server, fields, field):
    error = failure(server.post(MESSAGES, **BODY | fields))
    assert (error.type, error.message.split()[0].rstrip(":")) == ("invalid_request_error", field)


def test_other_mistakes_have_anthropics_shape_too(server, guarded):
    long = failure(server.post(MESSAGES, **BODY | {"messages": [turn("user", "a" * 2048)]}))
    assert long.message.startswith("prompt is too long")
    assert failure(server.post(MESSAGES, **BODY | {"model": "other"}), 404).type == "not_found_error"
    assert failure(server.post(f"{MESSAGES}/batches"), 404).type == "not_found_error"
    assert failure(server.http.get(MESSAGES, headers={"Host": "a.test"}), 403).type == "permission_error"
    assert "messages is missing" in failure(server.post(f"{MESSAGES}/count_tokens")).message
    assert "expected JSON" in failure(server.http.post(MESSAGES, content=b"{")).message
    failure(guarded.http.post(MESSAGES, content=iter([b" " * 40_000] * 2)), 413)


def test_the_key_is_taken_from_anthropics_header(guarded):
    count = {"model": MODEL, "messages": HELLO}
    headers = {"Authorization": "", "X-Api-Key": KEY}
    assert guarded.http.post(f"{MESSAGES}/count_tokens", json=count, headers=headers).json()["input_tokens"]
    with pytest.raises(anthropic.AuthenticationError) as raised:
        guarded.anthropic.with_options(api_key="wrong").messages.count_tokens(**count)
    assert typed(ErrorResponse, raised.value.body).error.type == "authentication_error"


def test_a_failure_is_an_api_error_even_in_mid_stream(guarded):
    fields = BODY | script([*b"Hi", NAN_TOKEN])
    assert failure(guarded.post(MESSAGES, **fields), 500).type == "api_error"
    last = named_events(guarded.post(MESSAGES, **fields, stream=True))[-1]
    assert typed(ErrorResponse, last).error.type == "api_error"


@pytest.mark.parametrize(
    "value", ["1e999", "9" * 400, '"\\ud800"', "[" * 150 + "]" * 150], ids=lambda x: x[:6]
)
def test_arguments_that_json_can_barely_carry_dont_fail_a_reply(server, value):
    written = call_text(0.5).replace("0.5", value)
    response = server.post(MESSAGES, **BODY | {"max_tokens": 900}, tools=TOOLS, **script(written))
    assert response.status_code == 200, response.text
    assert json.loads(response.text)["content"]
