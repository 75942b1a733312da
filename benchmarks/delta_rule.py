"""Times sennit.ops' delta rules beside onnxruntime's CPU GatedDeltaNet kernel, on Qwen3.5-0.8B's heads."""

from functools import partial

import numpy as np
import onnxruntime
from onnx import helper

from benchmarks.timing import median_milliseconds, parse_arguments
from sennit import machine, ops

HEADS, HEAD_DIM = 16, 128
WORKLOADS = {"512 tokens": (1, 512), "1 token": (1, 1), "16 sequences of 1 token": (16, 1)}


def make_inputs(sequences, tokens, per_channel):
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    heads = (sequences, tokens, HEADS)
    return {name: normal((*heads, HEAD_DIM)) for name in "qkv"} | {
        "g": -np.exp(normal((*heads, HEAD_DIM) if per_channel else heads) - 3),
        "beta": 1 / (1 + np.exp(normal(heads))),
        "initial_state": normal((sequences, HEADS, HEAD_DIM, HEAD_DIM)),
    }


def onnxruntime_call(inputs, threads):
    """Each side gets the states in its own layout, which here is value first."""
    feed = inputs | {"initial_state": inputs["initial_state"].swapaxes(2, 3).copy()}
    names, outputs = ["q", "k", "v", "", "g", "beta", "initial_state"], ["out", "final_state"]
    node = helper.make_node("GatedDeltaNet", names, outputs, domain="com.microsoft", qk_l2_norm=1)
    declare = partial(helper.make_tensor_value_info, elem_type=helper.TensorProto.FLOAT)
    graph = helper.make_graph(
        [node],
        "delta rule",
        [declare(name, shape=array.shape) for name, array in feed.items()],
        [declare(name, shape=None) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return partial(session.run, None, feed)


def main():
    arguments = parse_arguments(__doc__, rounds=5, repeats=20)
    onnxruntime.disable_telemetry_events()
    ops.set_threads(arguments.threads)

    print(f"float32, {arguments.threads} threads, {machine.isa()}, onnxruntime {onnxruntime.__version__}\n")
    print("| Op | Workload | Sennit, ms | onnxruntime, ms | Speed-up |\n|---|---|--:|--:|--:|")
    for op in (ops.chunk_gated_delta_rule, ops.chunk_kda):
        for workload, shape in WORKLOADS.items():
            inputs = make_inputs(*shape, per_channel=op is ops.chunk_kda)
            calls = (
                partial(op, **inputs, output_final_state=True, use_qk_l2norm_in_kernel=True),
                onnxruntime_call(inputs, arguments.threads),
            )
            (out, state), (their_out, their_state) = (call() for call in calls)
            np.testing.assert_allclose(out, their_out, atol=1e-5, equal_nan=False)
            np.testing.assert_allclose(state, their_state.swapaxes(2, 3), atol=1e-5, equal_nan=False)
            ours, theirs = median_milliseconds(calls, arguments.rounds, arguments.repeats)
            print(f"| `{op.__name__}` | {workload} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
