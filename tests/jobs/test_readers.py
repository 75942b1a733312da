import gzip
import json
import os
import sys

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from sennit import SennitError
from sennit.jobs.readers import Input
from tests.jobs.commands import user, write_rows
from tests.support.errors import refused

KEYS = ("text", "messages", "input_ids")
TEXTS = ["  naïve 😀 ", "007", '{"text": "x"}', "null", "a\u2028b\x0cc\x85d\\n", "# no comment"]
ROWS = [{"text": "héllo"}, {"messages": [user("hi")]}, {"input_ids": [1, 2]}]
SAVERS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-le"),
    "joined files": lambda text: ("\ufeff" + text.replace("\n", "\n\ufeff")).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def fields(path, form=None):
    return [row.fields for row in Input(path, KEYS, form)]


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("name", ["rows.txt", "rows.jsonl"])
def test_rows_do_not_depend_on_how_the_file_was_saved(tmp_path, name, saver):
    is_text = name.endswith(".txt")
    lines = TEXTS if is_text else [json.dumps(row, ensure_ascii=False) for row in ROWS]
    path = write_rows(tmp_path / name, lines)
    clean = Input(path, KEYS).survey
    path.write_bytes(SAVERS[saver]("\n".join(lines) + "\n"))
    assert fields(path) == ([{"text": text} for text in TEXTS] if is_text else ROWS)
    assert [row.index for row in Input(path, KEYS)] == list(range(len(lines)))
    assert Input(path, KEYS).survey == clean


def test_a_bad_line_is_a_row_with_its_number(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(b'"a"\n\n{"text": "caf\xe9"}\n{"text": \n7\n' + b"[" * 100_000 + b'\n{"text": "z"}')
    rows = list(Input(path, KEYS))
    assert [row.place for row in rows if row.problem] == ["line 3", "line 4", "line 5", "line 6"]
    assert "UTF-8" in rows[1].problem
    assert (rows[0].fields, rows[5].fields, rows[5].index) == ({"text": "a"}, {"text": "z"}, 5)


def test_tables_give_the_rows_that_json_lines_give(tmp_path):
    table = pa.table({key: [row.get(key) for row in ROWS] for key in KEYS} | {"image": [b"\xff"] * 3})
    pq.write_table(table, tmp_path / "rows.parquet")
    pyarrow.feather.write_feather(table, tmp_path / "rows.arrow")
    (shards := tmp_path / "shards").mkdir()
    pq.write_table(table[:1], shards / "train-00000.parquet")
    pq.write_table(table[1:], shards / "train-00001.parquet")
    for name in ("rows.parquet", "rows.arrow", "shards"):
        assert fields(tmp_path / name) == ROWS


@pytest.mark.slow
def test_a_saved_data_set_is_read_in_its_own_order_without_its_cache_files(tmp_path):
    import datasets

    rows = [{"input_ids": [index, 1]} for index in range(600)]
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(
        tmp_path, num_shards={"train": 3}
    )
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"length": 2})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert fields(tmp_path / "train") == rows
    with refused("splits; pass one of .*train"):
        fields(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows.dat", b"a,b\n", "--input-format"),
        ("rows.txt", b"\n \n", "no rows"),
        ("rows.json", json.dumps(ROWS).encode()[:-1], "array breaks off"),
        ("rows.json", json.dumps({"rows": ROWS}, indent=2).encode(), "one JSON object"),
        ("rows.txt.gz", gzip.compress(b"a\n" * 99)[:-9], "damaged gzip"),
        ("rows.parquet", b"PAR1 and no more", "as Parquet or Arrow"),
        ("rows.arrow", b"", "as Parquet or Arrow"),
    ],
    ids=range(7),
)
def test_an_input_that_cannot_be_read_is_refused_whole(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with refused(cause):
        _ = Input(tmp_path / name, KEYS).survey


def test_what_is_no_file_of_rows_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("gone.txt", "no input"), ("pipe", "save it to a file"), (".", "no .parquet")]:
        with refused(cause):
            fields(tmp_path / name)
    pq.write_table(pa.table({"content": ["a"]}), tmp_path / "rows.parquet")
    with refused("has the columns content; expected text"):
        fields(tmp_path / "rows.parquet")


def test_the_format_can_be_named(tmp_path):
    assert fields(write_rows(tmp_path / "rows", ROWS), "jsonl") == ROWS


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(SennitError, match=r"pip install 'sennit\[arrow\]'"):
        fields(tmp_path)
