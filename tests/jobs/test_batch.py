import json

from openai.types import Completion
from openai.types.chat import ChatCompletion

from sennit import SamplingParams
from sennit.jobs.readers import Row
from sennit.jobs.worker import Work, run_rows
from tests.jobs.commands import command, contents, records, user, write_rows
from tests.support.engine import make_request


def request(url, custom_id="a", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}}


def run(sennit, tmp_path, rows, *flags, name="out.jsonl"):
    source = write_rows(tmp_path / "rows.jsonl", rows)
    return *sennit(*command("batch", source, tmp_path / name, *flags)), records(tmp_path / name)


def choices(record):
    return record["response"]["body"]["choices"]


def test_openai_lines_and_plain_rows_get_the_engines_replies(sennit, llm, tmp_path):
    rows = [
        request("/v1/completions", "first", prompt=["a", "bc"], logprobs=1),
        request("/v1/chat/completions", "second", messages=[user("Hi")], max_completion_tokens=3),
        {"id": 7, "prompt": "Paris", "max_tokens": 5, "source": "not an option"},
        {"messages": [user("Hi")], "prompt": "not this"},
        json.dumps("Rome"),
    ]
    status, _, results = run(sennit, tmp_path, rows, "--temperature", 0, "--max-tokens", 20)
    assert status == 0
    assert [(x["row"], x["custom_id"]) for x in results] == list(
        enumerate(["first", "second", 7, None, None])
    )
    Completion.model_validate(results[2]["response"]["body"])
    ChatCompletion.model_validate(results[1]["response"]["body"])

    def reply(method, prompt, max_tokens):
        return method(prompt, SamplingParams(temperature=0, max_tokens=max_tokens))[0].outputs[0].text

    assert [x["text"] for x in choices(results[0])] == [reply(llm.generate, text, 20) for text in ("a", "bc")]
    assert choices(results[1])[0]["message"]["content"] == reply(llm.chat, [user("Hi")], 3)
    assert choices(results[2])[0]["text"] == reply(llm.generate, "Paris", 5)
    assert choices(results[3])[0]["message"]["content"] == reply(llm.chat, [user("Hi")], 20)
    assert choices(results[4])[0]["text"] == reply(llm.generate, "Rome", 20)


def test_a_plain_prompt_runs_to_the_end_of_the_context(sennit, tmp_path):
    *_, [result] = run(sennit, tmp_path, [{"text": "a"}], "--ignore-eos", "--max-model-len", 40)
    assert result["response"]["body"]["usage"]["total_tokens"] == 40


def test_each_bad_row_gets_an_error_record(sennit, tmp_path):
    bad = {
        "not JSON": "{oops",
        "url": request("/v1/moderations", input="a"),
        "temperature": request("/v1/completions", prompt="a", temperature=-1),
        "stream": request("/v1/completions", prompt="a", stream=True),
        "body": {"url": "/v1/completions", "body": "a"},
        "no prompt": {"custom_id": "\ud800", "question": "a"},
        "can't be read": {"text": "\ud800"},
        "token ids": {"input_ids": ["1", "2"]},
        "context": {"text": "a" * 99},
    }
    for _ in range(2):  # the status still says so when nothing is left to do
        status, _, results = run(sennit, tmp_path, [*bad.values(), {"text": "a"}], "--max-model-len", 32)
        assert status == 3 and results.pop()["error"] is None
        for number, (cause, result) in enumerate(zip(bad, results, strict=True), 1):
            assert result["response"] is None and result["error"]["message"].startswith(f"line {number}: ")
            assert cause in result["error"]["message"]
        assert results[1]["custom_id"] == "a"


def test_a_bad_flag_is_refused_before_any_row(sennit, tmp_path):
    source = write_rows(tmp_path / "rows.txt", ["a"])
    status, [line] = sennit(*command("batch", source, tmp_path / "out", "--logit-bias", "9999=1"))
    assert status == 1 and "logit_bias" in line
    assert list(tmp_path.iterdir()) == [source]


def test_unseeded_rows_differ_from_each_other_and_repeat_between_jobs(sennit, tmp_path):
    rows = [{"text": "a" * 40, "max_tokens": 8}] * 6 + [{"text": "a", "max_tokens": 8, "seed": 1}] * 2

    def texts(name, *flags):
        return [choices(x)[0]["text"] for x in run(sennit, tmp_path, rows, *flags, name=name)[2]]

    first, seeded = texts("first"), texts("seeded", "--seed", 5)
    texts("second", "--max-num-seqs", 1, "--no-enable-prefix-caching")
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert len({*first[:6], *seeded[:6]}) == 12 and len({*first[6:], *seeded[6:]}) == 1


def test_a_bounded_window_keeps_the_steps_full(open_llm):
    llm, begun, ahead = open_llm(max_num_seqs=8), [], []
    params = SamplingParams(max_tokens=50, ignore_eos=True)

    def begin(row):
        begun.append(row)
        return Work([make_request(llm, [row.index], params)], len)

    for num_done, _ in enumerate(
        run_rows(llm.engine, begin, (Row(index, "") for index in range(80)), window=16)
    ):
        ahead.append(len(begun) - num_done)
    assert len(ahead) == 80 and max(ahead) == 16
    assert llm.stats().num_steps <= 2 * 80 * 50 / 8
