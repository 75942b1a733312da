import json
import random

import openai
import pydantic
import pytest
from openai.types.responses import Response

from sennit.server.responses.store import Record, ResponseStore
from sennit.server.wire import ApiError
from tests.server.dialects import PARAMETERS, SAY, call_text, response_events, typed
from tests.server.harness import HELLO, MODEL, RESPONSES, error_of, exchange, script
from tests.server.models import NAN_TOKEN

TOOLS = [{"type": "function", **SAY}]
NO_THINKING = {"reasoning": {"effort": "none"}}
NO_IMAGE = "[image left out: only text can be read]"


def respond(server, **fields):
    response = server.post(RESPONSES, **{"input": "Hello", **fields})
    assert response.status_code == 200, response.text
    return typed(Response, response.json())


def stream(server, **fields):
    return response_events(server.post(RESPONSES, **{"input": "Hello", "stream": True, **fields}))


def message(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text} for text in texts]}


def test_a_stream_opens_fills_and_closes_each_item(server):
    found = stream(server, tools=TOOLS, **script("<think>Hm</think>Hi" + call_text("abcdef")))
    kinds = [event.type.removeprefix("response.") for event in found if event.type != "response.in_progress"]
    assert [kind for kind, following in zip(kinds, [*kinds[1:], ""], strict=True) if kind != following] == [
        "created",
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    assert kinds.count("function_call_arguments.delta") > 6
    assert found[-1].response.usage.output_tokens_details.reasoning_tokens == len("<think>Hm")


def test_the_clients_helper_puts_a_stream_together(server):
    extra = script("<think>Hm</think>Hi" + call_text("a"))
    with server.client.responses.stream(model=MODEL, input="Hello", tools=TOOLS, extra_body=extra) as events:
        response = events.get_final_response()
    assert (response.output_text, response.output[2].arguments) == ("Hi", '{"text": "a"}')


def test_a_call_that_is_cut_off_is_never_completed_and_goes_back_as_text(server, shown):
    written = call_text("abcdef")[:-18]
    fields = {"tools": TOOLS, "max_output_tokens": len(written), **script(written)}
    whole, streamed = respond(server, **fields), stream(server, **fields)[-1].response
    assert [(item.type, item.status) for item in whole.output] == [("message", "incomplete")]
    assert (streamed.output[0].type, streamed.output[0].status) == ("function_call", "incomplete")
    for response in (whole, streamed):
        assert (response.output_text, response.incomplete_details.reason) == (written, "max_output_tokens")
        history = [*HELLO, *response.to_dict()["output"], *HELLO]
        assert shown.response(input=history) == shown.chat(
            messages=[*HELLO, {"role": "assistant", "content": written}, *HELLO]
        )


def test_a_text_format_gives_an_object_of_the_clients_class(server):
    class Answer(pydantic.BaseModel):
        is_true: bool

    parse = server.client.responses.parse
    response = parse(model=MODEL, input="Hello", text_format=Answer, extra_body={"seed": 0}, **NO_THINKING)
    assert isinstance(response.output_parsed, Answer)
    assert typed(Response, respond(server, text={"format": {"type": "json_object"}}, max_output_tokens=1))


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "shout"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "shout"}]},
    ],
)
def test_a_call_can_be_forced(server, choice):
    tools = [*TOOLS, {"type": "function", "name": "shout", "parameters": {"properties": {}}}]
    response = respond(
        server, tools=tools, tool_choice=choice, parallel_tool_calls=False, seed=0, **NO_THINKING
    )
    assert [(item.name, json.loads(item.arguments)) for item in response.output] == [("shout", {})]


def test_a_request_like_codexs_is_answered_without_the_tools_that_cant_be_offered(server):
    patch = {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "syntax": "lark"}}
    notes = {"type": "namespace", "name": "mcp__notes__", "description": "Notes.", "tools": [*TOOLS, patch]}
    own = {"type": "namespace", "name": "functions", "tools": [{"type": "function", "name": "wait"}]}
    fields = {
        "instructions": "You write code.",
        "input": [{"type": "additional_tools", "role": "developer", "tools": [own]}, message("user", "Go.")],
        "tools": [{"type": "web_search", "external_web_access": False}, notes],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "thread",
        "client_metadata": {"turn": "1"},
    }
    written = call_text("a", "mcp__notes__say") + call_text("b", "wait") + call_text("c", "apply_patch")
    first, second, rest = stream(server, **fields, **script(written))[-1].response.output
    assert [(call.namespace, call.name) for call in (first, second)] == [
        ("mcp__notes__", "say"),
        ("functions", "wait"),
    ]
    assert rest.content[0].text == call_text("c", "apply_patch")
    respond(server, **fields, max_output_tokens=1)
    assert [server.log().count(f"type '{kind}' can't be") for kind in ("web_search", "custom")] == [1, 1]


@pytest.mark.parametrize(
    ("items", "messages"),
    [
        (
            [message("developer", "a", "b"), {"role": "user", "content": "c"}],
            [
                {"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]},
                {"role": "user", "content": "c"},
            ],
        ),
        (
            [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, *HELLO],
            [{"role": "assistant", "content": "No."}, *HELLO],
        ),
        (
            [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
                {"type": "reasoning", "summary": [], "encrypted_content": "another provider's"},
                {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": None},
            ],
            exchange("n__f", {}, "", reasoning_content="Hm"),
        ),
        (
            [
                {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "+a"},
                {"type": "custom_tool_call_output", "call_id": "1", "output": [{"type": "input_image"}]},
            ],
            exchange("patch", {"input": "+a"}, NO_IMAGE),
        ),
        (
            [{"type": "web_search_call", "id": "1", "status": "failed", "action": {"query": "é"}}],
            exchange("web_search", {"action": {"query": "é"}}, "failed"),
        ),
        (
            [
                {"type": "shell_call", "id": "a", "call_id": "1", "action": ["ls"]},
                {"type": "shell_call_output", "call_id": "1", "output": "é"},
            ],
            exchange("shell", {"action": ["ls"]}, '{"status": "completed", "output": "é"}'),
        ),
        (
            [{"type": "mcp_list_tools", "id": "1", "server_label": "a", "tools": []}],
            exchange("mcp_list_tools", {"server_label": "a", "tools": []}, "completed"),
        ),
        (
            [{"type": "image_generation_call", "id": "1", "result": "AAAA"}],
            exchange("image_generation", {"result": NO_IMAGE}, "completed"),
        ),
        (
            [
                {"type": "computer_call", "id": "a", "call_id": "1", "action": {"type": "wait"}},
                {"type": "computer_call_output", "call_id": "1", "output": {"image_url": "data:,AAAA"}},
            ],
            exchange(
                "computer",
                {"action": {"type": "wait"}},
                json.dumps({"status": "completed", "output": NO_IMAGE}),
            ),
        ),
    ],
    ids=["parts", "refusal", "summary", "freeform", "hosted", "built_in", "mcp", "picture", "screenshot"],
)
def test_items_stand_for_chat_messages(shown, items, messages):
    assert shown.response(input=[*HELLO, *items]) == shown.chat(messages=[*HELLO, *messages])


def test_reasoning_comes_back_from_its_encrypted_content_alone(server, shown):
    response = respond(server, include=["reasoning.encrypted_content"], **script("<think>Hm é</think>Hi"))
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": response.output[0].encrypted_content}
    assert "Hm é" in shown.response(input=[*HELLO, sealed, message("assistant", "Hi"), *HELLO])


def test_a_stored_response_can_be_fetched_continued_quoted_and_deleted(server):
    responses = server.client.responses
    first = responses.create(model=MODEL, input="Hello", instructions="Once.", extra_body=script("Hi"))
    assert responses.retrieve(first.id) == first
    reference = {"type": "item_reference", "id": first.output[0].id}
    ways = [
        {"input": [*HELLO, message("assistant", "Hi"), *HELLO]},
        {"previous_response_id": first.id},  # its instructions don't carry over
        {"input": [*HELLO, reference, *HELLO]},
    ]
    replies = [respond(server, **way, seed=0, max_output_tokens=16) for way in ways]
    assert len({(reply.usage.input_tokens, reply.output_text) for reply in replies}) == 1
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)
    assert error_of(server.post(RESPONSES, **ways[2]), 404)["param"] == "input[1].id"
    assert respond(server, previous_response_id=replies[1].id, max_output_tokens=1).status
    for missing in (first.id, respond(server, store=False, max_output_tokens=1).id):
        error = error_of(server.post(RESPONSES, input="a", previous_response_id=missing))
        assert (error["param"], error["code"]) == ("previous_response_id", "previous_response_not_found")


def test_the_store_keeps_the_latest_used_responses_that_fit():
    rng, store, expected = random.Random(0), ResponseStore(10_000), {}
    for name in map(str, range(300)):
        record = Record(b"{}", bytes(rng.choice([10, 2000, 20_000])), {f"item{name}": b"{}"})
        store.add(name, record)
        if record.num_bytes <= 10_000:
            expected[name] = record
        while sum(record.num_bytes for record in expected.values()) > 10_000:
            del expected[next(iter(expected))]
        if (wanted := str(rng.randint(int(name) - 8, int(name)))) in expected:
            expected[wanted] = expected.pop(wanted)
            assert store.get(wanted) is expected[wanted]
        else:
            with pytest.raises(ApiError, match="has been dropped"):
                store.item(f"item{wanted}", "id")
        assert store.num_bytes == sum(record.num_bytes for record in expected.values())


def test_references_cant_multiply_a_body_past_its_limit(guarded):
    item = respond(guarded, **script("a" * 200)).output[0]
    assert "65536 stored bytes" in error_of(guarded.post(RESPONSES, input=[{"id": item.id}] * 400))["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": 1}, "input"),
        ({"input": "a" * 2048}, "input"),
        ({"input": [{"content": "a"}]}, "input[0].role"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input[0].call_id"),
        ({"input": [{"role": "user", "message": 2, "content": [1]}]}, "input[0].content[0]"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"tools": [{"type": "function", "function": SAY}]}, "tools[0].name"),
        ({"tool_choice": {"type": "function", "function": SAY}}, "tool_choice.name"),
        ({"tools": [{"name": "f", "strict": True, "parameters": {"$ref": "#/a"}}]}, "tools"),
        (
            {"tools": [{"name": "a__b"}, {"type": "namespace", "name": "a", "tools": [{"name": "b"}]}]},
            "tools",
        ),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_schema", "json_schema": {"schema": {}}}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation"),
    ],
)
def test_a_bad_request_is_refused_by_field(server, fields, param):
    assert error_of(server.post(RESPONSES, **{"input": "a", **fields}))["param"] == param


def test_a_schema_that_couldnt_be_echoed_is_refused(server):
    body = json.dumps({"input": "a", "tools": [{"name": "f", "parameters": PARAMETERS | {"default": 0.5}}]})
    assert error_of(server.http.post(RESPONSES, content=body.replace("0.5", "1e999")))["param"] == "tools"


def test_a_failure_in_mid_stream_is_the_last_event(guarded):
    response = stream(guarded, **script([*b"Hi", NAN_TOKEN]))[-1].response
    assert (response.status, response.error.code, response.output_text) == ("failed", "server_error", "Hi")
