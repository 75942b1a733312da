"""Graphs of one GroupQueryAttention node, random calls of them, and the real onnxruntime."""

import os

import numpy as np
from onnx import helper

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

INPUTS = [
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
    *("cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink"),
    *("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"),
]
OUTPUTS = ["output", "present_key", "present_value"]


def peer_session(model, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def serialized(graph):
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def attention_graph(feeds, attributes):
    def described(name, array):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)

    names = [name if name in feeds else "" for name in INPUTS[: max(map(INPUTS.index, feeds)) + 1]]
    node = helper.make_node("GroupQueryAttention", names, OUTPUTS, domain="com.microsoft", **attributes)
    inputs = [described(*item) for item in feeds.items()]
    outputs = [described(name, feeds["query"]) for name in OUTPUTS]
    return serialized(helper.make_graph([node], "attention", inputs, outputs))


def make_call(lengths, new, capacity, *, total=None, heads=(4, 2), size=16, dtype=np.float32, seed=0):
    """Feeds and attributes for `new` tokens a row that bring the rows to `lengths`."""
    rng, batch = np.random.default_rng(seed), len(lengths)
    shapes = {"query": (batch, new, heads[0] * size)}
    shapes |= dict.fromkeys(("key", "value"), (batch, new, heads[1] * size))
    shapes |= dict.fromkeys(("past_key", "past_value"), (batch, heads[1], capacity, size))
    feeds = {name: rng.standard_normal(shape, np.float32).astype(dtype) for name, shape in shapes.items()}
    feeds["seqlens_k"] = np.array(lengths, np.int32) - 1
    feeds["total_sequence_length"] = np.array(total or max(*lengths, new), np.int32)
    return feeds, {"num_heads": heads[0], "kv_num_heads": heads[1]}


def add_rotary(feeds, attributes, rows, pairs):
    angles = np.arange(rows)[:, None] * 100.0 ** -(np.arange(pairs) / pairs)
    dtype = feeds["query"].dtype
    feeds.update(cos_cache=np.cos(angles).astype(dtype), sin_cache=np.sin(angles).astype(dtype))
    attributes["do_rotary"] = 1
