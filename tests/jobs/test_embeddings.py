"""`sennit batch` with an embedding model."""

import base64
import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.jobs.commands import command, contents, records, user, write_rows
from tests.support.encoders import checkpoint, vectors

LONG = "a " * 400


@pytest.fixture
def embed(open_llm):
    llm = open_llm(checkpoint())
    return lambda text, **options: vectors(llm, text, **options)[0]


def test_each_row_gets_its_vector_or_its_own_error(sennit, embed, tmp_path):
    body = {"model": "other", "input": ["de", "f"], "encoding_format": "base64", "dimensions": 7}
    rows = [
        {"text": "abc", "n": 2, "id": "first"},
        {"method": "POST", "url": "/v1/embeddings", "body": body},
        {"text": LONG, "truncate_prompt_tokens": 9},
        {"text": LONG},
        {"messages": [user("abc")]},
        {"url": "/v1/completions", "body": {"prompt": "abc"}},
    ]
    source, out = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    assert sennit(*command("batch", source, out, model=checkpoint()))[0] == 3
    plain, request, cut = (record["response"]["body"]["data"] for record in records(out)[:3])
    assert plain[0]["embedding"] == embed("abc").tolist()
    assert base64.b64decode(request[1]["embedding"]) == embed("f", dimensions=7).astype("<f4").tobytes()
    assert cut[0]["embedding"] == embed(LONG, truncate_prompt_tokens=9).tolist()
    causes = ["truncate_prompt_tokens", "conversation", "can't generate"]
    for record, cause in zip(records(out)[3:], causes, strict=True):
        assert cause in record["error"]["message"]

    whole = contents(out)
    out.write_bytes(whole[: len(whole) // 2])
    sennit(*command("batch", source, out, "--max-num-seqs=1", model=checkpoint()))
    assert contents(out) == whole


def test_a_table_gets_a_column_of_vectors(sennit, embed, tmp_path):
    source = tmp_path / "in.csv"
    source.write_text(f"page,body\n1,abc\n2,\n3,{LONG}\n")
    expected = [embed("abc").tolist(), None, embed(LONG, truncate_prompt_tokens=-1).tolist()]
    for name in ("out.csv", "out.parquet"):
        flags = ["--prompt-column=body", "--truncate-prompt-tokens", "-1"]
        assert sennit(*command("batch", source, tmp_path / name, *flags, model=checkpoint()))[0] == 3
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.column_names == ["page", "body", "embedding", "error"]
    assert table["embedding"].type.value_type == pa.float32()
    assert table["embedding"].to_pylist() == expected
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert [json.loads(row["embedding"] or "null") for row in csv.DictReader(file)] == expected


@pytest.mark.parametrize(
    ("flag", "reranks", "cause"),
    [
        ("--temperature=0.5", False, "temperature is 0.5"),
        ("--truncate-prompt-tokens=999", False, "truncate_prompt_tokens is 999"),
        ("--max-num-seqs=1", True, "/v1/rerank"),
    ],
)
def test_a_job_that_no_row_could_pass_is_refused_at_once(sennit, tmp_path, flag, reranks, cause):
    source, out = write_rows(tmp_path / "in.jsonl", [{"text": "abc"}]), tmp_path / "out.jsonl"
    status, lines = sennit(*command("batch", source, out, flag, model=checkpoint(reranks=reranks)))
    assert (status, out.exists()) == (1, False)
    assert cause in lines[-1]
