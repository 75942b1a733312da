"""What the release stored opens whole. It wrote everything in release/, on the portable instruction set.

Its jobs are `batch model rows.jsonl --max-tokens 6` and `extract model rows.jsonl --layers 0,-1`. Each ran to
its end, into finished/, and unfinished/ has the same outputs without rows 2, 4 and 5.
"""

import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from sennit.extract import SafetensorsConnector
from sennit.fingerprint import build_fingerprint
from tests.jobs.commands import contents, finish, records, start
from tests.support.checkpoints import edit_json
from tests.support.logprobs import score

RELEASE = Path(__file__).parent / "release"
TOKENS = list(range(40, 50))
KEPT_ROWS, NEW_ROWS = (0, 1, 3), [[2, 2], [4, 5]]


@pytest.fixture(autouse=True)
def portable(monkeypatch):
    monkeypatch.setenv("SENNIT_ISA", "portable")


@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_a_quantized_folder_gives_the_logprobs_that_it_gave(quantization, open_llm):
    llm = open_llm(RELEASE / quantization)
    assert llm.quantization == quantization
    expected = np.load(RELEASE / f"{quantization}.npy")
    # Activations are rounded too, so a last bit may tip one the other way.
    np.testing.assert_allclose(score(llm, TOKENS), expected, rtol=0, atol=0.05)
    assert np.median(np.abs(score(llm, TOKENS) - expected)) < 0.005


def test_a_hidden_state_file_is_what_is_written_today(open_llm, tmp_path):
    old = RELEASE / "finished" / "states" / "hs_0.safetensors"
    tensors = load_file(old)
    connector = SafetensorsConnector(tmp_path, "model")
    [new] = open_llm(RELEASE / "model").hidden_states(
        [tensors["token_ids"].tolist()], [0, -1], connector=connector
    )
    with safe_open(old, "numpy") as before, safe_open(new, "numpy") as now:
        assert before.metadata() == now.metadata()
    for name, tensor in load_file(new).items():
        assert tensor.dtype == tensors[name].dtype
        np.testing.assert_allclose(tensor.astype(np.float32), tensors[name].astype(np.float32), rtol=0.01)


def resume(job, out):
    flags = ["--max-tokens", 6] if job == "batch" else ["--layers", "0,-1"]
    return finish(
        start([job, RELEASE / "model", RELEASE / "rows.jsonl", "--out", out, "--threads", 1, *flags])
    )


def assert_resumes_and_says_so(job, out, manifest):
    before = json.loads(manifest.read_text())
    status, [warning, summary] = resume(job, out)
    assert status == 0 and "6 of 6 rows done" in summary and "3 kept" in summary
    assert "another build" in warning and "from row 2 on" in warning
    after = json.loads(manifest.read_text())
    [build] = after.pop("later_builds")
    assert after == before
    assert (build["fingerprint"], build["first_row"], build["rows"]) == (build_fingerprint(), 2, NEW_ROWS)


def assert_same_or_null(now, released):
    """Every released field has its value, and a later one is null."""
    if isinstance(released, dict):
        for key in now.keys() | released.keys():
            assert_same_or_null(now[key], released.get(key))
    elif isinstance(released, list):
        for pair in zip(now, released, strict=True):
            assert_same_or_null(*pair)
    else:
        assert now == released


def test_an_unfinished_batch_resumes_with_its_rows_kept(tmp_path):
    out = shutil.copytree(RELEASE / "unfinished", tmp_path / "job") / "replies.jsonl"
    kept = out.read_bytes().splitlines()
    assert_resumes_and_says_so("batch", out, out.with_name("replies.jsonl.manifest.json"))
    assert [out.read_bytes().splitlines()[row] for row in KEPT_ROWS] == kept
    assert_same_or_null(records(out), records(RELEASE / "finished" / "replies.jsonl"))


def test_an_unfinished_extraction_resumes_with_its_rows_kept(tmp_path):
    out = shutil.copytree(RELEASE / "unfinished" / "states", tmp_path / "states")
    kept = {path: (path.stat().st_ino, path.read_bytes()) for path in out.glob("hs_*")}
    assert_resumes_and_says_so("extract", out, out / "sennit-manifest.json")
    assert len(kept) == 3 and kept == {path: (path.stat().st_ino, path.read_bytes()) for path in kept}
    assert contents(out).keys() == contents(RELEASE / "finished" / "states").keys()

    (out / "hs_5.safetensors").unlink()  # the build is recorded now, so a further run has nothing to say
    assert len(resume("extract", out)[1]) == 1


def test_a_build_that_wrote_no_row_is_forgotten_and_the_manifest_keeps_its_mode(tmp_path):
    out = shutil.copytree(RELEASE / "unfinished" / "states", tmp_path / "states")
    manifest = out / "sennit-manifest.json"
    edit_json(manifest, later_builds=[{"fingerprint": "idle", "first_row": 2, "rows": NEW_ROWS}])
    manifest.chmod(0o600)
    assert resume("extract", out)[0] == 0 and manifest.stat().st_mode & 0o777 == 0o600
    assert [build["fingerprint"] for build in json.loads(manifest.read_text())["later_builds"]] == [
        build_fingerprint()
    ]


def test_a_finished_job_is_left_as_it_is(tmp_path):
    out = shutil.copytree(RELEASE / "finished" / "states", tmp_path / "states")
    status, lines = resume("extract", out)
    assert (status, len(lines)) == (0, 1) and contents(out) == contents(RELEASE / "finished" / "states")
