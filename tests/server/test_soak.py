import asyncio
import itertools
import json
import multiprocessing
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    HELLO,
    MESSAGES,
    RESPONSES,
    Server,
    events,
    named_events,
    strict_json,
)
from tests.support import worst
from tests.support.checkpoints import copy_checkpoint, edit_json
from tests.support.families import VOCAB_SIZE

NUM_ROUNDS, ROUND_REQUESTS, NUM_CLIENTS = 8, 250, 24
TOOLS = [{"type": "function", "function": {"name": "f"}}]
MALFORMED = [{"temperature": -1}, {"n": "two"}, {"stop": [1]}, {"guided_regex": "("}, {"unknown": 1}]
EXTRAS = [
    *[{}] * 4,
    {"n": 3},
    {"stop": ["a", "bc"]},
    {"guided_regex": "[a-z]{1,30}"},
    {"response_format": {"type": "json_object"}},
    {"cache_salt": "other"},
]


def agents_request(rng, text, body):
    tool, schema = {"name": "f", "strict": rng.random() < 0.5}, {"type": "object"}
    form = {"format": {"type": "json_schema", "schema": schema}}
    if rng.random() < 0.5:
        extra = rng.choice([{}, {"tools": [tool | {"input_schema": schema}]}, {"output_config": form}])
        return MESSAGES, {**body, "messages": [{"role": "user", "content": text}], **extra}
    body["max_output_tokens"] = body.pop("max_tokens")
    return RESPONSES, {**body, "input": text, **rng.choice([{}, {"tools": [tool]}, {"text": form}])}


def length_field(path):
    return "max_output_tokens" if path == RESPONSES else "max_tokens"


def is_finished(path, response, *, is_stream):
    if path in (RESPONSES, MESSAGES):
        last = named_events(response)[-1] if is_stream else strict_json(response.text)
        status = last.get("response", last).get("status")
        return (
            status in ("completed", "incomplete") or last.get("stop_reason") or last["type"] == "message_stop"
        )
    last = events(response.text)[-1] if is_stream else strict_json(response.text)
    return last.get("choices", [{}])[-1].get("finish_reason")


def random_request(rng):
    shared = "".join(random.Random(rng.randrange(4)).choices("abcdefgh ", k=rng.choice([0, 30, 70])))
    text = shared + "".join(rng.choices("abcdefgh ", k=rng.randint(1, 40)))
    body = {"max_tokens": rng.randint(0, 80), "seed": rng.randrange(1000), "stream": rng.random() < 0.5}
    if rng.random() < 0.3:
        return agents_request(rng, text, body)
    body |= rng.choice(EXTRAS)
    if not body["stream"] and rng.random() < 0.1:
        body["hidden_states"] = {"layers": [1, -1]}
    if rng.random() < 0.5:
        extra = rng.choice([{}, {}, {"logprobs": True, "top_logprobs": 2}, {"tools": TOOLS}])
        return CHAT, {**body, "messages": [{"role": "user", "content": text}], **extra}
    prompt = rng.choice([text, [text, "b" + text], rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 120))])
    return COMPLETIONS, {**body, "prompt": prompt, **rng.choice([{}, {}, {"echo": True, "logprobs": 1}])}


async def run_round(server, rng, tally):
    jobs = [(*random_request(rng), rng.random(), rng.uniform(0, 0.3)) for _ in range(ROUND_REQUESTS)]

    async def work(client):
        while jobs:
            path, body, fate, delay = jobs.pop()
            if fate < 0.2:
                with server.send(path, **body | {length_field(path): 200, "ignore_eos": True}):
                    await asyncio.sleep(delay)
                tally["cancelled"] += 1
            elif fate < 0.28:
                response = await client.post(path, json=body | MALFORMED[len(jobs) % len(MALFORMED)])
                assert response.status_code == 400, response.text
                tally["malformed"] += 1
            else:
                response = await client.post(path, json=body)
                assert response.status_code == 200, response.text
                assert is_finished(path, response, is_stream=body["stream"]), response.text
                tally[path] += 1
                if path == RESPONSES and not body["stream"] and fate < 0.6:
                    follower = {"previous_response_id": response.json()["id"], "max_output_tokens": 4}
                    response = await client.post(path, json={"input": "a", **follower})
                    assert response.is_success or "context_length_exceeded" in response.text, response.text
                    tally["continued"] += response.is_success

    async with httpx.AsyncClient(base_url=server.url, timeout=300, trust_env=False) as client:
        await asyncio.gather(*(work(client) for _ in range(NUM_CLIENTS)))


@pytest.mark.slow
def test_a_soak_under_a_tight_budget_leaks_nothing(hybrid_folder):
    rng, tally, resident = random.Random(0), Counter(), []
    with Server(hybrid_folder, "--cache-memory=1MiB", "--max-model-len=400", "--max-num-seqs=16") as server:
        for _ in range(NUM_ROUNDS):
            asyncio.run(run_round(server, rng, tally))
            metrics = server.wait_for_metrics(num_running=0, num_waiting=0)
            assert metrics["cache_bytes"] <= metrics["cache_budget_bytes"]
            resident.append(round(metrics["process_resident_memory_bytes"] / 2**20, 1))
        server.command("assert_nothing_is_held")
        assert "ERROR" not in server.log()
    counts = {
        name: metrics[f"{name}_total"]
        for name in ("num_preemptions", "aborted_requests", "num_cached_tokens")
    }
    print(dict(tally), counts, f"resident MiB by round: {resident}")
    assert all(counts.values())
    assert all(tally[kind] for kind in (COMPLETIONS, CHAT, RESPONSES, MESSAGES, "continued"))
    assert not [name for name in metrics if name.startswith("responses_total:5")]
    assert resident[-1] - resident[1] < 8


def user(text):
    return [{"role": "user", "content": text}]


BUDGET_MIB, CONTEXT, ROUND_SECONDS, NUM_CONNECTIONS = 64, 4096, 4, 8
LONG = {"max_tokens": CONTEXT // 2, "ignore_eos": True}
BODY_CHARACTERS = (16 << 20) - 1000
# By name, a route and the body for each serial number. A number in a constraint keeps it out of the cache.
WORST = {
    "all the samples": (COMPLETIONS, lambda _: {"prompt": "a", "n": 4096, **LONG}),
    "all the prompts": (
        COMPLETIONS,
        lambda i: {"prompt": [f"{i} {j} ".ljust(120) for j in range(4096)], **LONG},
    ),
    "all the seats": (COMPLETIONS, lambda _: {"prompt": "a", "n": 64, "stream": True, **LONG}),
    "long prompts": (COMPLETIONS, lambda i: {"prompt": [f"{i} {j}".ljust(CONTEXT - 9) for j in range(100)]}),
    "stops": (
        COMPLETIONS,
        lambda _: {"prompt": "a", "n": 64, "stop": worst.STOPS, "logit_bias": {"97": 100}, **LONG},
    ),
    "logprobs": (
        CHAT,
        lambda _: {
            "messages": HELLO,
            "n": 4,
            "max_tokens": 300,
            "ignore_eos": True,
            "logprobs": True,
            "top_logprobs": 128,
        },
    ),
    "scoring": (COMPLETIONS, lambda i: {"prompt": f"{i}".ljust(CONTEXT - 9), "echo": True, "logprobs": 128}),
    "hidden states": (
        COMPLETIONS,
        lambda i: {"prompt": f"{i}".ljust(CONTEXT - 20), "n": 8, "hidden_states": {"layers": [0, 1, -1]}},
    ),
    "new schemas": (
        CHAT,
        lambda i: {"messages": HELLO, "n": 64, "guided_json": worst.optional_properties(1100, f"p{i}_")},
    ),
    "new regexes": (
        COMPLETIONS,
        lambda i: {"prompt": "a", "n": 64, "guided_regex": f"[a-z]*a[a-z]{{200}}{i}", "max_tokens": 2000},
    ),
    "new grammars": (
        COMPLETIONS,
        lambda i: {
            "prompt": "a",
            "n": 64,
            "structured_outputs": {"grammar": f'start: x "{i}"\nx: x x | x x x | /[a-z]/'},
            "max_tokens": 2000,
        },
    ),
    "stored responses": (
        RESPONSES,
        lambda i: {
            "input": f"{i}",
            "tools": [{"type": "namespace", "name": "a", "description": "a" * 1_000_000, "tools": []}],
            "max_output_tokens": 1,
        },
    ),
    "counting": (
        f"{MESSAGES}/count_tokens",
        lambda _: {"messages": [{"role": "user", "content": "a," * 65_000}]},
    ),
    "tokenizing": ("/tokenize", lambda _: {"prompt": "a," * 65_000, "return_token_strs": True}),
    "one word": ("/tokenize", lambda _: {"prompt": "a" * 131_000, "return_token_strs": True}),
}
PAST_A_LIMIT = {
    "a long prompt": (COMPLETIONS, lambda _: {"prompt": "a," * (BODY_CHARACTERS // 2)}),
    "a long chat": (CHAT, lambda _: {"messages": [{"role": "user", "content": "<s>" * 300}] * 1000}),
    "many items": (RESPONSES, lambda _: {"input": HELLO * 16_000}),
    "many blocks": (
        MESSAGES,
        lambda _: {
            "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * 100_000}],
            **LONG,
        },
    ),
    "long text": ("/tokenize", lambda _: {"prompt": "a," * (BODY_CHARACTERS // 2)}),
    # An escape costs the parser a copy, and one emoji makes every character of a string take four bytes.
    "escaped text": (COMPLETIONS, lambda _: {"prompt": "\n".ljust(BODY_CHARACTERS)}),
    "wide text": (COMPLETIONS, lambda _: {"prompt": "🦊".rjust(BODY_CHARACTERS)}),
    "wide text to parse": (COMPLETIONS, lambda _: {"prompt": "🦊".rjust(4_190_000)}),
    "a chat to count": ("/tokenize", lambda _: {"messages": user("a," * (BODY_CHARACTERS // 2))}),
    "a wide chat": ("/tokenize", lambda _: {"messages": user("<s>🦊".rjust(BODY_CHARACTERS))}),
    "a wide chat to render": ("/tokenize", lambda _: {"messages": user("<s>🦊".rjust(1_040_000))}),
    "trusted special strings": (
        "/tokenize",
        lambda _: {"messages": [{"role": "system", "content": "<s>" * 340_000}, *user("<s>")]},
    ),
    "special strings": ("/tokenize", lambda _: {"messages": user("<s>" * 340_000)}),
    "a large schema": (CHAT, lambda _: {"messages": HELLO, "guided_json": {"enum": list(range(500_000))}}),
    "many keys": (CHAT, lambda _: {"messages": [HELLO[0] | {f"{key:050}": 1000 for key in range(260_000)}]}),
    "many short keys": (
        CHAT,
        lambda _: {"messages": [HELLO[0] | {f"{key:014}": 1000 for key in range(260_000)}]},
    ),
    "many values": (COMPLETIONS, lambda _: {"prompt": [[]] * (BODY_CHARACTERS // 4)}),
    "many ids": (COMPLETIONS, lambda _: {"prompt": [300] * 500_000}),
    # The same kinds, at the most that is parsed for a model this small.
    "all the text": (COMPLETIONS, lambda _: {"prompt": "🦊".rjust(1_250_000)}),
    "all the keys": (
        CHAT,
        lambda _: {"messages": [HELLO[0] | {f"{key:014}": 1000 for key in range(78_000)}]},
    ),
    "all the ids": (COMPLETIONS, lambda _: {"prompt": [300] * 157_000}),
    "all the choices": (CHAT, lambda _: {"messages": HELLO, "guided_json": {"enum": list(range(157_000))}}),
    "all the blocks": (
        MESSAGES,
        lambda _: {"messages": user([{"type": "text", "text": "a"}] * 39_000), **LONG},
    ),
    "a deep schema": (
        CHAT,
        lambda i: {"messages": HELLO, "guided_json": worst.chain_of_references(2000 + i)},
    ),
    "a slow schema": (
        CHAT,
        lambda i: {"messages": HELLO, "guided_json": worst.optional_properties(4000, f"p{i}_")},
    ),
}


def peak_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


def pester(server, path, make_body, serials, deadline, statuses):
    """Sends one request after another, reads each reply, and leaves at the deadline."""
    while time.monotonic() < deadline:
        with suppress(OSError), server.send(path, **make_body(next(serials))) as connection:
            connection.settimeout(max(deadline - time.monotonic(), 0.01))
            statuses[int(connection.recv(12)[9:] or 0)] += 1
            connection.settimeout(0.2)
            while time.monotonic() < deadline and connection.recv(1 << 20):
                pass


def flood(server, path, make_body, serials):
    """The longest wait for one token meanwhile. The flood has a process, so that it can't delay the clock."""

    def run():
        statuses = Counter()
        with ThreadPoolExecutor(NUM_CONNECTIONS) as pool:
            jobs = [(server, path, make_body, serials, deadline, statuses)] * NUM_CONNECTIONS
            list(pool.map(lambda job: pester(*job), jobs))
        assert statuses.keys() <= {200, 400, 413, 429}, statuses

    deadline, waits = time.monotonic() + ROUND_SECONDS, []
    (process := multiprocessing.get_context("fork").Process(target=run, daemon=True)).start()
    while time.monotonic() < deadline:
        started = time.monotonic()
        response = server.post(COMPLETIONS, prompt=f"Hello {len(waits)}", max_tokens=1)
        waits.append(time.monotonic() - started)
        assert response.status_code == 200, response.text
        time.sleep(0.05)
    process.join(120)
    assert process.exitcode == 0
    server.wait_for_metrics(num_running=0, num_waiting=0)
    return max(waits)


@pytest.mark.slow
def test_the_worst_client_costs_another_under_a_second_and_the_server_bounded_memory(tmp_path):
    """It reads the clock, so it needs a machine with nothing else to do."""
    edit_json(copy_checkpoint(tmp_path) / "config.json", max_position_embeddings=CONTEXT)
    seconds = {}
    with Server(tmp_path, f"--cache-memory={BUDGET_MIB}MiB", "--drain-seconds=1") as server:
        assert server.post(CHAT, messages=HELLO, max_tokens=1).status_code == 200
        idle_mib = server.metrics()["process_resident_memory_bytes"] / 2**20
        for name, (path, make_body) in PAST_A_LIMIT.items():
            data, started = json.dumps(make_body(0)), time.monotonic()
            assert server.http.post(path, content=data).status_code in (400, 413), name
            seconds[f"refusing {name}"] = time.monotonic() - started
        for name, (path, make_body) in WORST.items():  # alone, each is accepted
            quick = {} if path == "/tokenize" else {length_field(path): 0}
            assert server.post(path, **make_body(0) | quick).status_code == 200, name
        for name, (path, make_body) in (WORST | PAST_A_LIMIT).items():
            seconds[f"a token beside {name}"] = flood(server, path, make_body, itertools.count(1))
            print(f"after {name}, the peak is {peak_mib(server):.0f} MiB")
        peak = peak_mib(server)

        path, make_body = PAST_A_LIMIT["a slow schema"]
        with ExitStack() as stack:
            for serial in range(1000, 1030):
                stack.enter_context(server.send(path, **make_body(serial)))
            started = time.monotonic()
            server.process.terminate()
            assert server.process.wait(60) == 0
            seconds["stopping, past the time to drain"] = time.monotonic() - started - 1
        assert "ERROR" not in server.log()
    print(*(f"{name}: {value:.2f} s" for name, value in seconds.items()), sep="\n")
    print(f"idle {idle_mib:.0f} MiB, peak {peak:.0f} MiB, bound {2 * idle_mib + BUDGET_MIB:.0f} MiB")
    assert peak < 2 * idle_mib + BUDGET_MIB
    assert not {name: value for name, value in seconds.items() if value >= 1}
