"""Compiling without a GPU, and what loading refuses. Triton's mode is fixed at import, hence the processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sennit.backends.cuda.device import Device
from sennit.errors import InvalidArgumentError
from tests.support.checkpoints import checkpoint

ROOT = Path(__file__).parents[2]


def python(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles(capability):
    done = python("-m", "tests.cuda.compile", capability)
    assert done.returncode == 0, done.stderr[-2000:]
    folder = ROOT / "src/sennit/backends/cuda/kernels"
    sources = "".join(
        path.read_text() for path in folder.glob("*.py") if path.stem not in ("common", "records")
    )
    assert set(done.stdout.split()) == set(re.findall(r"^def ([a-z]\w*)", sources, re.MULTILINE))


@pytest.mark.parametrize(
    ("setup", "advice"), [("pass", "use device='cpu'"), ("sys.modules['triton'] = None", "sennit[cuda]")]
)
def test_a_missing_gpu_or_extra_is_reported(setup, advice):
    done = python("-c", f"import sys, sennit; {setup}; sennit.LLM({str(checkpoint())!r}, device='cuda')")
    assert "InvalidArgumentError" in done.stderr and advice in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"quantization": "int4"}, "quantized to int4"),
        ({"kv_cache_dtype": "int8"}, "kv_cache_dtype"),
        ({"cache_memory": "8TiB"}, "lower cache_memory"),
    ],
)
def test_what_a_gpu_lacks_is_refused_by_name(open_llm, options, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        open_llm(device="cuda", **options)


@pytest.mark.parametrize("dimensions", [4, 2])
def test_memory_that_runs_out_while_loading_is_reported(open_llm, monkeypatch, dimensions):
    zeros = Device.zeros

    def run_out(device, *shape, **options):
        if len(shape) == dimensions:  # 4 for a matrix, and 2 for a buffer
            raise torch.OutOfMemoryError
        return zeros(device, *shape, **options)

    monkeypatch.setattr(Device, "zeros", run_out)
    with pytest.raises(InvalidArgumentError, match="the GPU lacks the memory for the weights and a step"):
        open_llm(device="cuda")
