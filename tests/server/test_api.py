"""The server's parts, as other hosts use them."""

import asyncio
import json
import random

import pytest
import tokenizers

from sennit import SennitError
from sennit.server import wire
from sennit.server.api import Api
from sennit.server.app import create_app
from sennit.server.bodies import ChatBody, CompletionBody
from sennit.server.messages.body import MessagesBody
from sennit.server.responses.body import ResponsesBody
from sennit.server.settings import Settings
from tests.support.checkpoints import copy_checkpoint, edit_json, scripted_checkpoint
from tests.support.errors import refused
from tests.support.tokenizer import EOS, TEMPLATE, TURN

SETTINGS = Settings(model_name="tiny")
HELLO = [{"role": "user", "content": "Hello"}]
ODD_VALUES = [
    *(
        None,
        True,
        0,
        1,
        -1,
        3,
        0.5,
        1e-30,
        1e-300,
        3e38,
        1e300,
        2**31,
        2**64,
        "",
        "a",
        "\0",
        "none",
        "required",
    ),
    *([], [0], [""], [[]], [None], [{}], {}, {"": ""}, {"0": 1}, {"type": "json_object"}, {"layers": []}),
    *(
        {"json": "1"},
        {"json": "[]"},
        {"grammar": ""},
        [{"function": {"name": "\n", "parameters": {"type": 0}}}],
    ),
]


def respond(llm, call):
    llm.engine.submit(call.requests)
    return call.response()


def test_odd_values_in_any_field_get_an_answer_or_a_4xx(open_llm, hybrid_folder):
    llm, rng = open_llm(hybrid_folder, max_model_len=24), random.Random(0)
    api = Api(llm.engine, SETTINGS)
    kinds = [
        (api.completion, CompletionBody, {"prompt": "a", "max_tokens": 2}),
        (api.chat, ChatBody, {"messages": [{"role": "u", "content": ""}], "max_tokens": 2}),
        (api.response, ResponsesBody, {"input": "", "max_output_tokens": 2}),
        (api.message, MessagesBody, {"messages": [{"role": "user", "content": ""}], "max_tokens": 2}),
    ]
    for prepare, kind, base in kinds:
        accepted = []

        def attempt(fields, prepare=prepare, base=base):
            try:
                body = {**base, "seed": 0, **fields}
                wire.encode(respond(llm, prepare(body)))
            except SennitError as error:
                assert wire.ApiError.of(error).status < 500, body
                return False
            return True

        for name in kind.model_fields:
            accepted += [
                (name, value) for value in ODD_VALUES if attempt({name: value}) and value is not None
            ]
        accepted.remove(("seed", -1))  # a random one
        for _ in range(150):
            attempt(dict(rng.sample(accepted, 5)))


@pytest.mark.parametrize("penalty", [1e-300, 3e38])
def test_an_extreme_penalty_still_leaves_a_token(llm, penalty):
    body = {"prompt": "abcdefgh", "guided_regex": "abcdefgh", "repetition_penalty": penalty}
    assert respond(llm, Api(llm.engine, SETTINGS).completion(body))["choices"][0]["text"] == "abcdefgh"


def test_special_tokens_that_mark_calls_reach_the_parser(open_llm, tmp_path):
    marker, name, arguments = TURN + 1, ord("f"), TURN + 2
    folder = scripted_checkpoint(tmp_path, [ord("\n"), TURN, marker, name, arguments, *b"{}", EOS])
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["[TOOL_CALLS]", "[ARGS]"])
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template="{# [TOOL_CALLS] [ARGS] #}" + TEMPLATE)
    llm = open_llm(folder)
    call = Api(llm.engine, SETTINGS).chat(
        {"messages": HELLO, "tools": [{"function": {"name": "f"}}], "temperature": 0}
    )
    message = respond(llm, call)["choices"][0]["message"]
    assert message["content"] is None
    assert [x["function"] for x in message["tool_calls"]] == [{"name": "f", "arguments": "{}"}]


def test_the_template_for_tools_decides_the_format_and_must_show_them(open_llm, tmp_path):
    folder = copy_checkpoint(tmp_path)
    for_tools = "{# [TOOL_CALLS] [ARGS] #}{% if messages[0].role == 'user' %}{{ tools }}{% endif %}Go:"
    templates = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": for_tools}]
    edit_json(folder / "tokenizer_config.json", chat_template=templates)
    llm = open_llm(folder)
    api = Api(llm.engine, SETTINGS)
    body = {"messages": HELLO, "tools": [{"function": {"name": "f"}}], "tool_choice": "required", "seed": 0}
    reply = respond(llm, api.chat({**body, "parallel_tool_calls": False, "return_token_ids": True}))
    assert bytes(reply["choices"][0]["token_ids"]).startswith(b"[TOOL_CALLS]f[ARGS]")
    for prepare in (api.chat, api.render):
        with refused("left the tool 'f' out of the prompt"):
            prepare({**body, "messages": [{"role": "system", "content": ""}]})


def test_a_model_without_a_tokenizer_serves_token_ids_with_its_own_defaults(open_llm, tmp_path):
    folder = copy_checkpoint(tmp_path)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    edit_json(folder / "generation_config.json", do_sample=False)
    llm = open_llm(folder)
    api = Api(llm.engine, SETTINGS)
    first, second = respond(llm, api.completion({"prompt": [1, 2], "echo": True, "logprobs": 0, "n": 2}))[
        "choices"
    ]
    assert first["logprobs"] == second["logprobs"]
    assert first["logprobs"]["tokens"][:2] == ["token_id:1", "token_id:2"]
    with refused("needs a tokenizer"):
        api.chat({"messages": HELLO})


@pytest.mark.parametrize("is_body_sent", [False, True])
def test_a_stalled_client_is_dropped(llm, is_body_sent):
    app = create_app(llm, Settings(model_name="tiny", stall_seconds=0.05))
    body = json.dumps({"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}).encode()
    incoming, statuses = [{"type": "http.request", "body": body}] * is_body_sent, []

    async def receive():
        return incoming.pop() if incoming else await asyncio.Future()

    async def send(message):
        statuses.append(message.get("status"))
        if message.get("more_body"):
            await asyncio.Future()

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
    asyncio.run(app({**scope, "headers": [(b"host", b"localhost")]}, receive, send))
    assert statuses[0] == (200 if is_body_sent else 408)
    assert llm.stats().num_running == 0
