"""On a real cluster of two nodes on loopback, which has one CPU on each."""

import contextlib
import os
import secrets
import signal
import socket
import tempfile
import time
from unittest import mock

import numpy as np
import openai
import pytest

from sennit import HiddenStatesParams, SamplingParams
from sennit.jobs import connection
from tests.jobs.commands import (
    command,
    contents,
    count_rows,
    finish,
    mixed_rows,
    start,
    user,
    wait_for_rows,
    write_rows,
)
from tests.support.checkpoints import checkpoint
from tests.support.errors import refused

pytestmark = pytest.mark.slow
NUM_ROWS = 900


@pytest.fixture(scope="module")
def ray():
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ.update(RAY_TMPDIR=folder, RAY_AUTH_TOKEN=secrets.token_hex(32))
        os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  (at Ray's 15, a busy machine starves them)
        connection.prepare("local")
        import ray

        yield ray


@pytest.fixture(scope="module")
def cluster(ray):
    from ray.cluster_utils import Cluster

    with connection.without_dashboard():
        cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False})
    try:
        cluster.add_node()
        ray.init(cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def case(request, sennit, tmp_path):
    """A command line, its output, and what one process writes there. One row is bad."""
    source = write_rows(tmp_path / "rows.jsonl", ["[]", *mixed_rows(NUM_ROWS, 300)][::-1])
    assert sennit(*command(request.param, source, tmp_path / "alone"))[0] == 3
    out = tmp_path / "out"
    return command(request.param, source, out, "--max-num-seqs", 8), out, contents(tmp_path / "alone")


def wait_for_actors(ray, process):
    """The process of the job's actor on each of the two nodes."""
    while True:
        actors = ray._private.state.actors().values()
        alive = [x for x in actors if x["State"] == "ALIVE" and "_JobActor" in x["ActorClassName"]]
        if len(alive) == 2:
            return {actor["Address"]["NodeID"]: actor["Pid"] for actor in alive}
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.3)


def messages(lines):
    """Without the progress, and the line in which Ray announces its log level."""
    return [line for line in lines if not line.endswith(" rows") and "Set ray log level" not in line]


def assert_same_as_one_process(process, out, expected):
    status, lines = finish(process)
    assert status == 3 and f"{NUM_ROWS} of {NUM_ROWS + 1} rows done" in lines[-1], lines
    [error] = messages(lines[:-1])
    assert f"line {NUM_ROWS + 1}" in error
    assert contents(out) == expected


@pytest.mark.parametrize("case", ["batch"], indirect=True)
def test_ray_local_gives_the_bits_of_one_process(ray, case):
    arguments, out, expected = case
    assert_same_as_one_process(start([*arguments, "--ray", "local"]), out, expected)


@pytest.mark.parametrize(
    ("case", "victim"), [("batch", "worker"), ("extract", "worker"), ("extract", "driver")], indirect=["case"]
)
def test_two_nodes_give_each_row_once_with_the_bits_of_one_process(ray, cluster, case, victim):
    arguments, out, expected = case
    process = start([*arguments, "--ray", cluster.address])
    [_, worker] = wait_for_actors(ray, process).values()
    wait_for_rows(process, out, 100)
    os.kill(process.pid if victim == "driver" else worker, signal.SIGKILL)
    assert count_rows(out) < NUM_ROWS
    if victim == "driver":
        finish(process)
        process = start([*arguments, "--ray", cluster.address])
    assert_same_as_one_process(process, out, expected)


@pytest.mark.parametrize("case", ["batch"], indirect=True)
def test_a_job_outlives_a_node(ray, cluster, case):
    arguments, out, expected = case
    process = start([*arguments, "--ray", cluster.address])
    wait_for_actors(ray, process)
    wait_for_rows(process, out, 100)
    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
    try:
        assert count_rows(out) < NUM_ROWS
        assert_same_as_one_process(process, out, expected)
    finally:
        cluster.add_node()


def test_what_the_cluster_cannot_do_is_one_line(cluster, tmp_path):
    source = write_rows(tmp_path / "rows.txt", ["a"])
    for flags, cause in [(("--threads", 2), "can't hold 1 x 2"), (("--layers", 99), "expected 0 to")]:
        arguments = command("extract", source, tmp_path / "out", "--ray", cluster.address, *flags)
        status, lines = finish(start(arguments))
        [line] = messages(lines)
        assert status == 1 and cause in line


def test_cpus_are_divided_among_actors(ray):
    from sennit.jobs.cluster import divide_cpus

    assert divide_cpus([16, 8], None, None) == (8, 3)
    assert divide_cpus([16, 8], 6, None) == (6, 3)
    assert divide_cpus([16, 8], None, 4) == (5, 4)
    with refused("can't hold 25 x 1"):
        divide_cpus([16, 8], None, 25)


def test_the_actor_class_runs_in_a_users_pipeline(ray, cluster, open_llm):
    from sennit.jobs.actor import EngineActor

    class Counting(EngineActor):
        def __call__(self, batch):
            return {**super().__call__(batch), "threads": [self.llm.threads] * len(batch["seed"])}

    options = {"max_tokens": 5, "hidden_states": HiddenStatesParams(layers=[1], pooling="mean")}
    chats = [[user("Hi" * count)] for count in (1, 2, 3, 9999, 4, 5)]
    rows = ray.data.from_items([{"messages": chat, "seed": seed} for seed, chat in enumerate(chats)])
    results = rows.map_batches(
        Counting,
        fn_constructor_args=(checkpoint("llama"), SamplingParams(**options)),
        batch_size=2,
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=2),
    ).take_all()
    results.sort(key=lambda row: row["seed"])
    assert "shorten it" in results.pop(3)["error"] and len(results) == 5
    llm = open_llm()
    for row in results:
        [expected] = llm.chat(chats[row["seed"]], SamplingParams(**options, seed=row["seed"]))[0].outputs
        assert (row["generated_text"], list(row["generated_tokens"])) == (expected.text, expected.token_ids)
        np.testing.assert_array_equal(row["hidden_states"], expected.hidden_states)
        assert row["threads"] == 1 and row["error"] is None


def test_the_actor_class_takes_the_usual_shapes_without_their_padding(ray, cluster, llm):
    from sennit.jobs.actor import EngineActor

    rows = [
        {"conversations": [{"from": "human", "value": "Hi"}], "seed": 1, "chat_template_kwargs": {"a": 1}},
        {"conversations": [user("Hi")], "seed": None, "chat_template_kwargs": {"b": 1}},
    ]
    params = SamplingParams(max_tokens=5, temperature=0)
    results = ray.data.from_items(rows, override_num_blocks=1).map_batches(
        EngineActor,
        fn_constructor_args=(checkpoint("llama"), params),
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    expected = llm.chat([user("Hi")], params)[0].outputs[0].text
    assert [(row["error"], row["generated_text"]) for row in results.take_all()] == [(None, expected)] * 2


@pytest.fixture(scope="module")
def client(cluster):
    from ray import serve

    from sennit.jobs.serve import build_app

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    arguments = {"model": str(checkpoint("llama")), "num_replicas": "2", "threads": "1", "api_key": "123"}
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(build_app({**arguments, "model_name": "tiny"}))
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="123", max_retries=0)
    finally:
        serve.shutdown()


def test_a_conversation_stays_on_one_replica(client, llm):
    used = set()
    for number in range(16):
        messages, replicas = [{"role": "system", "content": "Be brief"}], set()
        for turn in range(3):
            messages.append(user(f"Conversation {number}, which is at turn {turn}"))
            raw = client.chat.completions.with_raw_response.create(
                model="tiny", messages=messages, max_tokens=4, temperature=0
            )
            reply = raw.parse()
            [expected] = llm.chat(messages, SamplingParams(max_tokens=4, temperature=0))[0].outputs
            assert reply.choices[0].message.content == expected.text
            assert not turn or reply.usage.prompt_tokens_details.cached_tokens >= 48
            replicas.add(raw.headers["x-sennit-replica"])
            messages.append({"role": "assistant", "content": expected.text})
        assert len(replicas) == 1
        used |= replicas
    assert len(used) == 2


def test_a_response_is_continued_on_the_replica_that_stores_it(client):
    for number in range(8):
        responses = client.with_options(default_headers={"x-session-id": str(number)}).responses
        first = responses.create(model="tiny", input="a", max_output_tokens=2)
        second = responses.create(model="tiny", input="b", max_output_tokens=2, previous_response_id=first.id)
        assert second.usage.input_tokens > first.usage.input_tokens


def test_replicas_stream_and_refuse_as_the_server_does(client):
    options = {"model": "tiny", "prompt": "a", "max_tokens": 9, "seed": 1}
    whole = client.completions.create(**options).choices[0].text
    assert "".join(x.choices[0].text for x in client.completions.create(**options, stream=True)) == whole
    assert [model.id for model in client.models.list()] == ["tiny"]
    with pytest.raises(openai.BadRequestError, match="top_p"):
        client.completions.create(**options, top_p=7)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").completions.create(**options)


@pytest.mark.parametrize("is_stream", [True, False])
def test_a_client_that_leaves_ends_its_request(client, is_stream):
    session = client.with_options(default_headers={"x-session-id": "leaving"})

    def metric(name):
        text = session.get(str(client.base_url.join("/metrics")), cast_to=str)
        return sum(float(line.split()[-1]) for line in text.splitlines() if line.startswith(name))

    before, num_tokens = metric("sennit_num_generated_tokens"), 4000 * 200
    options = {
        "model": "tiny",
        "prompt": "a",
        "n": 4000,
        "max_tokens": 200,
        "extra_body": {"ignore_eos": True},
    }
    with (
        contextlib.suppress(openai.APITimeoutError),
        session.completions.create(**options, stream=is_stream, timeout=60 if is_stream else 2) as stream,
    ):
        next(stream)
    while metric("sennit_num_running"):
        time.sleep(0.1)
    assert 0 < metric("sennit_num_generated_tokens") - before < num_tokens
