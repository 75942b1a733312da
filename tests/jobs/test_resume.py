"""What both jobs promise: however a run ends, the next one leaves what an unbroken run would have."""

import json
import resource
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest

from sennit.jobs.run import LocalEngine
from sennit.jobs.worker import locate
from sennit.machine import available_isas, isa
from tests.jobs.commands import (
    command,
    contents,
    count_rows,
    finish,
    mixed_rows,
    start,
    wait_for_rows,
    write_rows,
)
from tests.support.checkpoints import checkpoint, copy_checkpoint, edit_json, edit_weights


@pytest.fixture(params=["extract", "batch"])
def job(request):
    return request.param


@pytest.fixture
def source(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", mixed_rows(12))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def manifest_of(out):
    return out / "sennit-manifest.json" if out.is_dir() else out.with_name("out.manifest.json")


def forget_some(out):
    if out.is_dir():
        for path in out.glob("hs_1*"):
            path.unlink()
    else:
        out.write_bytes(b"".join(out.read_bytes().splitlines(keepends=True)[::2]))


def test_runs_that_are_killed_leave_what_one_run_would(sennit, job, tmp_path, out):
    source = write_rows(tmp_path / "rows.jsonl", mixed_rows(400))
    assert sennit(*command(job, source, tmp_path / "unbroken"))[0] == 0
    for ending in (signal.SIGKILL, signal.SIGTERM):
        with start(command(job, source, out, "--max-num-seqs", 4)) as process:
            wait_for_rows(process, out, count_rows(out) + 10)
            process.send_signal(ending)
    num_kept = count_rows(out)
    status, lines = sennit(*command(job, source, out))
    assert status == 0 and 20 <= num_kept < 400 and "kept from an earlier run" in lines[-1]
    assert contents(out) == contents(tmp_path / "unbroken")


def test_a_run_that_ran_out_of_space_resumes(sennit, job, tmp_path, out):
    source = write_rows(tmp_path / "rows.jsonl", [{"text": "a", "max_tokens": 1}] * 4 + mixed_rows(20))
    sennit(*command(job, source, tmp_path / "unbroken"))

    def limit_files():  # a write then stops part-way, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    status, [line] = finish(start(command(job, source, out, "--max-num-seqs", 1), preexec_fn=limit_files))
    assert status == 1 and "can't write" in line and "free space" in line and 0 < count_rows(out) < 24
    assert sennit(*command(job, source, out))[0] == 0
    assert contents(out) == contents(tmp_path / "unbroken")


def test_records_are_mended_wherever_they_were_cut(sennit, source, out):
    sennit(*command("batch", source, out))
    whole = out.read_bytes()
    first = whole.index(b"\n")
    for end, num_kept in [(1, 0), (first, 1), (first + 1, 1), (first + 20, 1), (len(whole) - 2, 11)]:
        out.write_bytes(whole[:end])
        status, lines = sennit(*command("batch", source, out))
        assert status == 0 and out.read_bytes() == whole
        assert (f"; {num_kept} kept" in lines[-1]) == (num_kept > 0)


@pytest.mark.parametrize(
    "line", [b"my note\n", b'{"row": 0, "error": null}\n', b'{"row": 99, "error": null}\n']
)
def test_a_foreign_line_among_the_records_is_left_to_the_user(sennit, source, out, line):
    sennit(*command("batch", source, out))
    out.write_bytes(edited := out.read_bytes() + line)
    status, [message] = sennit(*command("batch", source, out))
    assert status == 1 and "line 13" in message and out.read_bytes() == edited


def test_a_finished_row_is_not_written_again(sennit, job, source, out):
    sennit(*command(job, source, out))
    forget_some(out)
    path = out / "hs_0.safetensors" if out.is_dir() else out
    path.write_bytes(path.read_bytes().replace(b"model", b"MODEL", 1))
    assert sennit(*command(job, source, out))[0] == 0
    assert count_rows(out) == 12 and b"MODEL" in path.read_bytes()


def test_other_settings_are_refused(sennit, job, source, out, tmp_path, monkeypatch):
    sennit(*command(job, source, out))
    forget_some(out)
    before, retrained = contents(out), copy_checkpoint(tmp_path / "retrained")
    edit_weights(retrained, lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] + 1})
    own = ("layers", "--layers", 1) if job == "extract" else ("seed unset, not 1", "--seed", 1)
    changes = {
        own[0]: command(job, source, out, *own[1:]),
        "dtype": command(job, source, out, "--dtype", "bfloat16"),
        "another model": command(job, source, out, model=retrained),
        "another input": command(job, write_rows(tmp_path / "other.jsonl", mixed_rows(12, 9)), out),
    }
    for cause, arguments in changes.items():
        status, [line] = sennit(*arguments)
        assert status == 1 and cause in line and contents(out) == before


def test_a_job_may_resume_with_other_resources_and_moved_files(sennit, job, source, out, tmp_path):
    sennit(*command(job, source, out))
    whole = contents(out)
    forget_some(out)
    (moved := tmp_path / "moved.jsonl").write_text(source.read_text(), "utf-16", newline="\r\n")
    flags = ("--threads", 2, "--cache-memory", "64MiB", "--max-num-batched-tokens", 7)
    assert sennit(*command(job, moved, out, *flags, model=copy_checkpoint(tmp_path / "model")))[0] == 0
    assert contents(out) == whole


@pytest.mark.skipif(len(available_isas()) < 2, reason="needs two instruction sets")
def test_a_relative_model_is_found_from_a_workers_own_folder(sennit, job, source, out, tmp_path, monkeypatch):
    def start_elsewhere(*arguments, start_here=LocalEngine.start):
        monkeypatch.chdir(tmp_path.parent)
        return start_here(*arguments)

    copy_checkpoint(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(LocalEngine, "start", start_elsewhere)
    assert sennit(*command(job, source, out, model="./tiny"))[0] == 0
    assert json.loads(manifest_of(out).read_text())["model_name"] == "./tiny"


def test_a_model_of_one_file_is_known_by_its_contents(sennit, job, source, out, tmp_path, monkeypatch):
    from tests.gguf.files import write

    write(tmp_path / "a.gguf")
    monkeypatch.chdir(tmp_path)
    assert locate("a.gguf") == str(tmp_path / "a.gguf")
    assert sennit(*command(job, source, out, model="a.gguf"))[0] == 0
    whole = contents(out)
    forget_some(out)
    other = write(tmp_path / "b.gguf", keys={"attention.layer_norm_rms_epsilon": 1e-3})
    assert "another model" in sennit(*command(job, source, out, model=other))[1][0]
    renamed = (tmp_path / "a.gguf").rename(tmp_path / "renamed")
    assert sennit(*command(job, source, out, model=renamed))[0] == 0 and contents(out) == whole


def test_the_digest_is_of_the_revision_that_runs(sennit, job, source, out, monkeypatch):
    revisions = []

    def fetch(name, revision, **_):
        revisions.append(revision)
        return Path(checkpoint("llama"))

    monkeypatch.setattr("sennit.checkpoint.hub.fetch", fetch)
    flags = ("--revision", "v2", "--cache-memory", "64MiB")
    assert sennit(*command(job, source, out, *flags, model="owner/model"))[0] == 0
    assert len(revisions) > 1 and set(revisions) == {"v2"}


def test_a_job_keeps_its_instruction_set(sennit, job, source, out, monkeypatch):
    monkeypatch.setenv("SENNIT_ISA", "portable")
    sennit(*command(job, source, out))
    whole = contents(out)
    forget_some(out)
    monkeypatch.delenv("SENNIT_ISA")
    assert isa() != "portable" and sennit(*command(job, source, out))[0] == 0
    assert contents(out) == whole
    monkeypatch.setenv("SENNIT_ISA", isa())
    assert 'isa "portable", not' in sennit(*command(job, source, out))[1][0]
    monkeypatch.delenv("SENNIT_ISA")
    settings = json.loads(manifest_of(out).read_text())["settings"]
    edit_json(manifest_of(out), settings=settings | {"isa": "future"})
    assert "pinned to the instruction set future" in sennit(*command(job, source, out))[1][0]


def test_rows_without_a_known_manifest_are_left_alone(sennit, job, source, out):
    sennit(*command(job, source, out))
    edit_json(manifest_of(out), version=2)
    assert "format version 2" in sennit(*command(job, source, out))[1][0]
    manifest_of(out).unlink()
    before = contents(out)
    status, [line] = sennit(*command(job, source, out))
    assert status == 1 and "no readable manifest" in line and contents(out) == before
    assert not manifest_of(out).exists()


def test_the_input_is_never_taken_for_the_output(sennit, source):
    before = source.read_bytes()
    assert sennit(*command("batch", source, source))[0] == 1 and source.read_bytes() == before


def test_deleting_the_output_starts_a_new_job(sennit, job, source, out):
    sennit(*command(job, source, out))
    shutil.rmtree(out) if out.is_dir() else out.unlink()
    assert sennit(*command(job, source, out, "--dtype", "bfloat16"))[0] == 0 and count_rows(out) == 12


def test_a_second_run_on_one_output_is_refused(sennit, job, tmp_path, out):
    source = write_rows(tmp_path / "rows.jsonl", mixed_rows(400))
    with start(command(job, source, out, "--max-num-seqs", 1)) as process:
        try:
            wait_for_rows(process, out, 1)
            process.send_signal(signal.SIGSTOP)
            status, [line] = sennit(*command(job, source, out))
        finally:
            process.kill()
    assert status == 1 and "another run is writing" in line


def test_an_output_that_cannot_be_written_is_reported_before_the_model_loads(sennit, job, source, tmp_path):
    model = copy_checkpoint(tmp_path / "model")
    (model / "model.safetensors").unlink()
    status, [line] = sennit(*command(job, source, source / "out", model=model))
    assert status == 1 and "can't write to" in line


def test_a_cluster_that_cannot_be_used_is_reported_at_the_start(sennit, job, source, out, monkeypatch):
    monkeypatch.setattr("sennit.jobs.connection.need_extra", lambda *_: None)
    with socket.socket() as closed:  # bound and not listening, so nobody else has the port
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        status, [line] = sennit(*command(job, source, out, "--ray", address))
    assert status == 1 and f"can't reach a Ray cluster at {address}" in line
    assert "HOST:PORT" in sennit(*command(job, source, out, "--ray", "head"))[1][0]
    assert "needs a cluster" in sennit(*command(job, source, out, "--ray-actors", 2))[1][0]
    monkeypatch.undo()
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "pip install 'sennit[ray]'" in sennit(*command(job, source, out, "--ray", "local"))[1][0]
    assert not out.exists()
