import asyncio
import random
from collections import Counter

import httpx
import pytest

from tests.server.harness import CHAT, COMPLETIONS, Server, events, strict_json
from tests.support.families import VOCAB_SIZE

NUM_ROUNDS, ROUND_REQUESTS, NUM_CLIENTS = 8, 250, 24
TOOLS = [{"type": "function", "function": {"name": "f"}}]
MALFORMED = [{"temperature": -1}, {"n": "two"}, {"stop": [""]}, {"guided_regex": "("}, {"unknown": 1}]
EXTRAS = [
    *[{}] * 4,
    {"n": 3},
    {"stop": ["a", "bc"]},
    {"guided_regex": "[a-z]{1,30}"},
    {"response_format": {"type": "json_object"}},
    {"cache_salt": "other"},
]


def random_request(rng):
    shared = "".join(random.Random(rng.randrange(4)).choices("abcdefgh ", k=rng.choice([0, 30, 70])))
    text = shared + "".join(rng.choices("abcdefgh ", k=rng.randint(1, 40)))
    body = {"max_tokens": rng.randint(0, 80), "seed": rng.randrange(1000), "stream": rng.random() < 0.5}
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
                with server.send(path, **body | {"max_tokens": 200, "ignore_eos": True}):
                    await asyncio.sleep(delay)
                tally["cancelled"] += 1
            elif fate < 0.28:
                response = await client.post(path, json=body | MALFORMED[len(jobs) % len(MALFORMED)])
                assert response.status_code == 400, response.text
                tally["malformed"] += 1
            else:
                response = await client.post(path, json=body)
                assert response.status_code == 200, response.text
                replies = events(response.text) if body["stream"] else [strict_json(response.text)]
                assert replies[-1].get("choices", [{}])[-1].get("finish_reason"), replies[-1]
                tally["completed"] += 1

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
    assert not [name for name in metrics if name.startswith("responses_total:5")]
    assert resident[-1] - resident[1] < 8
