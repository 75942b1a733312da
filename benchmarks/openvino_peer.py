"""The peer: OpenVINO GenAI, in an environment of its own, since its exporter needs an older transformers."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from benchmarks.llama_cpp import CACHE, note, run
from sennit.bench.workloads import Workload

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # for every process that this module starts

VERSION = "2026.4.1"
REQUIREMENTS = [
    f"openvino-genai=={VERSION}",
    "openvino-telemetry>=2026.5.1",  # known to read the variable above
    "optimum-intel==2.2.0",
    "torch==2.13.0",
]
ENVIRONMENT = CACHE / "openvino-env"
WORKER = Path(__file__).with_name("openvino_worker.py")


def interpreter() -> Path:
    """The environment's Python, installed on first use."""
    python, stamp = ENVIRONMENT / "bin" / "python", ENVIRONMENT / "requirements.json"
    if not stamp.is_file() or json.loads(stamp.read_text()) != REQUIREMENTS:
        note(f"Installing OpenVINO GenAI {VERSION} in {ENVIRONMENT}")
        run(sys.executable, "-m", "venv", "--without-pip", ENVIRONMENT)
        pip = [sys.executable, "-m", "pip", "--python", python]
        run(*pip, "install", *REQUIREMENTS)
        # Text models don't need it, and its CUDA build breaks transformers' import beside a CPU-only torch.
        run(*pip, "uninstall", "--yes", "torchvision")
        stamp.write_text(json.dumps(REQUIREMENTS))
    return python


def export(model: str, weight_format: str) -> Path:
    """A hub model in OpenVINO's format, exported on first use."""
    folder = CACHE / "openvino" / f"{model.replace('/', '--')}-{weight_format}"
    if not folder.is_dir():
        exporter = interpreter().with_name("optimum-cli")
        note(f"Exporting {model} for OpenVINO in {weight_format}")
        partial = folder.with_name(f"{folder.name}.partial")
        flags = ["--model", model, "--task", "text-generation-with-past", "--weight-format", weight_format]
        run(exporter, "export", "openvino", *flags, partial)
        partial.rename(folder)
    return folder


@contextmanager
def open_peer(folder: Path, threads: int, step_tokens: int) -> Iterator[Callable[[Workload], float]]:
    """Keeps an export loaded, and gives a function from a workload to its tokens a second."""
    command = [interpreter(), "-P", WORKER, folder, str(threads), str(step_tokens)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def tokens_per_second(workload: Workload) -> float:
            sizes = {key: value for key, value in asdict(workload).items() if key != "name"}
            print(json.dumps(sizes), file=worker.stdin, flush=True)
            if not (answer := worker.stdout.readline()):
                raise SystemExit(f"OpenVINO stopped during {workload.name}; its message is above")
            return workload.num_timed_tokens / float(answer)

        yield tokens_per_second
