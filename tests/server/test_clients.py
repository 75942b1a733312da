"""Other people's clients, from the dependency group `clients`."""

import json
import random
import re
from collections import Counter

import pytest

from tests.server.harness import MESSAGES, MODEL, RESPONSES, Server, events, named_events, strict_json
from tests.support.logprobs import TOLERANCE

pytestmark = pytest.mark.slow


def test_lm_eval_gets_the_loglikelihoods_of_its_hf_back_end(server, hybrid_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import lm_eval
    from lm_eval.tasks import TaskManager

    rng = random.Random(0)
    pairs = [(rng.randrange(100), rng.randrange(100)) for _ in range(20)]
    rows = [
        {"question": f"What is {a} + {b}?", "choices": [str(a + b), str(a * b), "naïve"]} for a, b in pairs
    ]
    (data := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (tmp_path / "sums.yaml").write_text(json.dumps(task))

    def evaluate(back_end, **options):
        results = lm_eval.simple_evaluate(
            back_end,
            {**options, "add_bos_token": True},
            ["sums"],
            batch_size=4,
            device="cpu",
            bootstrap_iters=0,
            task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
        )
        return [reply for sample in results["samples"]["sums"] for reply in sample["filtered_resps"]]

    expected = evaluate("hf", pretrained=str(hybrid_folder), dtype="float32")
    url = f"{server.url}/v1/completions"
    found = evaluate("local-completions", model=MODEL, base_url=url, tokenizer=str(hybrid_folder))
    worst = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(found, expected, strict=True))
    print(f"{len(found)} log-likelihoods, at most {worst:.1e} apart")
    assert len(found) == 60
    assert worst < TOLERANCE
    assert [is_greedy for _, is_greedy in found] == [is_greedy for _, is_greedy in expected]


def failure_type(reply):
    error = reply.get("error") or {}
    return error.get("type", error.get("code"))


def test_schemathesis_finds_no_server_error(hybrid_folder):
    import hypothesis
    import schemathesis

    statuses, answered = Counter(), Counter()
    required = {"prompt": "a", "messages": [{"role": "user", "content": "a"}], "tokens": [1]}
    required |= {"input": "a", "max_tokens": 8}

    def probe(case):
        """Random bodies are mostly refused at once, so each is sent again without the field at fault."""
        for _ in range(40):
            response = case.call(timeout=300)
            statuses[response.status_code] += 1
            answered[case.path] += response.status_code == 200
            assert response.status_code < 500, response.text
            kind = response.headers["content-type"][0]
            if kind.startswith("text/event-stream") and case.path in (RESPONSES, MESSAGES):
                last = named_events(response)[-1]
                assert failure_type(last.get("response", last)) not in ("server_error", "api_error")
            elif kind.startswith("text/event-stream"):
                assert all(
                    x["error"]["type"] != "server_error" for x in events(response.text) if "error" in x
                )
            error = (kind == "application/json" and strict_json(response.text).get("error")) or {}
            # Anthropic's shape has no param, so its message starts with the field.
            param = error.get("message" if case.path.startswith(MESSAGES) else "param")
            field = param and re.match(r"\w*", param)[0]
            if not field or not isinstance(case.body, dict) or case.body.get(field) == required.get(field):
                return
            case.body = {**case.body, field: required.get(field)}

    settings = hypothesis.settings(
        max_examples=100,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    config = schemathesis.Config.from_dict({"max-stream-events": 10_000})  # so that streams are read whole
    with Server(hybrid_folder, "--max-model-len=128", "--max-queued-sequences=16") as server:
        schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json", config=config)
        for operation in (result.ok() for result in schema.get_all_operations()):
            modes = schemathesis.GenerationMode
            for mode in modes if operation.body else [modes.POSITIVE]:
                cases = operation.as_strategy(generation_mode=mode)
                settings(hypothesis.given(cases)(lambda case: probe(case)))()
    print(f"responses by status: {dict(statuses)}; answers by route: {dict(answered)}")
    assert statuses[200] > 300
    assert all(answered[path] > 30 for path in (RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens"))
