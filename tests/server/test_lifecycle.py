import dataclasses
import http.client
import signal
import socket
import subprocess
import sys

import openai
import pytest

from sennit.engine.core import Stats
from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    HELLO,
    MESSAGES,
    RESPONSES,
    Server,
    error_of,
    events,
    strict_json,
    wait_for,
)
from tests.server.models import NAN_TOKEN
from tests.support.checkpoints import checkpoint
from tests.support.logprobs import random_tokens

LONG = {"prompt": "Hello", "max_tokens": 2000, "ignore_eos": True}


def answer(connection):
    """The status and text of the response on a socket, which this closes."""
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read().decode()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stage", "num_steps"), [("queued", 0), ("prefilling", 1), ("decoding", 6)])
def test_a_disconnect_ends_the_work_without_another_step(server, stream, stage, num_steps):
    body = {**LONG, "prompt": random_tokens(200), "n": 2, "stream": stream, "cache_salt": f"{stage}{stream}"}
    with server.paused():
        with server.send(COMPLETIONS, **body):
            start = server.wait_for_metrics(num_waiting=2)
            before = server.step(num_steps)
            assert bool(before["num_running"]) == (stage != "queued")
            has_tokens = before["num_generated_tokens_total"] > start["num_generated_tokens_total"]
            assert has_tokens == (stage == "decoding")
        after = server.wait_for_metrics(num_running=0, num_waiting=0)
        assert after["num_steps_total"] == before["num_steps_total"]
        assert after["aborted_requests_total"] == before["aborted_requests_total"] + 1
    server.command("assert_nothing_is_held")


def test_a_silent_stream_gets_keep_alives(server):
    with server.paused(), server.http.stream("POST", COMPLETIONS, json={**LONG, "stream": True}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        assert next(response.iter_lines()) == ": keep-alive"
    server.wait_for_metrics(num_running=0, num_waiting=0)


@pytest.mark.parametrize(
    ("path", "body", "event"),
    [
        (RESPONSES, {"input": "a"}, "response.in_progress"),
        (MESSAGES, {"messages": HELLO, "max_tokens": 1000}, "ping"),
    ],
)
def test_an_agents_silent_stream_gets_events_and_ends_when_it_leaves(server, path, body, event):
    aborted = server.metrics()["aborted_requests_total"]
    with server.paused():
        with server.http.stream("POST", path, json={**body, "stream": True}) as response:
            names = (line for line in response.iter_lines() if line.startswith("event: "))
            assert [next(names) for _ in range(3)][1:] == [f"event: {event}"] * 2
        server.wait_for_metrics(num_running=0, num_waiting=0, aborted_requests_total=aborted + 1)


def test_a_slow_reader_holds_nobody_up_and_loses_nothing(server):
    body = {
        "messages": HELLO,
        "n": 8,
        "max_tokens": 140,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 128,
    }
    before = server.metrics()["num_generated_tokens_total"]
    unread = server.send(CHAT, **body, stream=True)
    server.wait_for_metrics(num_generated_tokens_total=before + 8 * 140)
    assert server.complete(max_tokens=1).choices
    _, text = answer(unread)
    assert len(text) > 8 << 20  # more than the sockets hold
    assert len(events(text)) == 8 * 140


def test_a_full_queue_answers_429_until_it_has_room(guarded):
    with guarded.paused(), guarded.send(COMPLETIONS, **LONG, n=3):
        guarded.wait_for_metrics(num_waiting=3)
        with pytest.raises(openai.RateLimitError) as caught:
            guarded.complete(n=2, stream=True)
        assert caught.value.response.headers["retry-after"]
    guarded.wait_for_metrics(num_waiting=0, num_running=0)
    assert len(guarded.complete(n=4, max_tokens=1).choices) == 4


def test_nan_logits_fail_that_request_alone(guarded):
    good = {"prompt": [1, 2, 3], "max_tokens": 4, "temperature": 0, "logprobs": 1}
    expected = guarded.post(COMPLETIONS, **good).json()["choices"][0]["logprobs"]
    with guarded.paused():
        bodies = [good, {"prompt": [1, NAN_TOKEN]}, {"prompt": [2, NAN_TOKEN], "stream": True}]
        connections = [guarded.send(COMPLETIONS, **body) for body in bodies]
        guarded.wait_for_metrics(num_waiting=3)
    (_, healthy), (status, failed), (_, streamed) = map(answer, connections)
    assert strict_json(healthy)["choices"][0]["logprobs"] == expected
    assert (status, "NaN" in strict_json(failed)["error"]["message"]) == (500, True)
    assert events(streamed) == [strict_json(failed)]
    assert guarded.http.get("/health").status_code == 200


def test_nan_hidden_states_are_an_error(guarded):
    response = guarded.post(COMPLETIONS, prompt=[1, NAN_TOKEN], max_tokens=0, hidden_states={"layers": [0]})
    assert "hidden states that are NaN" in error_of(response, 500)["message"]


def test_nan_logits_under_a_grammar_are_not_blamed_on_it(guarded):
    error = error_of(guarded.post(COMPLETIONS, prompt=[1, NAN_TOKEN], guided_regex="a+"), 500)
    assert "NaN" in error["message"]
    error = error_of(guarded.post(COMPLETIONS, prompt=[1], guided_regex="", min_tokens=1))
    assert "no token is allowed" in error["message"]


def test_metrics_count_drafted_and_accepted_tokens(server):
    before = server.metrics()
    server.complete("a" * 16, logit_bias={str(ord("a")): 100}, max_tokens=24)
    after = server.metrics()
    drafted, accepted = (
        after[x] - before[x] for x in ("num_drafted_tokens_total", "num_accepted_tokens_total")
    )
    assert 0 < accepted <= drafted


def test_metrics_count_tokens_and_hold_every_statistic(server):
    before = server.metrics()
    server.complete(extra={"ignore_eos": True}, max_tokens=5, n=2)
    after = server.metrics()
    names = (
        "time_to_first_token_seconds_count",
        "inter_token_latency_seconds_count",
        "num_generated_tokens_total",
    )
    assert [after[name] - before[name] for name in names] == [2, 8, 10]
    assert after["cache_group_bytes:attention"] > 0
    for field in dataclasses.fields(Stats):
        assert any(name.startswith(field.name) for name in after)


def test_a_dead_engine_fails_requests_and_health():
    with Server(checkpoint("llama")) as server:
        server.command({"steps": 0})
        whole, streamed = (server.send(COMPLETIONS, **LONG, stream=stream) for stream in (False, True))
        server.wait_for_metrics(num_waiting=2)
        server.command({"is_doomed": True})
        assert answer(whole)[0] == 503
        assert "engine stopped" in events(answer(streamed)[1])[-1]["error"]["message"]
        assert "engine stopped" in error_of(server.http.get("/health"), 503)["message"]
        error_of(server.post(COMPLETIONS, prompt="a"), 503)


def test_sigterm_lets_requests_finish_until_the_time_is_up():
    def is_refused():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    with Server(checkpoint("llama"), "--drain-seconds=3") as server:
        server.command({"steps": 0})
        short, long = (server.send(COMPLETIONS, **{**LONG, "max_tokens": x}, stream=True) for x in (3, 2000))
        server.wait_for_metrics(num_waiting=2)
        server.process.terminate()
        wait_for(is_refused)
        server.command({"steps": 5})
        assert events(answer(short)[1])[-1]["choices"][0]["finish_reason"] == "length"
        assert "server stopped" in events(answer(long)[1])[-1]["error"]["message"]
        assert server.process.wait() == 0


def test_a_second_ctrl_c_ends_requests_at_once_and_without_a_traceback():
    with Server(checkpoint("llama"), "--drain-seconds=600") as server:
        server.command({"steps": 0})
        call = server.send(COMPLETIONS, **LONG, stream=True)
        server.wait_for_metrics(num_waiting=1)
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: "stopping" in server.log())
        server.process.send_signal(signal.SIGINT)
        assert "server stopped" in events(answer(call)[1])[-1]["error"]["message"]
        assert server.process.wait() == 130 and "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "can't listen on"),
        (["--port=0", "--hidden-states-dir=.", "--hidden-states-layers=9"], "0 to 2"),
        (["--hidden-states-layers=1;2"], "such as 2,15,-1"),
    ],
)
def test_a_bad_start_is_one_line(flags, cause, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        taken = listener.getsockname()[1]
        command = [sys.executable, "-m", "sennit", "serve", checkpoint("llama"), f"--port={taken}", *flags]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=120)
    [line] = done.stderr.splitlines()
    assert (done.returncode, cause in line) == (1, True)
