"""SmolLM2-135M-Instruct, exported by the real builder. `pytest -s` shows the errors."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from sennit.checkpoint import Checkpoint
from sennit.onnx import InferenceSession
from sennit.text import Tokenizer
from tests.onnx.exports import build, logits_of, peer_logits, rms
from tests.support.checkpoints import TRAINED_MODEL

pytestmark = pytest.mark.slow

PROSE = Path(__file__).parents[1] / "models" / "prose.txt"


def run_both(folder, precision):
    """The tokens, Sennit's logits and onnxruntime's: a prompt, and then eight steps."""
    build(Checkpoint.open(TRAINED_MODEL).folder, folder, precision)
    tokens = Tokenizer.load(folder).encode(PROSE.read_text())[:256]
    pieces = range(len(tokens) - 8, len(tokens))
    ours = logits_of(InferenceSession(folder / "model.onnx"), folder, tokens, pieces, 512, in_place=True)
    return tokens, ours, peer_logits(folder, tokens, pieces)


def float64_logits(path, tokens):
    """The builder's symmetric int4 Llama graph, evaluated from the ops' definitions."""
    graph = onnx.load(path).graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}

    def dequantized(codes, scales):
        levels = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1, 32) - 8.0
        return (levels * scales.reshape(len(codes), -1, 1)).reshape(len(codes), -1)

    def norm(x, weight, epsilon, **_):
        return x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + epsilon) * weight

    def attention(packed, cos, sin, num_heads, kv_num_heads, scale, **_):
        by_head = packed.reshape(len(packed), num_heads + 2 * kv_num_heads, -1).swapaxes(0, 1)
        (a, b), cos, sin = (
            np.split(by_head[:-kv_num_heads], 2, axis=2),
            cos[: len(packed)],
            sin[: len(packed)],
        )
        queries, keys = np.split(np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2), [num_heads])
        keys, held = (x.repeat(num_heads // kv_num_heads, axis=0) for x in (keys, by_head[-kv_num_heads:]))
        weights = np.tril(np.exp(scale * queries @ keys.swapaxes(1, 2)))
        return np.hstack(weights @ held / weights.sum(axis=2, keepdims=True))

    ops = {
        "Reshape": lambda x, **_: [x[0]],
        "GatherBlockQuantized": lambda x, **_: [dequantized(x[0], x[2])[tokens]],
        "MatMulNBits": lambda x, **_: [x[0] @ dequantized(*x[1:]).T],
        "SimplifiedLayerNormalization": lambda x, **rest: [norm(*x, **rest)],
        "SkipSimplifiedLayerNormalization": lambda x, **rest: [norm(s := x[0] + x[1], x[2], **rest), 0, 0, s],
        "GroupQueryAttention": lambda x, **rest: [attention(x[0], *x[7:9], **rest)],
        "Sigmoid": lambda x: [1 / (1 + np.exp(-x[0]))],
        "Mul": lambda x: [x[0] * x[1]],
    }
    for node in graph.node:
        if node.op_type != "Constant" and "attn_mask" not in node.name:
            attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
            results = ops[node.op_type]([values.get(name) for name in node.input], **attributes)
            values.update(zip(node.output, results, strict=False))
    return values["logits"]


def test_fp32_logits_match_onnxruntime(tmp_path):
    tokens, ours, theirs = run_both(tmp_path, "fp32")
    print(f"\nfp32, {len(tokens)} tokens: at most {np.abs(ours - theirs).max():.2g} from onnxruntime")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)


def test_int4_is_as_close_to_float64_as_onnxruntime_is(tmp_path):
    tokens, ours, theirs = run_both(tmp_path, "int4")
    exact = float64_logits(tmp_path / "model.onnx", tokens)
    for name, logits in (("Sennit", ours), ("onnxruntime", theirs)):
        print(f"\nint4, {name}: RMS {rms(logits - exact):.4f}, at most {np.abs(logits - exact).max():.3f}")
    assert rms(ours - exact) <= rms(theirs - exact)
