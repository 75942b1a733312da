"""The real speculators package as a reader. It pins an older transformers, so it has its own environment."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from benchmarks.llama_cpp import CACHE
from tests.support.checkpoints import random_model, save
from tests.support.logprobs import random_tokens

pytestmark = pytest.mark.slow

REQUIREMENTS = ["speculators==0.9.0", "torch==2.13.0"]
READER = Path(__file__).with_name("speculators_reader.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "train_eagle3.py"
SENNIT = [sys.executable, "-m", "sennit"]
OPTIONS = ["--dtype", "bfloat16", "--threads", "1"]
LAYERS = "2,4,5,8"  # speculators' choice for 8 layers
# Rows that take one step and two, a repeat, and one that extends another.
ROWS = [random_tokens(40), random_tokens(600, seed=1), random_tokens(40), random_tokens(70)]


def run(*command):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def peer():
    """The environment's Python. It is installed on first use, and kept."""
    folder = CACHE / "speculators"
    python, stamp = folder / "bin" / "python", folder / "-".join(REQUIREMENTS)
    if not stamp.exists():
        run(sys.executable, "-m", "venv", folder)
        run(python, "-m", "pip", "install", *REQUIREMENTS)
        # Text needs neither, and beside a CPU build of torch their CUDA builds stop transformers' import.
        run(python, "-m", "pip", "uninstall", "--yes", "torchvision", "torchaudio")
        stamp.touch()
    return python


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(random_model(num_hidden_layers=8), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def dataset(peer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    run(peer, READER, "write", folder, json.dumps(ROWS))
    return folder


@pytest.fixture(scope="module")
def extracted(model, dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extracted")
    run(*SENNIT, "extract", model, dataset, "--layers", LAYERS, "--out", folder, *OPTIONS)
    return folder


@pytest.fixture
def endpoint(model, tmp_path):
    """A server on loopback that writes to `tmp_path / "served"`."""
    flags = ["--hidden-states-dir", tmp_path / "served", "--hidden-states-layers", LAYERS, *OPTIONS]
    command = [*SENNIT, "serve", model, "--host", "127.0.0.1", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stderr if line.startswith("Serving at")).split()[-1]
        finally:
            server.kill()


def assert_holds_the_rows(result, llm):
    with np.load(result) as samples:
        for sample, rows in zip(
            samples.values(), llm.hidden_states(ROWS, json.loads(f"[{LAYERS}]")), strict=True
        ):
            expected = rows.astype(ml_dtypes.bfloat16).astype(np.float32).reshape(len(rows), -1)
            np.testing.assert_array_equal(sample, expected)


def test_it_reads_the_files_of_sennit_extract(peer, model, dataset, extracted, open_llm, tmp_path):
    run(peer, READER, "read", dataset, extracted, tmp_path / "result.npz")
    assert_holds_the_rows(tmp_path / "result.npz", open_llm(model, dtype="bfloat16"))


def test_it_fetches_from_a_running_server(peer, model, dataset, endpoint, open_llm, tmp_path):
    run(peer, READER, "read", dataset, tmp_path / "no files", tmp_path / "result.npz", endpoint)
    assert_holds_the_rows(tmp_path / "result.npz", open_llm(model, dtype="bfloat16"))
    assert not list((tmp_path / "served").iterdir())  # it deletes each file and its lock


def test_its_generator_collects_the_servers_files(peer, model, dataset, endpoint, open_llm, tmp_path):
    flags = ["--endpoint", endpoint, "--preprocessed-data", dataset, "--output", tmp_path / "collected"]
    run(peer, "-m", "speculators", "generate-offline-data", *flags, "--validate-outputs", "--fail-on-error")
    run(peer, READER, "read", dataset, tmp_path / "collected", tmp_path / "result.npz")
    assert_holds_the_rows(tmp_path / "result.npz", open_llm(model, dtype="bfloat16"))


def test_the_example_trains_a_draft(peer, extracted, tmp_path):
    output = run(peer, EXAMPLE, extracted, "--steps", 12, "--out", tmp_path)
    before, after = map(float, re.findall(r"held-out loss \w+: (\S+)", output))
    assert after < before and (tmp_path / "model.safetensors").is_file()
