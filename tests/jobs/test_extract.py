import random
import re
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from sennit.engine.taps import MAX_BACKLOG_BYTES
from tests.jobs.commands import command, contents, count_rows, records, start, user, write_rows
from tests.support.checkpoints import checkpoint, copy_checkpoint, edit_weights


@pytest.mark.parametrize("model", ["llama", "qwen3_5"])
def test_each_row_gets_a_file_with_its_hidden_states(sennit, open_llm, tmp_path, model):
    llm, chat = open_llm(model), [user("Hi"), {"role": "assistant", "content": "Hello"}]
    rows = [{"text": "Paris"}, "", {"messages": chat}, {"input_ids": [5, 6.0, 7], "text": "not this"}]
    source, out = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "new" / "states"
    status, _ = sennit(*command("extract", source, out, "--layers", "-1, 1", model=checkpoint(model)))
    assert status == 0
    tokenizer = llm.get_tokenizer()
    chat_ids = tokenizer.encode_chat(chat, add_generation_prompt=False).token_ids
    for index, token_ids in enumerate([tokenizer.encode("Paris"), chat_ids, [5, 6, 7]]):
        saved = load_file(out / f"hs_{index}.safetensors")
        assert saved["token_ids"].tolist() == token_ids
        np.testing.assert_array_equal(saved["hidden_states"], llm.hidden_states([token_ids], [1, -1])[0])


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_pooled_states_are_those_of_the_python_call(sennit, llm, tmp_path, pooling):
    (source := tmp_path / "rows.csv").write_text("review,text\nA rather long review,no\n")
    arguments = command("extract", source, tmp_path / "out", "--prompt-column", "review", "--layers", "-1,1")
    assert sennit(*arguments, "--pooling", pooling, "--max-num-batched-tokens", 7)[0] == 0
    with safe_open(tmp_path / "out" / "hs_0.safetensors", "numpy") as file:
        assert (file.metadata()["pooling"], file.metadata()["format_version"]) == (pooling, "2")
        assert file.get_tensor("token_ids").tolist() == llm.get_tokenizer().encode("A rather long review")
        [expected] = llm.hidden_states(["A rather long review"], [1, -1], pooling=pooling)
        np.testing.assert_array_equal(file.get_tensor("hidden_states"), expected, strict=True)
    assert f'begun with pooling "{pooling}", not unset' in sennit(*arguments)[1][0]


def test_a_row_with_nan_states_fails_alone(sennit, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][9, 3] = float("nan")
        return tensors

    edit_weights(model := copy_checkpoint(tmp_path / "model"), spoil)
    rows = [{"input_ids": ids, "max_tokens": 0, "hidden_states": {"layers": [1]}} for ids in ([5, 9], [5, 6])]
    source = write_rows(tmp_path / "rows.jsonl", rows)
    for job, out, flags in [
        ("extract", "a", ()),
        ("extract", "b", ("--pooling", "mean")),
        ("batch", "c", ()),
    ]:
        status, [line, _] = sennit(*command(job, source, tmp_path / out, *flags, model=model))
        assert status == 3 and "line 1: " in line and "NaN" in line
    for out in "ab":
        assert sorted(contents(tmp_path / out)) == ["hs_1.safetensors", "sennit-manifest.json"]
    assert [record["error"] is None for record in records(tmp_path / "c")] == [False, True]


def test_bad_rows_are_reported_by_line_while_the_rest_go_on(sennit, tmp_path):
    rows = [
        {"text": "a"},
        "",
        "{",
        {"text": "x" * 70},
        {"input_ids": [10**6]},
        {"text": 7},
        {},
        {"text": "b"},
    ]
    source, out = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out"
    for _ in range(2):
        status, lines = sennit(*command("extract", source, out, "--max-model-len", 64))
        causes = [
            "3: it is not JSON",
            "4: the prompt has 71",
            "5: the prompt has token",
            "6: text",
            "7: it has no",
        ]
        assert [f"line {cause}" in line for cause, line in zip(causes, lines[:-1], strict=True)] == [True] * 5
        assert status == 3 and "2 of 7 rows done" in lines[-1]
        assert sorted(path.name for path in out.glob("hs_*")) == ["hs_0.safetensors", "hs_6.safetensors"]


@pytest.mark.parametrize(("layers", "cause"), [("1,99", "expected 0 to"), ("1;2", "2,15,-1"), ("", "layers")])
def test_bad_layers_are_refused_before_anything_is_written(sennit, tmp_path, layers, cause):
    source, out = write_rows(tmp_path / "rows.txt", ["a"]), tmp_path / "out"
    status, [line] = sennit(*command("extract", source, out, "--layers", layers))
    assert status == 1 and cause in line
    assert not list(out.glob("*"))


def test_a_file_that_was_cut_short_is_written_again(sennit, tmp_path):
    source, out = write_rows(tmp_path / "rows.txt", "abcd"), tmp_path / "out"
    sennit(*command("extract", source, out))
    whole = contents(out)
    for index, end in enumerate([0, 20, -1]):
        (path := out / f"hs_{index}.safetensors").write_bytes(whole[path.name][:end])
    status, [line] = sennit(*command("extract", source, out))
    assert status == 0 and "; 1 kept" in line and contents(out) == whole


@pytest.mark.slow
def test_memory_is_flat_over_ten_thousand_rows(tmp_path):
    rng = random.Random(0)
    rows = ({"input_ids": rng.choices(range(256), k=200)} for _ in range(10_000))
    source, out = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out"
    with start(command("extract", source, out)) as process:

        def kib_at(row, field="VmRSS"):
            while not (out / f"hs_{row}.safetensors").exists():
                assert process.poll() is None
                time.sleep(0.02)
            return int(re.search(field + r":\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])

        # A slow disk lets the writer's backlog come and go, but a leak would raise the least too.
        early, late = (min(map(kib_at, range(first, first + 2_000, 100))) for first in (2_000, 7_800))
        peak = kib_at(9_800, "VmHWM")
        assert process.wait() == 0
    print(f"least memory: {early} KiB from row 2,000, and {late} KiB from row 7,800")
    assert count_rows(out) == 10_000
    assert late < 1.05 * early
    assert peak < 1.05 * early + MAX_BACKLOG_BYTES / 1024
