"""The files that SafetensorsConnector writes, read back by the safetensors library."""

import errno
import fcntl
import json
import resource
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from sennit import GenerationError, HiddenStatesParams, SamplingParams
from sennit.extract import RowsHeader, SafetensorsConnector, StorageError
from tests.support.errors import refused
from tests.support.logprobs import random_tokens

KILLED_WHILE_WRITING = """
import os, signal, sys
import numpy as np
from sennit.extract import RowsHeader, SafetensorsConnector

connector = SafetensorsConnector(sys.argv[1], model="tiny", name=lambda header: "row")
writer = connector.open(RowsHeader("0", 0, (1,), 7, "float32", 5000))
writer.write(np.ones((5000, 1, 7), np.float32))
os.kill(os.getpid(), signal.SIGKILL)
"""


def named(folder, **options):
    return SafetensorsConnector(folder, model="tiny", name=lambda header: "row", **options)


def header(dtype="float32", hidden_size=7):
    return RowsHeader("0", 0, (1,), hidden_size, dtype, 3)


def write(connector, value=0.5, dtype="float32"):
    writer = connector.open(header(dtype))
    writer.write(np.full((3, 1, 7), value, np.float32))
    return writer.finish([4, 5, 6])


def read(path):
    with safe_open(path, "pt") as file:
        assert sorted(file.keys()) == ["hidden_states", "token_ids"]
        return file.get_tensor("hidden_states"), file.get_tensor("token_ids"), file.metadata()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_file_holds_the_models_dtype_and_ascending_layers(dtype, open_llm, tmp_path):
    import torch

    llm, tokens = open_llm(dtype=dtype, max_num_batched_tokens=16), random_tokens(50)
    connector = SafetensorsConnector(tmp_path / "new" / "folder", model="tïny", metadata={"split": "train"})
    [path] = llm.hidden_states([tokens], ["norm", -1, 0, 2], connector=connector)
    rows, token_ids, metadata = read(path)
    expected = torch.from_numpy(llm.hidden_states([tokens], [0, 2, "norm"])[0]).to(getattr(torch, dtype))
    torch.testing.assert_close(rows, expected, rtol=0, atol=0)
    assert token_ids.dtype == torch.int64 and token_ids.tolist() == tokens
    assert json.loads(metadata.pop("layer_ids")) == [0, 2, "norm"]
    assert metadata == {"model": "tïny", "format_version": "1", "split": "train"}
    assert list(path.parent.iterdir()) == [path] and path.suffix == ".safetensors"


def test_each_sample_gets_a_file_with_its_generated_tokens(llm, tmp_path):
    wanted = HiddenStatesParams(include_output_tokens=True, connector=SafetensorsConnector(tmp_path, "tiny"))
    params = SamplingParams(n=3, max_tokens=12, seed=0, ignore_eos=True, hidden_states=wanted)
    for sample in llm.generate([[5, 6]], params)[0].outputs:
        rows, token_ids, _ = read(sample.hidden_states)
        assert token_ids.tolist() == [5, 6, *sample.token_ids[:-1]]
        np.testing.assert_array_equal(rows, llm.hidden_states([token_ids.tolist()])[0])
    assert len(contents(tmp_path)) == 3


def test_the_bytes_do_not_depend_on_chunks_or_on_the_order_of_options(open_llm, tmp_path):
    files = []
    for step_tokens, layers, keys in [(512, [1, 2], "ab"), (7, [-1, 1], "ba")]:
        connector = SafetensorsConnector(tmp_path, "tiny", metadata=dict.fromkeys(keys, "x"))
        llm = open_llm(max_num_batched_tokens=step_tokens)
        files += llm.hidden_states([random_tokens(40)], layers, connector=connector)
    assert files[0] != files[1] and files[0].read_bytes() == files[1].read_bytes()


def test_float16_is_written_unless_it_overflows(tmp_path):
    rows, token_ids, _ = read(write(named(tmp_path), 0.1, "float16"))  # 42 bytes, so the ids aren't aligned
    np.testing.assert_array_equal(rows.numpy(), np.full((3, 1, 7), 0.1, np.float16), strict=True)
    assert token_ids.tolist() == [4, 5, 6]
    writer = named(tmp_path).open(header("float16"))
    with pytest.raises(GenerationError, match="reaches 70000, which float16 can't hold"):
        writer.write(np.full((1, 1, 7), -7e4, np.float32))
    writer.abort()


def test_the_path_is_absolute_and_its_lock_is_free(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert write(named("out", lock_files=True)) == tmp_path / "out" / "row.safetensors"
    assert sorted(contents(tmp_path / "out")) == ["row.safetensors", "row.safetensors.lock"]
    with Path("out/row.safetensors.lock").open("r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert lock.read() == b""


def test_rows_stream_to_disk_and_the_file_appears_last(tmp_path):
    writer, rows = named(tmp_path).open(header("bfloat16", 1024)), np.ones((64, 1, 1024), np.float32)
    tracemalloc.start()
    for _ in range(100):
        writer.write(rows)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    [partial] = tmp_path.iterdir()
    assert peak < 2 * rows.nbytes and partial.stat().st_size > 99 * rows.nbytes / 2
    assert not list(tmp_path.glob("*.safetensors"))
    assert read(writer.finish([1] * 6400))[0].shape == (6400, 1, 1024)


def test_an_abort_leaves_the_earlier_file(tmp_path):
    write(named(tmp_path, lock_files=True))
    before = contents(tmp_path)
    writer = named(tmp_path, lock_files=True).open(header())
    writer.write(np.zeros((1, 1, 7), np.float32))
    writer.abort()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("room", [0, 20_000, -1], ids=["none", "for some rows", "for all but a byte"])
def test_a_full_disk_fails_the_request_and_leaves_nothing(room, open_llm, tmp_path):
    llm, tokens = open_llm(max_num_batched_tokens=16), random_tokens(150)
    [whole] = llm.hidden_states([tokens], connector=named(tmp_path / "roomy", lock_files=True))
    connector, limits = named(tmp_path / "full", lock_files=True), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room % whole.stat().st_size, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"can't write .*row\.safetensors: .*free space") as caught:
            llm.hidden_states([tokens], connector=connector)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG and not contents(tmp_path / "full")
    llm.hidden_states([tokens], connector=connector)
    assert contents(tmp_path / "full") == contents(tmp_path / "roomy")


def test_a_rerun_after_a_kill_gives_the_files_of_an_unbroken_run(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path / "killed"])
    assert killed.returncode == -signal.SIGKILL
    assert list(contents(tmp_path / "killed")) == [".row.safetensors.partial"]
    for name in ("killed", "unbroken"):
        write(named(tmp_path / name))
    assert contents(tmp_path / "killed") == contents(tmp_path / "unbroken")


def test_a_second_writer_of_one_name_fails_and_spoils_nothing(tmp_path):
    first = named(tmp_path).open(header(hidden_size=4096))
    first.write(np.ones((3, 1, 4096), np.float32))
    with pytest.raises(StorageError, match="another writer has it open"):
        write(named(tmp_path))
    assert read(first.finish([1, 2, 3]))[0].all()


@pytest.mark.parametrize("stem", ["", "a/b", "a\0", 7, None])
def test_a_name_that_is_no_file_stem_is_refused(stem, llm, tmp_path):
    with refused("expected a file stem"):
        llm.hidden_states([[1]], connector=SafetensorsConnector(tmp_path, "tiny", name=lambda header: stem))
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"directory": ""},
        {"directory": "a\0b"},
        {"model": None},
        {"name": "row"},
        {"lock_files": "yes"},
        {"metadata": {"rows": 3}},
        {"metadata": {"model": "other"}},
    ],
)
def test_bad_options_are_refused_by_name(options, tmp_path):
    with refused(f"^{next(iter(options))} is "):
        SafetensorsConnector(**{"directory": tmp_path / "out", "model": "tiny", **options})
    assert not contents(tmp_path)


def test_a_folder_that_cannot_be_made_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with refused("expected a writable folder"):
        SafetensorsConnector(tmp_path / "file", "tiny")


def test_a_model_path_that_is_not_utf_8_still_gives_a_readable_file(llm, tmp_path):
    [path] = llm.hidden_states([[5]], connector=SafetensorsConnector(tmp_path, "caf\udce9-é"))
    with safe_open(path, "np") as file:
        assert file.metadata()["model"] == r"caf\udce9-é"
