"""Compiles launches for a GPU that isn't there: `python -m tests.cuda.compile 80`. Prints each kernel's name."""

import json
import re
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from sennit import ops
from sennit.backends.cuda import launch
from sennit.backends.cuda.device import Device
from sennit.cache.manager import CacheManager
from sennit.checkpoint import Config
from sennit.load.loader import design
from sennit.options import EngineOptions
from sennit.program.recorder import Recorder
from tests.support.families import COMMON, FAMILIES

# Code for sm_80 also runs on sm_86 and sm_89, which have this much.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}


def compile_call(call, capability):
    target, kernel = GPUTarget("cuda", capability, 32), call.kernel
    backend, arguments = make_backend(target), call.arguments | {"enable_fp_fusion": False}
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(**arguments)
    options, signature, constants, attributes = kernel._pack_args(backend, arguments, *bound)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)


def lines_that_load(code):
    """The lines of source behind the loads in one of Triton's forms of a kernel."""
    places = dict(re.findall(r"^(#loc\d*) = (.*)", code, re.MULTILINE))

    def spelled(text):
        return re.sub(r"#loc\d*", lambda name: spelled(places[name[0]]), text)

    loads = re.findall(r"(?:tt\.load|async_copy_global_to_local) .* (loc\(.*)", code)
    return {line for load in loads for line in re.findall(r'"[^"]+":\d+', spelled(load))}


def model_calls(config):
    """Every launch of a model, on tensors that have no memory."""
    blueprint = design(Config(config), {}, EngineOptions(device="cuda", dtype="bfloat16", max_model_len=256))
    backend = blueprint.weights.backend
    recorder = Recorder(backend, 64)
    blueprint.model.forward(recorder)
    executor = backend.compile(recorder.program(), CacheManager(blueprint.layout, 64 << 20, backend).memories)
    parts = executor._body, executor._head, executor._loop
    return [each.bind(launch.Shape(1)) for part in parts for each in part.launches]


def op_calls():
    calls, x = [], torch.zeros(1, 3, 2, 24)
    launch.Call.run, ops.delta_rule.is_on_gpu = lambda call: calls.append(call), lambda _: True
    ops.chunk_kda(x, x, x, x, x[..., 0], use_qk_l2norm_in_kernel=True, return_intermediate_states=True)
    return calls


def pretend(capability):
    Device.open = lambda name: Device(torch.device("meta"), name, capability >= 90, SHARED_BYTES[capability])


def main(capability):
    pretend(capability)
    shape = json.loads((Path(__file__).parents[2] / "benchmarks/shapes/qwen3_5-0.8b.json").read_text())
    calls = model_calls(shape)
    names = {call.kernel.__name__ for call in calls}
    # Of the tiny models, only what the large one lacks: the other kernels, Mamba2, and experts with biases too.
    for family in ("llama4", "granite_hybrid", "gpt_oss"):
        for call in model_calls(COMMON | FAMILIES[family]):
            if call.kernel.__name__ not in names or call.label in ("experts", "mamba scan"):
                calls.append(call)
    for call in (*calls, *op_calls()):
        kernel = compile_call(call, capability)
        assert kernel.metadata.shared <= SHARED_BYTES[capability], call.label
        # The interpreter can't show that a pass for the GPU took a live value for dead.
        lost = lines_that_load(kernel.asm["ttir"]) - lines_that_load(kernel.asm["ttgir"])
        assert not lost, f"{call.label} lost the loads at {sorted(lost)}"
        print(call.kernel.__name__)


if __name__ == "__main__":
    main(int(sys.argv[1]))
