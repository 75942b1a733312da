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
from sennit import SamplingParams
from sennit.load import drafter as loading
from tests.support.checkpoints import random_model, save
from tests.support.drafters import Watch
from tests.support.logprobs import random_tokens

pytestmark = pytest.mark.slow

REQUIREMENTS = ["speculators==0.9.0", "torch==2.13.0"]
READER = Path(__file__).with_name("speculators_reader.py")
HEAD = Path(__file__).with_name("speculators_head.py")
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


def test_the_example_trains_a_draft_that_sennit_runs(peer, model, extracted, open_llm, tmp_path):
    output = run(peer, EXAMPLE, extracted, "--steps", 12, "--out", tmp_path)
    before, after = map(float, re.findall(r"held-out loss \w+: (\S+)", output))
    assert after < before and (tmp_path / "model.safetensors").is_file()
    llm = Watch(open_llm(model, draft_model=tmp_path)).llm
    llm.generate([ROWS[0]], SamplingParams(ignore_eos=True))
    assert llm.stats().num_drafted_tokens


@pytest.mark.parametrize(
    "settings",
    [
        {
            "type": "llama",
            "num_layers": 1,
            "draft_vocab_size": 97,
            "norm_before_fc": True,
            "norm_output": True,
        },
        {
            "type": "qwen3",
            "num_layers": 2,
            "draft_vocab_size": 301,
            "fc_norm": True,
            "norm_before_residual": False,
        },
    ],
    ids=lambda settings: settings["type"],
)
def test_its_head_gives_the_same_logits_in_sennit(settings, peer, model, open_llm, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "QUANTIZATION", None)
    plain, params = open_llm(model, speculation=False), SamplingParams(max_tokens=30, seed=0, ignore_eos=True)
    expected = plain.generate([ROWS[0]], params)
    text = ROWS[0] + expected[0].outputs[0].token_ids
    np.savez(tmp_path / "given.npz", token_ids=text, states=plain.hidden_states([text], [2, 4, 5])[0])
    settings = {"norm_before_residual": True, "target_layer_ids": [2, 4, 5]} | settings
    run(peer, HEAD, model, tmp_path / "head", tmp_path / "given.npz", json.dumps(settings))
    theirs = np.load(tmp_path / "head" / "expected.npz")

    watch = Watch(open_llm(model, draft_model=tmp_path / "head"), expected)
    watch.llm.generate([ROWS[0]], params)
    # speculators feeds back only true tokens, so guesses that follow a wrong one have no counterpart.
    shared = {
        key: row for key, row in watch.logits.items() if text[: len(key[0] + key[1])] == [*key[0], *key[1]]
    }
    assert watch.accepted_lengths == {0, 1, 2, 3} and {len(draft) for _, draft in shared} == {0, 1, 2}
    for (tokens, draft), logits in shared.items():
        np.testing.assert_allclose(logits, theirs["logits"][len(draft), len(tokens) - 2], atol=1e-3)
    assert {guess.token for guess in watch.guesses.values()} <= set(theirs["token_ids"].tolist())
