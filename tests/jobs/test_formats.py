"""CSV, JSON arrays and tables: the same rows from every container, or a message that names the cause."""

import csv
import hashlib
import io
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sennit.jobs.batch import BatchTask
from sennit.jobs.prompting import Prompting
from sennit.jobs.readers import Input
from tests.jobs.commands import user, write_rows
from tests.support.errors import refused

SHEET = [
    ["id", "text", "max_tokens", "note"],
    ["007", 'Good, but "slow"; café', "5", "a"],
    ["8", "two\nlines\tand a tab", "", "b, c"],
    ["9", "12", "7", ""],
]
SHEET_ROWS = [
    {"id": "007", "text": 'Good, but "slow"; café', "max_tokens": 5},
    {"id": "8", "text": "two\nlines\tand a tab"},
    {"id": "9", "text": "12", "max_tokens": 7},
]


def sheet(rows=SHEET, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def source(path, content=None, encoding=None, **prompting):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Input(path, BatchTask.keys, encoding=encoding, prompting=Prompting(**prompting))


def fields(*arguments, **options):
    rows = list(source(*arguments, **options))
    assert [row.problem for row in rows] == [None] * len(rows)
    return [row.fields for row in rows]


SHEETS = {
    "plain": sheet(),
    "bom": sheet().encode("utf-8-sig"),
    "semicolons": sheet(delimiter=";"),
    "unicode text": sheet(delimiter="\t").encode("utf-16"),
    "old mac": sheet(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "separator line": "sep=;\r\n" + sheet(delimiter=";"),
    "spaces after commas": sheet(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "empty rows": ",,,\n" + sheet([*SHEET[:2], [], ["  "], *SHEET[2:], [""] * 4]),
    "empty columns": sheet([["", *row, "", ""] for row in SHEET]),
    "header as words": sheet([["ID", " Text ", "Max Tokens", "Note"], *SHEET[1:]]),
    "reversed": sheet([row[::-1] for row in SHEET]),
    "whole numbers with a point": sheet().replace(",5,", ",5.0,"),
}


@pytest.mark.parametrize("saved", SHEETS)
def test_a_sheet_gives_its_rows_however_it_was_saved(tmp_path, saved):
    assert fields(tmp_path / "rows.csv", SHEETS[saved]) == SHEET_ROWS
    assert source(tmp_path / "rows.csv").survey.warnings == ()


def test_one_column_keeps_its_commas_and_a_cell_may_be_long(tmp_path):
    texts = ["a, b; c", 'd "e"', "f" * 200_000]
    content = f'prompt\n{texts[0]}\n"d ""e"""\n{texts[2]}'
    assert fields(tmp_path / "rows.csv", content) == [{"prompt": text} for text in texts]


def test_a_legacy_encoding_is_named_and_never_guessed(tmp_path):
    path, content = tmp_path / "rows.csv", sheet().encode("cp1252")
    with refused("line 2: .*--input-encoding"):
        fields(path, content)
    assert fields(path, encoding="cp1252") == SHEET_ROWS
    with refused("--input-encoding is 'rot13'"):
        fields(path, encoding="rot13")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "Report,\n,\nid,text\n1,a\n", "if line 3 is the header"),
        ("a.csv", "id,review\n1,a\n", "columns id, review; .*--prompt-column"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3: it has 3 cells, and the header has 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: a cell begins with a quote"),
        ("a.tsv", 'id\ttext\n1\t"Hi" she said\n', "line 2: a cell begins with a quote"),
        ("a.csv", "id,text\n1,a\0\n", "line 2: it holds a NUL"),
        ("a.csv", "text,text\na,b\n", "2 columns are named text"),
        ("a.csv", "id,text\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.xlsx", "PK", "saved as CSV"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: the JSON array breaks off"),
        ("a.json", '[{"text": "a"},\n{"text": b}]', "line 2: it is not JSON"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: there is more after"),
        ("a.json", b'[\n"a",\n"caf\xe9"]', "line 3: it is not valid text"),
        ("a.json", '["a", ' + "[" * 100_000, "nests too deeply"),
        ("a.json", '// mine\n[\n{"text": "a"}\n]', "line 2: a JSON array begins after other text"),
        ("a.json", '{\n"data": []\n}', "one JSON object"),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', "orient='records'"),
    ],
    ids=range(18),
)
def test_an_ambiguous_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    with refused(cause):
        _ = source(tmp_path / name, content).survey


def test_a_cell_is_read_as_its_option_or_left_for_the_check(tmp_path):
    cells = [
        ("input_ids", "[1, 2]", [1, 2]),
        ("input_ids", "[ 1  2\n 30]", [1, 2, 30]),
        ("input_ids", "[1 2 ... 9]", "[1 2 ... 9]"),
        ("messages", repr([user("it's")]), [user("it's")]),
        ("stop", "['a', 'b']", ["a", "b"]),
        ("stop", "['a' '} {']", ["a", "} {"]),
        ("stop", "['a' ... 'b']", "['a' ... 'b']"),
        (
            "messages",
            "[{'role': 'user', 'content': 'a'}\n {'role': 'user', 'content': 'b'}]",
            [user("a"), user("b")],
        ),
        ("stop", "[1]", "[1]"),
        ("ignore_eos", "TRUE", True),
        ("temperature", "0,7", "0,7"),
        ("temperature", "7e-1", 0.7),
        ("max_tokens", "1.000", "1.000"),
    ]
    for key, cell, value in cells:
        content = sheet([["text", key], ["a", cell]], delimiter=";")
        assert fields(tmp_path / "rows.csv", content) == [{"text": "a", key: value}]


@pytest.mark.parametrize("separator", ",;\t")
def test_a_count_with_a_point_for_thousands_is_not_read_as_one(tmp_path, separator):
    content = sheet([["text", "max_tokens"], ["a", "1.000"]], delimiter=separator)
    assert fields(tmp_path / "rows.csv", content) == [{"text": "a", "max_tokens": "1.000"}]


def test_white_space_is_a_value_in_a_stop_and_in_a_named_column(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(sheet([["text", "stop", "seed"], ["a", "\n", " "], ["b", " ", ""]]))
    assert fields(path) == [{"text": "a", "stop": "\n"}, {"text": "b", "stop": " "}]
    [warning] = source(path).survey.warnings
    assert "line 4: the stop's cell" in warning
    assert fields(path, template="{text}{stop}.") == [{"text": "a\n."}, {"text": "b ."}]


@pytest.mark.parametrize("spell", [repr, json.dumps])
def test_a_named_column_gives_its_lists_from_a_sheet_too(tmp_path, spell):
    row = {"chat": [user("it's")], "input_ids": [1, 2]}
    lines = write_rows(tmp_path / "a.jsonl", [row])
    (table := tmp_path / "a.csv").write_text(sheet([[*row, "other"], [*map(spell, row.values()), "[1, 2]"]]))
    for path in (lines, table):
        assert fields(path, prompt_column="chat") == [{"messages": row["chat"]}]
        assert fields(path, prompt_column="input_ids") == [{"input_ids": [1, 2]}]
    assert fields(table, prompt_column="other") == [{"text": "[1, 2]"}]


def test_a_gap_in_the_only_column_is_a_row_and_a_blank_line_is_not(tmp_path):
    rows = source(tmp_path / "rows.csv", 'text\na\n""\n\nb\n')
    assert [row.fields for row in rows] == [{"text": "a"}, {}, {"text": "b"}]


def test_what_may_be_a_slip_in_a_sheet_gets_a_warning(tmp_path):
    warnings = source(tmp_path / "a.csv", "text,x\na ,1\nb\nc\nTotal,1\n").survey.warnings
    causes = [
        "line 2: the prompt's cell has spaces",
        "line 3 and 1 more: it has fewer",
        "line 5: it looks like",
    ]
    assert [cause in warning for cause, warning in zip(causes, warnings, strict=True)] == [True] * 3


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_gives_the_rows_of_its_lines_wherever_a_chunk_ends(tmp_path, monkeypatch, indent):
    rows = [
        {"text": 'é😀"\\' * 9, "seed": 123456789, "ignore_eos": False},
        {"messages": [user("a" * 99)]},
    ] * 3
    lines = source(write_rows(tmp_path / "rows.jsonl", rows)).survey
    for size in range(4, 40):
        monkeypatch.setattr("sennit.jobs.text_files._CHUNK_CHARACTERS", size)
        assert fields(tmp_path / "rows.json", json.dumps(rows, indent=indent)) == rows
    assert source(tmp_path / "rows.json").survey == lines


def test_an_array_is_not_held_in_memory(tmp_path):
    rows = source(tmp_path / "rows.json", json.dumps([{"text": "a" * 10_000}] * 1000))
    tracemalloc.start()
    try:
        assert rows.survey.num_rows == 1000 and tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def tool_chat(name, argument):
    call = {"type": "function", "function": {"name": name, "arguments": {argument: "v"}}}
    schema = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {
        "messages": [user("Hi"), {"role": "assistant", "content": "", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


TOOL_CHATS = [tool_chat("weather", "city"), tool_chat("stock", "ticker")]


def test_a_tables_padding_is_dropped_even_from_the_json_that_it_was_saved_as(tmp_path):
    pq.write_table(table := pa.Table.from_pylist(TOOL_CHATS), tmp_path / "rows.parquet")
    padded = table.to_pylist()
    assert padded != TOOL_CHATS and fields(tmp_path / "rows.parquet") == TOOL_CHATS
    assert fields(write_rows(tmp_path / "rows.jsonl", padded)) == TOOL_CHATS


def test_a_null_that_is_meant_is_kept(tmp_path):
    row = tool_chat("weather", "city")
    row["messages"][1]["tool_calls"][0]["function"]["arguments"]["city"] = None
    row["tools"][0]["function"]["parameters"]["properties"]["city"]["default"] = None
    columns = {key: pa.array([json.dumps(value)], pa.json_()) for key, value in row.items()}
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    assert fields(tmp_path / "rows.parquet") == fields(write_rows(tmp_path / "rows.jsonl", [row])) == [row]


def test_the_digest_of_an_input_that_the_first_release_read_is_unchanged(tmp_path):
    """That was of each row's known keys as they were stored, padding included."""
    rows = [row | {"conversations": [user("other")], "system": "s"} for row in TOOL_CHATS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    stored = pa.Table.from_pylist(TOOL_CHATS).to_pylist()
    content = "".join(ascii(sorted(row.items())) for row in stored)
    assert source(tmp_path / "rows.parquet").survey.digest == hashlib.sha256(content.encode()).hexdigest()


def test_the_usual_shapes_give_one_conversation(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, user("Hi"), {"role": "assistant", "content": "Yo"}]
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]
    rows = [
        {"conversations": [{"from": "system", "value": "Be brief."}, *turns]},
        {"conversations": turns, "system": "Be brief.", "tools": ""},
        {"conversations": chat},
        {"conversation": chat},
        {"prompt": chat, "completion": [user("not this")]},
        {"messages": json.dumps(chat), "text": float("nan")},
        {"messages": list(map(json.dumps, chat))},
    ]
    assert fields(write_rows(tmp_path / "rows.jsonl", rows)) == [{"messages": chat}] * len(rows)


def test_sharegpts_calls_and_tools_as_text_become_openais(tmp_path):
    expected = tool_chat("weather", "city")
    function = expected["messages"][1]["tool_calls"][0]["function"]
    turns = [("human", "Hi"), ("function_call", json.dumps(function)), ("observation", "Rain")]
    row = {
        "conversations": [{"from": a, "value": b} for a, b in turns],
        "tools": json.dumps(expected["tools"]),
    }
    del expected["messages"][1]["content"]
    expected["messages"].append({"role": "tool", "content": "Rain"})
    assert fields(write_rows(tmp_path / "rows.jsonl", [row])) == [expected]


def test_a_template_gives_the_same_prompts_and_digest_from_every_container(tmp_path):
    rows = [{"my title": "A {b}", "stars": 4, "n": 9}, {"my title": "C", "stars": None, "n": 9}]
    write_rows(tmp_path / "a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text("my title,stars,n\nA {b},4,9\nC,,9\n")
    template, digests = '{{"t": "{my title}"}} {stars}', set()
    for name in ("a.jsonl", "a.parquet", "a.csv"):
        assert fields(tmp_path / name, template=template) == [
            {"text": '{"t": "A {b}"} 4'},
            {"text": '{"t": "C"} '},
        ]
        survey = source(tmp_path / name, template=template).survey
        assert ["stars has no value" in warning for warning in survey.warnings] == [True]
        digests.add(survey.digest)
        with refused("my title, stars, n; expected 'title'"):
            _ = source(tmp_path / name, prompt_column="title").survey
    assert len(digests) == 1


@pytest.mark.parametrize("template", ["Review", "{}", "{text} {", "} {text}"])
def test_a_template_without_a_column_or_with_a_lone_brace_is_refused(template):
    with refused("--template is"):
        Prompting(template=template)


@pytest.mark.slow
def test_datasets_and_pandas_write_the_same_rows(tmp_path):
    import datasets
    import pandas as pd

    plain = [{"messages": [user("it's"), user('b\n"c"')], "max_tokens": 3}, {"messages": [user("d")]}]
    for number, rows in enumerate([plain, TOOL_CHATS]):
        (folder := tmp_path / str(number)).mkdir()
        lines = write_rows(folder / "rows.jsonl", rows)
        loaded = datasets.load_dataset("json", data_files=str(lines), cache_dir=tmp_path / "cache")["train"]
        for name, data in {"loaded": loaded, "listed": datasets.Dataset.from_list(rows)}.items():
            data.save_to_disk(folder / name)
            data.to_parquet(folder / f"{name}.parquet")
            data.to_json(folder / f"{name}.json")
            data.to_csv(folder / f"{name}.csv")
        frame = pd.DataFrame(rows)
        frame.to_parquet(folder / "frame.parquet")
        frame.to_feather(folder / "frame.feather")
        frame.to_csv(folder / "frame.csv")
        frame.to_json(folder / "frame.json", orient="records")
        frame.to_json(folder / "frame.jsonl", orient="records", lines=True)
        for path in folder.iterdir():
            assert fields(path) == rows, path
            assert fields(path, prompt_column="messages") == [{"messages": x["messages"]} for x in rows], path
