"""Jobs over a user's table: naming the prompt, and replies beside the input's columns."""

import csv
import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sennit import SamplingParams
from sennit.jobs.batch import make_record
from sennit.jobs.readers import Input
from sennit.jobs.records import RecordFile
from sennit.jobs.reply_table import ReplyTable
from sennit.jobs.run import DONE
from sennit.jobs.worker import Outcome
from tests.jobs.commands import command, records, user, write_rows

GREEDY = SamplingParams(temperature=0, max_tokens=4)
FLAGS = ("--temperature", 0, "--max-tokens", 4)
REVIEWS = "id,review,temperature,n\n007,Good,35,3\n008,,36,3\n009,Bad,37,3\n"


@pytest.fixture
def reviews(tmp_path):
    (path := tmp_path / "reviews.csv").write_text(REVIEWS)
    return path


def read_csv(path, **dialect):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


def test_a_template_and_a_system_message_make_the_chat_and_other_columns_are_data(
    sennit, llm, reviews, tmp_path
):
    out, flags = tmp_path / "out.csv", ("--template", "Review: {review}", "--system", "Rate it.")
    status, lines = sennit(*command("batch", reviews, out, *FLAGS, *flags))
    assert status == 3 and len(lines) == 2 and "line 3: it has no prompt" in lines[0]
    good, empty, bad = rows = read_csv(out)
    assert list(good) == ["id", "review", "temperature", "n", "reply", "finish_reason", "error"]
    assert [dict(list(row.items())[:4]) for row in rows] == read_csv(reviews)
    assert empty["reply"] == "" and "a value in review" in empty["error"]
    for row in (good, bad):
        chat = [{"role": "system", "content": "Rate it."}, user(f"Review: {row['review']}")]
        assert row["reply"] == llm.chat(chat, GREEDY)[0].outputs[0].text and row["error"] == ""


def test_a_column_that_overrides_a_flag_or_hides_the_prompt_gets_a_warning(sennit, tmp_path):
    rows = [{"text": "a", "prompt": "b", "max_tokens": 2, "temperature": 0}] * 2
    source = write_rows(tmp_path / "rows.jsonl", rows)
    status, [hides, overrides, _] = sennit(*command("batch", source, tmp_path / "a", *FLAGS))
    assert status == 0 and "line 1 and 1 more: the column text hides the column prompt" in hides
    assert "the column max_tokens overrides --max-tokens" in overrides
    assert len(sennit(*command("batch", source, tmp_path / "b", *FLAGS, "--prompt-column", "prompt"))[1]) == 1
    lengths = [records(tmp_path / name)[0]["response"]["body"]["usage"]["completion_tokens"] for name in "ab"]
    assert lengths == [2, 4]


def test_chat_wraps_text_and_refuses_what_it_cannot(sennit, llm, tmp_path):
    request = {"url": "/v1/chat/completions", "body": {"messages": [user("Hi")]}}
    rows = [{"text": "Hi"}, request, {"input_ids": [1]}, {"url": "/v1/completions", "body": {"prompt": "a"}}]
    sennit(*command("batch", write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out", *FLAGS, "--chat"))
    results, expected = records(tmp_path / "out"), llm.chat([user("Hi")], GREEDY)[0].outputs[0].text
    assert [x["response"]["body"]["choices"][0]["message"]["content"] for x in results[:2]] == [expected] * 2
    assert all("--chat" in result["error"]["message"] for result in results[2:])


def test_a_schema_constrains_every_reply_and_belongs_to_the_job(sennit, tmp_path):
    schema = {"enum": ["yes", "no"]}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema), "utf-8-sig")
    source = write_rows(tmp_path / "rows.jsonl", [{"text": "a"}, {"text": "b", "guided_choice": ["own"]}])

    def run(given):
        return sennit(*command("batch", source, tmp_path / "out.csv", "--json-schema", given))

    for given, cause in [
        ("{", "not JSON"),
        (tmp_path / "gone", "can't be read"),
        ('{"type": "x"}', "schema"),
    ]:
        status, [line] = run(given)
        assert status == 1 and cause in line and not list(tmp_path.glob("out*"))
    status, [warning, _] = run(path)
    first, second = (row["reply"] for row in read_csv(tmp_path / "out.csv"))
    assert status == 0 and json.loads(first) in schema["enum"] and second == "own"
    assert "guided_choice overrides --json-schema" in warning
    assert run(json.dumps(schema))[0] == 0 and "begun with json_schema" in run("{}")[1][0]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_table_resumes_and_never_overwrites_what_it_did_not_write(sennit, reviews, tmp_path, name):
    out, kept = tmp_path / name, tmp_path / f"{name}.records.jsonl"

    def run(column="id", out=out):
        return sennit(*command("batch", reviews, out, "--max-tokens", 4, "--prompt-column", column))

    assert run()[0] == 0 and "3 kept" in run()[1][0]
    whole = out.read_bytes()
    out.unlink()
    kept.write_bytes(kept.read_bytes()[:-9])
    assert "2 kept" in run()[1][0] and out.read_bytes() == whole
    assert f'{kept} was begun with prompt_column "id"' in run("n")[1][0]
    out.write_bytes(whole + b"edit")
    status, [line] = run()
    assert status == 1 and "your edits" in line and out.read_bytes() == whole + b"edit"
    assert run(out=reviews)[0] == 1 and reviews.read_text() == REVIEWS


def test_json_lines_under_a_tables_name_go_on_as_json_lines(sennit, tmp_path):
    source = write_rows(tmp_path / "rows.txt", "ab")
    sennit(*command("batch", source, tmp_path / "out", *FLAGS))
    whole = (tmp_path / "out").read_bytes()
    (tmp_path / "out.csv").write_bytes(whole.splitlines(keepends=True)[0])
    (tmp_path / "out.manifest.json").rename(tmp_path / "out.csv.manifest.json")
    assert sennit(*command("batch", source, tmp_path / "out.csv", *FLAGS))[0] == 0
    assert (tmp_path / "out.csv").read_bytes() == whole


def write_table(source_path, out, choices):
    """The table of a job in which every row gets `choices`."""
    source = Input(source_path, ("text",))
    table = ReplyTable(out, source, RecordFile(out, make_record, suffix=".records.jsonl"))
    table.recover(num_rows := source.survey.num_rows)
    for row in reversed(list(source)):
        table.add(Outcome(row, {"id": "a", "choices": [{"finish_reason": "stop", **x} for x in choices]}))
    table.complete(bytes([DONE] * num_rows))
    return out


def test_no_text_becomes_a_formula(tmp_path):
    formulas = ["=1+1", "+1", "-A1", "@SUM(A1)", "\t=1", " =1", "\n- a list"]
    rows = [{"text": text, "=name": -5} for text in [*formulas, "-1.5", "a=b", "é"]]
    out = write_table(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out.csv", [{"text": "=2"}])
    saved = read_csv(out)
    assert [row["text"] for row in saved] == [*(f"'{text}" for text in formulas), "-1.5", "a=b", "é"]
    assert {(row["'=name"], row["reply"]) for row in saved} == {("-5", "'=2")}
    assert out.read_bytes().startswith(b"\xef\xbb\xbf")


def test_every_part_of_a_reply_gets_a_column_and_the_inputs_keep_theirs(tmp_path):
    (source := tmp_path / "rows.csv").write_text("text;reply;x;x;\na;mine;1;2;\n")
    calls = [{"function": {"name": "f"}}]
    choices = [{"message": {"content": "b", "reasoning_content": "c"}}, {"message": {"tool_calls": calls}}]
    [row] = read_csv(write_table(source, tmp_path / "out.csv", choices), delimiter=";")
    assert list(row.items()) == [
        *[("text", "a"), ("reply", "mine"), ("x", "1"), ("x.1", "2"), ("reply.1", "b"), ("reasoning", "c")],
        *[("finish_reason", "stop"), ("tool_calls_2", json.dumps(calls)), ("finish_reason_2", "stop")],
        ("error", ""),
    ]


def test_parquet_keeps_a_tables_types_across_its_files(tmp_path):
    columns = {
        "text": pa.array(map(str, range(600))).dictionary_encode(),
        "at": pa.array([datetime.datetime(2024, 1, 31)] * 600, pa.timestamp("ns")),
        "blob": [b"\xff"] * 600,
        "tags": [{"a": [1]}, {"b": "c"}] * 300,
    }
    (folder := tmp_path / "shards").mkdir()
    pq.write_table(pa.table(columns)[:550], folder / "0.parquet")
    pq.write_table(pa.table(columns)[550:].append_column("late", pa.array([1] * 50)), folder / "1.parquet")
    saved = pq.read_table(write_table(folder, tmp_path / "out.parquet", [{"text": "=2"}]))
    assert saved.select(list(columns)).schema == pq.read_schema(folder / "0.parquet")
    assert saved.select(list(columns)).to_pylist() == pa.table(columns).to_pylist()
    assert saved["late"].to_pylist() == [None] * 550 + [1] * 50 and set(saved["reply"].to_pylist()) == {"=2"}
    last = read_csv(write_table(folder, tmp_path / "out.csv", [{"text": "r"}]))[-1]
    assert (last["text"], last["at"][:10], last["tags"], last["late"]) == (
        "599",
        "2024-01-31",
        '{"b": "c"}',
        "1",
    )


def test_parquet_gives_json_values_a_type_that_holds_them(tmp_path):
    rows = [
        {"text": "a", "count": 2**60, "share": 1, "mixed": 1, "nested": {"a": None}},
        {"text": "\ud800", "share": 0.5, "mixed": "one", "late": True},
    ]
    source = write_rows(tmp_path / "rows.jsonl", rows)
    saved = pq.read_table(write_table(source, tmp_path / "out.parquet", [{"text": "r"}]))
    assert saved.drop_columns(["finish_reason", "error"]).to_pydict() == {
        "text": ["a", "\\ud800"],
        "count": [2**60, None],
        "share": [1, 0.5],
        "mixed": ["1", '"one"'],
        "nested": ['{"a": null}', None],
        "late": [None, True],
        "reply": ["r", "r"],
    }
