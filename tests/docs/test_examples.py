"""Runs each page's examples in order, in one empty folder, as a reader would."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from sennit import LLM
from sennit.checkpoint import Checkpoint
from tests.docs.manual import PAGES, examples
from tests.support.checkpoints import AGENT_MODEL, TRAINED_MODEL, checkpoint
from tests.support.serving import serving

PRINTED_URL = "http://127.0.0.1:8000"
READERS_FILE = "SmolLM2-1.7B-Instruct-Q4_K_M.gguf"  # tests/packaging/installed.py chats from a real one
# Quantizing, training and timing take too long on the trained model.
TINY = re.compile(r"quantiz|GRPOTrainer|sennit bench")
SLOW = re.compile(
    r"--ray local|import ray|GRPOTrainer|smollm\b|sennit bench|1\.7B|import (agents|anthropic)|pydantic_ai"
)
NOT_RUN = re.compile(
    r"""\bpip\ |\ -m\ venv\ |^make\       # they install or build: see `make test-package`
    | speculators/bin|prose-(states|draft) # an environment of its own: see tests/extract/test_speculators.py
    | ^docker\ |^sudo\                    # likewise they deploy: see tests/packaging/deployed.py
    | --ray\ HEAD|^serve\ run             # the reader's cluster: see tests/jobs/test_ray.py
    | -m\ benchmarks\.|examples/grpo\.py  # minutes long
    """,
    re.VERBOSE,
)
# Left to itself, Ray would start a cluster that listens to the network and reports its use.
PRIVATE_CLUSTER = (
    "from sennit.jobs import connection\n"
    "connection.prepare('local')\n"
    "import ray\n"
    "with connection.without_dashboard():\n"
    "    ray.init('local', num_cpus=3, include_dashboard=False)\n"
)


def runnable(page):
    return [example for example in examples(page) if example.is_python or not NOT_RUN.search(example.code)]


def selections():
    for page in PAGES:
        every = runnable(page)
        if quick := [example for example in every if not SLOW.search(example.code)]:
            yield pytest.param(quick, id=page)
        if quick != every:
            yield pytest.param(every, id=f"{page}-whole", marks=pytest.mark.slow)


class Reader:
    def __init__(self, stack):
        self._stack = stack
        self._names = {"__name__": "example"}
        self._url = None
        stack.callback(self._close_engines)

    def follow(self, example):
        model = checkpoint() if TINY.search(example.code) else Checkpoint.open(TRAINED_MODEL).folder
        code = example.code.replace(AGENT_MODEL, TRAINED_MODEL).replace(TRAINED_MODEL, str(model))
        code = code.replace(READERS_FILE, str(model))
        if not example.is_python:
            self._command(code)
        elif "import ray" in code:
            subprocess.run([sys.executable, "-c", PRIVATE_CLUSTER + code], check=True)
        else:
            if PRINTED_URL in code:
                assert self._url, "the page has not started a server"
                code = code.replace(PRINTED_URL, self._url.removesuffix("/v1"))
            exec(code, self._names)

    def _command(self, code):
        if code.startswith("sennit serve"):
            self._url = self._stack.enter_context(serving(shlex.split(code, comments=True)))
        else:
            subprocess.run(code, shell=True, check=True, stdin=subprocess.DEVNULL)

    def _close_engines(self):
        for value in self._names.values():
            if isinstance(value, LLM):
                value.close()


@pytest.mark.parametrize("selection", list(selections()))
def test_the_examples_run(selection, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    with contextlib.ExitStack() as stack:
        reader = Reader(stack)
        for example in selection:
            reader.follow(example)
