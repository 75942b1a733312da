"""One client's heavy or silent connections leave the server to the others."""

import asyncio
import contextlib
import gc
import io
import json
import resource
import socket
import threading
import weakref
from types import SimpleNamespace

import pytest

from sennit.engine.allowance import OverAllowanceError, allowance
from sennit.errors import PromptTooLongError
from sennit.server import connections, patience, uploads, wire
from sennit.server.lanes import Lanes
from sennit.server.settings import MAX_TEXT_TOKENS, Settings, memory_share
from sennit.server.wire import ApiError
from tests.server.harness import CHAT, COMPLETIONS, HELLO, Server, error_of, strict_json, wait_for
from tests.support import worst


def tool(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": {"x": schema}}}}


def test_a_deep_schema_is_refused_by_the_name_of_its_field(server):
    error = error_of(server.post(CHAT, messages=HELLO, guided_json=worst.chain_of_references(2000)))
    assert error["param"] == "guided_json"
    assert error["message"].startswith("guided_json can't be enforced") and "limit" in error["message"]
    assert server.post(COMPLETIONS, prompt="a", max_tokens=1).status_code == 200


def test_an_error_names_the_tool_and_not_the_grammar(server):
    tools = [tool("a", {}), tool("b", {"format": "path"}), tool("odd", {"uniqueItems": True}), tool("c", {})]
    error = error_of(server.post(CHAT, messages=HELLO, tools=tools, tool_choice="required"))
    assert error["param"] == "tools" and error["message"].startswith(
        "the tool 'odd' can't be enforced: failed"
    )
    assert "uniqueItems" in error["message"] and "rule_" not in error["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "a" * 2 * MAX_TEXT_TOKENS}),
        ("/tokenize", {"messages": [{"role": "user", "content": "a" * 2 * MAX_TEXT_TOKENS}]}),
        ("/detokenize", {"tokens": [1] * (MAX_TEXT_TOKENS + 1)}),
        (COMPLETIONS, {"prompt": "a" * 2 * MAX_TEXT_TOKENS, "truncate_prompt_tokens": 5}),
    ],
)
def test_text_that_need_not_fit_the_context_is_bounded_too(server, path, body):
    assert f"at most {MAX_TEXT_TOKENS}" in error_of(server.post(path, **body))["message"]


def test_a_body_of_too_many_values_is_refused_unparsed(server):
    assert "arrays and objects" in error_of(server.post(COMPLETIONS, prompt=[[]] * 140_000), 413)["message"]


def test_a_small_model_takes_fewer_arrays_and_objects(server):
    error_of(server.post(COMPLETIONS, prompt=[[]] * 39_000), 400)
    assert "39321 arrays" in error_of(server.post(COMPLETIONS, prompt=[[]] * 40_000), 413)["message"]
    assert [memory_share(mib << 20) for mib in (1, 64, 128, 4096)] == [0.3, 0.5, 1, 1]


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_text_is_counted_in_characters_before_it_is_parsed(ensure_ascii):
    def parse(num_characters):
        data = json.dumps(
            ["é" + "a" * 9] * 10 + ["a" * (num_characters - 10**5 - 100), "日" * 10**5],
            ensure_ascii=ensure_ascii,
        ).encode()
        return uploads.Upload(io.BytesIO(data), len(data), Settings.max_body_bytes).parse()

    assert len(parse((1 << 22) - 100)) == 12
    with pytest.raises(PromptTooLongError, match="4194304 characters"):
        parse((1 << 22) + 100)


@pytest.mark.parametrize("shift", range(4))
def test_punctuation_in_strings_is_no_value(monkeypatch, shift):
    monkeypatch.setattr(uploads, "_SCANNED_TOGETHER", 7)
    text = "a" * shift + '\\"[,{:\\\\"\\' * 20

    def check(value):
        data = json.dumps(value).encode()
        uploads._check_values(uploads.Upload(io.BytesIO(data), len(data), len(data)), 128)

    check([text, text])
    with pytest.raises(ApiError):
        check([text, []])


def test_a_long_reply_comes_in_parts_that_make_the_whole(server):
    body = {"prompt": "Hello", "n": 8, "max_tokens": 30, "ignore_eos": True, "logprobs": 128}
    response = server.post(COMPLETIONS, **body)
    assert response.headers["transfer-encoding"] == "chunked"
    assert [len(x["logprobs"]["top_logprobs"]) for x in strict_json(response.text)["choices"]] == [30] * 8


def test_a_lazy_value_is_the_same_json_in_pieces():
    def value():
        data = wire.Base64(memoryview(bytes(range(256)) * 1000))
        return wire.Lazy(a=iter([wire.Lazy(b=iter(()), c=data), {"é": None}]), d=[1])

    assert b"".join(wire.pieces(value())) == wire.encode(wire.settled(value()))


def test_a_call_that_fills_the_queue_leaves_room_for_one_sequence(server):
    with server.paused(), server.send(COMPLETIONS, prompt="a", n=4096, max_tokens=200, ignore_eos=True):
        server.wait_for_metrics(num_waiting=4096)
        server.step(3)
        assert error_of(server.post(COMPLETIONS, prompt="b", n=2), 429)
        with server.send(COMPLETIONS, prompt="b", max_tokens=1) as light:
            wait_for(lambda: server.metrics()["num_waiting"] == 4096 - 8 + 1)
            server.step(1)
            assert light.recv(100).startswith(b"HTTP/1.1 200")
    server.wait_for_metrics(num_running=0, num_waiting=0)


def test_waiting_calls_hold_bounded_memory(server):
    body = {"prompt": "a", "stop": worst.STOPS[:128]}
    with server.paused(), contextlib.ExitStack() as stack:
        refusals = server.metrics().get("responses_total:429", 0)
        for _ in range(10):
            stack.enter_context(server.send(COMPLETIONS, **body))
        wait_for(
            lambda: (
                (now := server.metrics())["num_waiting"] + now.get("responses_total:429", 0) == refusals + 10
            )
        )
        assert 1 < server.metrics()["num_waiting"] < 10
    server.wait_for_metrics(num_running=0, num_waiting=0)
    assert server.post(COMPLETIONS, **body, max_tokens=1).status_code == 200


def test_large_replies_wait_for_room_and_small_ones_pass(server):
    large = {"prompt": "a", "n": 100, "max_tokens": 150, "logprobs": 128, "stop_token_ids": [97]}
    large["logit_bias"] = {"97": 100}  # it could hold 20 MiB, but ends at once
    aborted = server.wait_for_metrics(num_running=0, num_waiting=0)["aborted_requests_total"]
    with contextlib.ExitStack() as stack:
        with server.paused():
            first = stack.enter_context(server.send(COMPLETIONS, **large))
            server.wait_for_metrics(num_waiting=100)
            second = stack.enter_context(server.send(COMPLETIONS, **large))
            server.wait_for_metrics(deferred_calls=1)
            with server.send(COMPLETIONS, **large):  # a client that leaves while it waits for room
                server.wait_for_metrics(deferred_calls=2, num_waiting=100)
            server.wait_for_metrics(deferred_calls=1, aborted_requests_total=aborted + 1)
            small = stack.enter_context(server.send(COMPLETIONS, prompt="b", max_tokens=1, logprobs=1))
            server.wait_for_metrics(num_waiting=101)
        for connection in (small, first):
            assert connection.recv(100).startswith(b"HTTP/1.1 200")
            connection.close()
        assert second.recv(100).startswith(b"HTTP/1.1 200")
    server.wait_for_metrics(num_running=0, num_waiting=0)


@pytest.mark.slow
def test_a_client_that_does_not_read_gives_up_its_room(hybrid_folder):
    large = {"prompt": "a", "n": 20, "max_tokens": 150, "logprobs": 128, "ignore_eos": True}
    waiting = {"prompt": "a", "n": 120, "max_tokens": 150, "logprobs": 128, "stop_token_ids": [97]}
    with Server(hybrid_folder) as server, server.send(COMPLETIONS, **large) as unread:
        assert unread.recv(100).startswith(b"HTTP/1.1 200")
        assert server.post(COMPLETIONS, **waiting, logit_bias={"97": 100}).status_code == 200
        assert "its pace kept others waiting" in server.log()


@pytest.mark.parametrize(
    ("write_bytes", "is_in_the_way", "is_ended"), [(1, True, True), (1, False, False), (1 << 18, True, False)]
)
def test_only_a_reader_that_is_slow_and_in_the_way_is_ended(
    monkeypatch, write_bytes, is_in_the_way, is_ended
):
    monkeypatch.setattr(patience, "_TICK_SECONDS", 0.005)
    monkeypatch.setattr(patience, "_SLACK_SECONDS", 0.04)

    async def write():
        send = patience.PatientSend(lambda _: asyncio.sleep(0.02), 60, lambda: is_in_the_way)
        for _ in range(12):
            await send({"body": bytes(write_bytes)})

    with pytest.raises(TimeoutError) if is_ended else contextlib.nullcontext():
        asyncio.run(write())


class Client:
    """As much of a request as the lanes use."""

    def __init__(self, num_bytes=2):
        self.headers, self.left, self._body = {}, asyncio.Event(), b"{}".ljust(num_bytes)

    async def stream(self):
        yield self._body

    async def receive(self):
        await self.left.wait()
        return {"type": "http.disconnect"}

    async def is_disconnected(self):
        return self.left.is_set()


def test_light_work_passes_heavy_work_which_ends_with_its_client_or_the_server():
    started, ended = threading.Event(), []

    def heavy(_):
        if allowance.get().compile_seconds < 1:
            raise OverAllowanceError
        started.set()
        ended.append(allowance.get().abandoned.wait(60))

    async def run():
        lanes, clients = Lanes(Settings(model_name="x")), [Client(), *(Client(1 << 20) for _ in range(40))]
        tasks = [asyncio.create_task(lanes.run(clients[0], heavy))]
        await asyncio.to_thread(started.wait, 60)
        tasks += [asyncio.create_task(lanes.run(client, heavy)) for client in clients[1:]]
        for size in (2, 100_000):
            assert await lanes.run(Client(size), lambda given: given) == {}
        assert not ended
        clients[0].left.set()
        await asyncio.wait(tasks[:1])
        lanes.abort_all()
        return [error.status for error in await asyncio.gather(*tasks, return_exceptions=True)]

    assert asyncio.run(run()) == [408] + [503] * 40
    assert wait_for(lambda: ended) and all(ended)


def test_a_refused_body_is_freed_without_a_collection():
    class Parsed:
        pass

    def refuse(_):
        parsed = Parsed()
        references.append(weakref.ref(parsed))
        raise ApiError(413, "too large")

    references = []
    gc.disable()
    try:
        with pytest.raises(ApiError):
            asyncio.run(Lanes(Settings(model_name="x")).run(Client(), refuse))
        assert references[0]() is None
    finally:
        gc.enable()


class Connection:
    def __init__(self, cycle=None):
        self.cycle, self.transport, self.num_unsent, self.is_closed = cycle, self, 0, False

    def get_write_buffer_size(self):
        return self.num_unsent

    def abort(self):
        self.is_closed = True


def test_only_connections_that_do_nothing_time_out():
    silent, reused, reading = Connection(), Connection(), Connection(SimpleNamespace(response_complete=True))
    busy, sweeper = Connection(SimpleNamespace(response_complete=False)), connections.Sweeper()
    everyone = [silent, reused, reading, busy]
    sweeper.sweep(everyone, 0)
    sweeper.sweep(everyone, connections.IDLE_SECONDS - 1)
    assert not silent.is_closed
    reused.cycle, reading.num_unsent = SimpleNamespace(response_complete=True), 5
    sweeper.sweep(everyone, connections.IDLE_SECONDS)
    assert [each.is_closed for each in everyone] == [True, False, False, False]


def test_a_connection_whose_unfinished_reply_is_never_read_is_closed():
    stuck, reading = (Connection(SimpleNamespace(response_complete=False)) for _ in range(2))
    stuck.num_unsent = reading.num_unsent = 100
    sweeper = connections.Sweeper()
    for now in (0, Settings.stall_seconds - 1):
        sweeper.sweep([stuck, reading], now)
    assert not stuck.is_closed
    reading.num_unsent = 50
    sweeper.sweep([stuck, reading], Settings.stall_seconds)
    assert stuck.is_closed and not reading.is_closed


@pytest.mark.parametrize("loop", ["asyncio", pytest.param("uvloop", marks=pytest.mark.slow)])
def test_silent_connections_that_take_every_descriptor_are_closed_quietly(
    hybrid_folder, tmp_path, monkeypatch, loop
):
    if loop == "asyncio":  # which is what a plain install has
        for name in ("uvloop", "httptools"):
            (tmp_path / f"{name}.py").write_text("raise ImportError")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with Server(hybrid_folder) as server, contextlib.ExitStack() as stack:
        assert server.post(COMPLETIONS, prompt="a", max_tokens=1).status_code == 200
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (64, 64))
        sockets = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60)) for _ in range(70)
        ]
        sockets[0].sendall(b"POST /v1/comp")
        with contextlib.suppress(ConnectionResetError):
            assert sockets[0].recv(1) == b""
        with server.send(COMPLETIONS, prompt="a", max_tokens=1) as late:
            assert late.recv(100).startswith(b"HTTP/1.1 200")
        assert server.log().count("new connections must wait") == (loop == "asyncio")
        assert len(server.log().splitlines()) < 10
