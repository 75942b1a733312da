"""Exit status 0 means that the output holds every row of the input, whatever happens to either on the way."""

import json

import pytest

from sennit.jobs.run import LocalEngine
from tests.jobs.commands import command, contents, write_rows

# Longer than a reader's buffers, so that the last rows are read after the change.
ROWS = [{"text": f"old {index}", "max_tokens": 1, "pad": "x" * 30_000} for index in range(8)]


@pytest.fixture
def run(sennit, tmp_path, monkeypatch):
    """Runs a job, in which `change` happens once `after` rows are stored."""

    def run(job, out, change=None, after=1):
        def run_and_change(*arguments, run_rows=LocalEngine.run):
            for count, outcome in enumerate(run_rows(*arguments), 1):
                yield outcome
                if count == after and change is not None:
                    change()

        with monkeypatch.context() as patch:
            patch.setattr(LocalEngine, "run", run_and_change)
            return sennit(*command(job, tmp_path / "rows.jsonl", tmp_path / out, "--max-num-seqs", 1))

    write_rows(tmp_path / "rows.jsonl", ROWS)
    return run


@pytest.mark.parametrize(
    ("job", "out", "rows", "after"),
    [
        ("batch", "out", [row | {"text": row["text"].replace("old", "new")} for row in ROWS], 1),
        ("extract", "out", [*ROWS[:-1], ROWS[0]], 1),
        ("batch", "out", ROWS[:6], 1),
        ("batch", "out", ROWS * 2, 1),
        ("batch", "out.csv", ROWS[::-1], 8),
    ],
    ids=["rewritten", "last row", "shortened", "lengthened", "before the table is made"],
)
def test_no_row_of_a_changed_input_is_stored(run, tmp_path, job, out, rows, after):
    status, lines = run(job, out, lambda: write_rows(tmp_path / "rows.jsonl", rows), after)
    assert status == 1 and "rows.jsonl changed while the job ran" in lines[-1]
    write_rows(tmp_path / "rows.jsonl", ROWS)
    assert run(job, out)[0] == run(job, f"clean-{out}")[0] == 0
    assert contents(tmp_path / out) == contents(tmp_path / f"clean-{out}")


CHANGES = {
    "removed": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "edited": lambda path: path.write_bytes(path.read_bytes().replace(b'"row": 0', b'"row": 7')),
    "appended": lambda path: path.write_bytes(path.read_bytes() + b"note\n"),
}


@pytest.mark.parametrize("after", [3, 8])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_records_are_not_reported_as_done(run, tmp_path, change, after):
    status, lines = run("batch", "out", lambda: CHANGES[change](tmp_path / "out"), after)
    assert status == 1 and "out was changed or removed while the job ran" in lines[-1]
    if change in ("removed", "cut"):
        assert run("batch", "out")[0] == run("batch", "clean")[0] == 0
        assert contents(tmp_path / "out") == contents(tmp_path / "clean")


@pytest.mark.parametrize("change", ["removed", "cut"])
def test_a_lost_file_of_states_is_not_reported_as_done(run, tmp_path, change):
    status, lines = run("extract", "out", lambda: CHANGES[change](tmp_path / "out/hs_0.safetensors"), 4)
    assert status == 1 and "hs_0.safetensors was changed or removed" in lines[-1]
    status, [summary] = run("extract", "out")
    assert status == 0 and "7 kept" in summary


def test_a_removed_manifest_is_written_again_and_a_replaced_one_is_reported(run, tmp_path):
    manifest = tmp_path / "a.manifest.json"
    assert run("batch", "a", manifest.unlink)[0] == 0 and "8 kept" in run("batch", "a")[1][0]
    other = json.dumps(json.loads(manifest.read_text()) | {"model_name": "other"})
    status, [line] = run("batch", "b", lambda: (tmp_path / "b.manifest.json").write_text(other))
    assert status == 1 and "b.manifest.json was changed" in line
