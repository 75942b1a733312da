"""What an operator sees: the log, health while the model loads, and vLLM's metrics."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.harness import CHAT, COMPLETIONS, MODEL, Server, error_of, events, wait_for
from tests.server.models import KEY
from tests.support.checkpoints import checkpoint
from tests.support.serving import serving

SECRET = "swordfish"
SERVE = [sys.executable, "-m", "sennit", "serve", "--threads=1"]


def test_the_log_tells_the_whole_story_in_json_and_holds_no_text():
    with Server(checkpoint(), "--log-format=json", "--log-level=debug", key=KEY) as server:
        for _ in range(2):
            server.complete(SECRET * 4, max_tokens=5, extra={"ignore_eos": True})
        server.post(CHAT, messages=SECRET)
        server.http.get(f"/v1/models/{SECRET}?q={SECRET}")
        server.http.request("PATCH", f"/{SECRET}")
        wait_for(lambda: '"load"' in server.log())
        server.process.terminate()
        assert server.process.wait() == 0
        log = server.log()
    assert SECRET not in log and KEY not in log
    lines = [json.loads(line) for line in log.splitlines()]
    loaded, ready, first, second, refused, unknown, *_, stopping, stopped = lines
    assert (loaded["message"], loaded["threads"], loaded["max_model_len"]) == ("loaded", 1, 2048)
    assert ready["url"] == f"{server.url}/v1"
    expected = {"route": COMPLETIONS, "status": 200, "ending": "done", "generated_tokens": 5}
    assert expected.items() <= first.items() and 0 < first["first_token_seconds"] <= first["seconds"]
    assert first["cached_tokens"] == 0 < second["cached_tokens"] < second["prompt_tokens"]
    assert (refused["status"], unknown["status"], unknown["route"]) == (400, 404, "/v1/models/{name:path}")
    assert any(line.get("generated_tokens_per_second") for line in lines if line["message"] == "load")
    assert (stopping["message"], stopped["message"]) == ("stopping", "stopped")


def test_a_request_is_one_line_of_text_and_polling_is_none(server):
    server.http.get("/health")
    with server.paused():
        with server.send(COMPLETIONS, prompt=[7] * 123):
            server.wait_for_metrics(num_waiting=1)
        line = wait_for(lambda: re.search(r".*prompt_tokens=123 .*", server.log()))[0]
    assert re.match(r"[\d-]+ [\d:]+ INFO request method=POST route=/v1/completions .*ending=abandoned", line)
    assert "/health" not in server.log()


def test_a_log_that_nobody_reads_stops_nothing():
    with serving([*SERVE, checkpoint(), "--log-level=debug"]) as url, httpx.Client(trust_env=False) as http:
        assert all(http.get(f"{url}/models").is_success for _ in range(1200))  # more than a pipe holds


@contextmanager
def loading(tmp_path):
    """A server that waits in the middle of loading, for its model's name from a pipe."""
    os.mkfifo(pipe := tmp_path / "name")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    code = (
        "import sys, sennit.cli, sennit.engine.engine as engine; load = engine.open_and_load\n"
        f"engine.open_and_load = lambda model, options: load(open({str(pipe)!r}).read(), options)\n"
        "sennit.cli.main()"
    )
    command = [sys.executable, "-c", code, "serve", "model", f"--port={port}", "--log-level=error"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as http,
        ThreadPoolExecutor() as threads,
    ):

        def health():
            with suppress(httpx.ConnectError):
                return http.get("/health").status_code

        try:
            assert wait_for(health) == http.head("/health").status_code == 503
            waiting = threads.submit(http.post, COMPLETIONS, json={"prompt": "a", "max_tokens": 1})
            with pytest.raises(TimeoutError):
                waiting.result(0.5)
            yield process, http, pipe, waiting
        finally:
            process.kill()


def test_requests_wait_for_the_model(tmp_path):
    with loading(tmp_path) as (process, http, pipe, waiting):
        pipe.write_text(str(checkpoint()))
        assert waiting.result().status_code == http.head("/health").status_code == 200
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (0, f"Serving at {http.base_url}/v1\n")


@pytest.mark.parametrize("status", [0, 1], ids=["sigterm", "bad model"])
def test_waiting_requests_get_503_if_the_model_never_comes(tmp_path, status):
    with loading(tmp_path) as (process, _, pipe, waiting):
        pipe.write_text(str(tmp_path)) if status else process.terminate()
        assert "before it was ready" in error_of(waiting.result(), 503)["message"]
        assert (process.wait(), len(process.stderr.readlines())) == (status, status)


def test_the_metrics_of_vllms_dashboard_follow_the_requests(server):
    def read():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = [x for family in families for x in family.samples if x.name.startswith("vllm:")]
        assert {sample.labels["model_name"] for sample in samples} == {MODEL}
        return {x.name[5:]: x.value for x in samples if x.labels.get("finished_reason") in (None, "length")}

    server.complete(max_tokens=1)
    before = read()
    server.complete([5] * 10, max_tokens=4, n=2, extra={"ignore_eos": True})
    after = read()
    expected = {"prompt_tokens_total": 10, "generation_tokens_total": 8, "request_success_total": 2}
    expected |= {"request_prompt_tokens_sum": 10, "request_generation_tokens_sum": 8}
    expected |= {"request_max_num_generation_tokens_sum": 4, "time_to_first_token_seconds_count": 2}
    assert {name: after[name] - before[name] for name in expected} == expected
    stages = [f"request_{stage}_time_seconds_sum" for stage in ("queue", "prefill", "decode")]
    *parts, whole = (after[name] - before[name] for name in (*stages, "e2e_request_latency_seconds_sum"))
    assert min(parts) > 0 and sum(parts) == pytest.approx(whole)
    assert after["kv_cache_usage_perc"] == 0  # what only the prefix tree holds can be evicted
    with server.paused(), server.send(COMPLETIONS, prompt="Hello", max_tokens=99, ignore_eos=True):
        server.wait_for_metrics(num_waiting=1)
        server.step(1)
        assert 0 < read()["kv_cache_usage_perc"] < read()["num_requests_running"] == 1
    server.wait_for_metrics(num_running=0)


def test_timings_are_given_only_on_request(server):
    body = {"prompt": "b" * 40, "logit_bias": {str(ord("b")): 100}, "max_tokens": 24}
    assert "timings" not in server.post(COMPLETIONS, **body).json()
    whole = server.post(COMPLETIONS, **body, timings_per_token=True).json()
    *_, streamed = events(server.post(COMPLETIONS, **body, timings_per_token=True, stream=True).text)
    for timings in (whole["timings"], streamed["timings"]):
        assert timings["cache_n"] + timings["prompt_n"] == whole["usage"]["prompt_tokens"]
        assert timings["predicted_n"] == 24 and 0 < timings["draft_n_accepted"] <= timings["draft_n"]


@pytest.mark.parametrize(
    ("host", "origin", "key", "status"),
    [
        ("localhost:1", "http://localhost:1", None, 200),
        ("192.0.2.1:1", "http://192.0.2.1:1", None, 200),
        ("localhost:1", "http://localhost:2", None, 403),
        ("rebound.test:1", "http://rebound.test:1", None, 403),
        ("proxy.test", "https://proxy.test", KEY, 200),
        ("proxy.test", "https://other.test", KEY, 403),
    ],
)
def test_only_the_servers_own_page_may_call_it(llm, host, origin, key, status):
    from starlette.testclient import TestClient

    from sennit.server.app import create_app
    from sennit.server.settings import Settings

    app = create_app(llm, Settings(model_name=MODEL, allowed_hosts=("localhost", "*"), api_key=key))
    headers = {"Host": host, "Origin": origin, "X-Api-Key": KEY}
    assert TestClient(app).get("/v1/models", headers=headers).status_code == status
