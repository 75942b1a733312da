import http.client
import socket

import pytest

from sennit.server import api, bodies
from tests.server.harness import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, error_of
from tests.server.models import KEY, ORIGIN

TOOL = {"type": "function", "function": {"name": "f"}}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[1], []]}, "prompt"),
        ({"prompt": [1, 301]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [[1], [2, True]]}, "prompt[1][1]"),
        ({"prompt": "a" * 2048}, "prompt"),
        ({"prompt": ["a"] * 4097}, "prompt"),
        ({"prompt": ["a"] * 65, "n": 64}, "n"),
        ({"n": 0}, "n"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"stop": ["a"] * 257}, "stop"),
        ({"stop_token_ids": [301]}, "stop_token_ids"),
        ({"logit_bias": {"one": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"logprobs": 129}, "logprobs"),
        ({"logprobs": 128, "n": 64, "max_tokens": 2000}, "logprobs"),
        ({"prompt": "a" * 2000, "n": 4096, "echo": True}, "n"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "end"}, "suffix"),
        ({"mirostat": 2}, "mirostat"),
        ({"repeat_penalty": -1}, "repeat_penalty"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"n_predict": "all"}, "n_predict"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_regex": "", "min_tokens": 2}, "guided_regex"),
        ({"structured_outputs": {}}, "structured_outputs"),
        ({"structured_outputs": {"json": {"description": "a" * 300_000}}}, "structured_outputs"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format",
        ),
        ({"hidden_states": {"layers": [4]}}, "hidden_states.layers"),
        ({"hidden_states": {}, "stream": True}, "hidden_states"),
        ({"hidden_states": {}, "prompt": "a" * 2000, "n": 256}, "hidden_states"),
        ({"kv_transfer_params": {}}, "kv_transfer_params"),
    ],
)
def test_a_bad_completion_is_refused_by_field(server, fields, param):
    assert error_of(server.post(COMPLETIONS, **{"prompt": "a", **fields}))["param"] == param


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": ["a"]}, "messages[0]"),
        ({"messages": [{"content": "a"}]}, "messages"),
        ({"messages": [{"role": "user", "content": "a" * 2048}]}, "messages"),
        ({"messages": [{"role": "user", "content": "a", "name": nested(70)}]}, "messages"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"echo": True}, "echo"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": [{**TOOL, "type": "Function"}]}, "tools[0].type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": "required", "guided_regex": "a"}, "tool_choice"),
    ],
)
def test_a_bad_chat_is_refused_by_field(server, fields, param):
    assert error_of(server.post(CHAT, **{"messages": HELLO, **fields}))["param"] == param


def test_an_overlong_prompt_has_the_code_and_words_that_agents_look_for(server):
    error = error_of(server.post(CHAT, messages=[{"role": "user", "content": "a" * 2048}]))
    assert error["code"] == "context_length_exceeded"
    assert "exceeds the available context size" in error["message"]


def test_fields_without_effect_are_accepted(server):
    fields = {"user": "me", "best_of": 1, "suffix": None, "mirostat": None, "top_k": 40.0, "max_tokens": 1}
    assert server.post(COMPLETIONS, prompt="a", **fields).status_code == 200
    fields = {"repeat_penalty": 1.0, "mirostat": 0, "n_predict": -1, "id_slot": 0, "functions": []}
    fields |= {"stream_options": {"include_obfuscation": True}, "prompt_cache_options": {}, "max_tokens": 1}
    tools = [{**TOOL, "cache_control": {"type": "ephemeral"}}]
    assert server.post(CHAT, messages=HELLO, tools=tools, **fields).status_code == 200


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", b'{"prompt": "a"', b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 39_000]
    + [b'{"prompt": "a", "top_p": %s}' % number for number in (b"NaN", b"1e999", b"9" * 400)],
    ids=lambda data: repr(data[:30]),
)
def test_a_body_that_isnt_a_strict_json_object_is_refused(server, data):
    error_of(server.http.post(COMPLETIONS, content=data))


def test_other_mistakes_have_the_same_shape(server):
    assert error_of(server.post(COMPLETIONS, prompt="a", model="other"), 404)["code"] == "model_not_found"
    assert error_of(server.post("/detokenize", tokens=[2**40]))["param"] == "tokens"
    assert error_of(server.post("/tokenize"))["param"] == "prompt"
    error_of(server.http.get("/v1/moderations"), 404)
    error_of(server.http.get(COMPLETIONS), 405)


def test_a_large_body_is_refused_unread_or_as_it_grows(guarded):
    connection = http.client.HTTPConnection("127.0.0.1", guarded.port, timeout=120)
    connection.request(
        "POST", COMPLETIONS, headers={"Content-Length": "65537", "Authorization": f"Bearer {KEY}"}
    )
    assert connection.getresponse().status == 413
    connection.close()
    error_of(guarded.http.post("/tokenize", content=iter([b" " * 40_000] * 2)), 413)


def test_no_url_in_a_request_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        error_of(server.post(CHAT, messages=image))
        parts = [{"type": "input_image", "image_url": url}, {"type": "input_file", "file_url": url}]
        result = {"type": "function_call_output", "call_id": "1", "output": parts}
        tools = [{"type": "mcp", "server_url": url}]
        assert server.post(RESPONSES, input=[*HELLO, result], tools=tools, max_output_tokens=1).is_success
        document = {"role": "user", "content": [{"type": "document", "source": {"type": "url", "url": url}}]}
        assert server.post(MESSAGES, messages=[document], max_tokens=1).status_code == 400
        error_of(server.post(CHAT, messages=HELLO, guided_json={"$ref": url}))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_server_names_replies(server):
    ids = {server.complete(extra={"request_id": "mine"}, max_tokens=0).id for _ in "12"}
    assert len(ids) == 2
    assert not any("mine" in name for name in ids)


def test_the_key_covers_every_route_but_health(guarded):
    paths = [*guarded.http.get("/openapi.json").json()["paths"], "/openapi.json", "/missing"]
    for given in ("", KEY, f"Basic {KEY}", f"Bearer {KEY}!", b"Bearer \xff"):
        statuses = {
            path: guarded.http.get(path, headers={"Authorization": given}).status_code for path in paths
        }
        assert statuses == {**dict.fromkeys(paths, 401), "/health": 200}


def test_only_listed_hosts_and_origins_are_served(server, guarded):
    for headers in ({"Host": "models.test"}, {"Host": "localhost.test"}, {"Host": "["}, {"Origin": ORIGIN}):
        error_of(server.http.get("/v1/models", headers=headers), 403)
    for host in ("localhost:1", "[::1]:1", "MODELS.test"):
        assert guarded.http.get("/v1/models", headers={"Host": host}).status_code == 200
    error_of(guarded.http.get("/v1/models", headers={"Origin": "null"}), 403)
    preflight = {"Origin": ORIGIN, "Authorization": "", "Access-Control-Request-Method": "POST"}
    for response in (
        guarded.http.options(CHAT, headers=preflight),
        guarded.http.get("/v1/models", headers={"Origin": ORIGIN}),
    ):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, ORIGIN)


def test_no_request_thread_has_to_build_a_validator():
    models = [x for x in vars(api).values() if isinstance(x, type) and issubclass(x, bodies.Body)]
    assert {bodies.TokenizeBody, api.ResponsesBody, api.MessagesBody} <= set(models)
    assert [model for model in models if not model.__pydantic_complete__] == []
