"""Projections that Sennit fuses, each in a type of its own, against the same values in F32."""

import math

import numpy as np
import pytest

from sennit.info import describe
from tests.gguf.files import VOCAB_SIZE, Raw, write
from tests.kernels.ggml import dequantize, random_blocks
from tests.support.logprobs import random_tokens, score

HIDDEN, HEAD_DIM, KV_WIDTH, WIDTH, NUM_EXPERTS = 256, 64, 128, 512, 3
KEYS = {"embedding_length": HIDDEN, "feed_forward_length": WIDTH}
# Every token uses every expert, so that rounding can't change its route.
EXPERT_KEYS = {
    "expert_count": NUM_EXPERTS,
    "expert_used_count": NUM_EXPERTS,
    "expert_feed_forward_length": WIDTH,
}
# The types of q, k, v, gate, up and down.
MIXES = {
    "Q4_K_M": ("Q4_K", "Q4_K", "Q6_K", "Q4_K", "Q4_K", "Q6_K"),
    "all-different": ("IQ4_XS", "Q8_0", "Q5_K", "Q4_K", "Q6_K", "Q5_0"),
    "small": ("Q2_K", "Q3_K", "Q4_K", "IQ3_S", "IQ2_S", "Q3_K"),
    "with-floats": ("Q4_K", "F32", "Q6_K", "F32", "Q4_K", "Q4_K"),
}


def tensors_and_values(types, *, has_experts):
    """One layer's tensors as stored, and the same in F32."""
    rng = np.random.default_rng(0)
    stack, suffix = ((NUM_EXPERTS,), "_exps") if has_experts else ((), "")
    shapes = {
        "attn_q": (HIDDEN, HIDDEN),
        "attn_k": (KV_WIDTH, HIDDEN),
        "attn_v": (KV_WIDTH, HIDDEN),
        f"ffn_gate{suffix}": (*stack, WIDTH, HIDDEN),
        f"ffn_up{suffix}": (*stack, WIDTH, HIDDEN),
        f"ffn_down{suffix}": (*stack, HIDDEN, WIDTH),
    }
    floats = {
        "token_embd": rng.normal(0, 1, (VOCAB_SIZE, HIDDEN)),
        "output": rng.normal(0, 0.1, (VOCAB_SIZE, HIDDEN)),
        "output_norm": np.ones(HIDDEN),
        "blk.0.attn_output": rng.normal(0, 0.2, (HIDDEN, HIDDEN)),
        # Random blocks hold large weights, so their inputs are small.
        "blk.0.attn_norm": np.full(HIDDEN, 0.2),
        "blk.0.ffn_norm": np.full(HIDDEN, 0.2),
    }
    if has_experts:
        floats["blk.0.ffn_gate_inp"] = rng.normal(0, 0.2, (NUM_EXPERTS, HIDDEN))
        floats["blk.0.attn_q_norm"] = floats["blk.0.attn_k_norm"] = np.ones(HEAD_DIM)
    values = {f"{name}.weight": tensor.astype(np.float32) for name, tensor in floats.items()}
    tensors = dict(values)
    for (stem, shape), kind in zip(shapes.items(), types, strict=True):
        name = f"blk.0.{stem}.weight"
        if kind == "F32":
            tensors[name] = values[name] = rng.normal(0, 0.2, shape).astype(np.float32)
        else:
            blocks = random_blocks(rng, kind, math.prod(shape[:-1]), shape[-1])
            tensors[name] = Raw(blocks.reshape(*shape[:-1], -1), kind)
            values[name] = dequantize(blocks, kind).reshape(shape)
    return tensors, values


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("architecture", ["llama", "qwen3moe"])
def test_mixed_types_stay_near_their_values_and_are_exact(tmp_path, open_llm, architecture, mix):
    has_experts = architecture == "qwen3moe"
    keys = KEYS | EXPERT_KEYS if has_experts else KEYS
    tensors, values = tensors_and_values(MIXES[mix], has_experts=has_experts)
    mixed = write(tmp_path / "mixed", architecture, keys, tensors)
    plain = write(tmp_path / "plain", architecture, keys, values)
    tokens = random_tokens(40)
    if mix != "small":  # types under 4 bits grow
        assert describe(mixed)["weight_bytes"] < 1.05 * mixed.stat().st_size

    logprobs = score(open_llm(mixed), tokens)
    errors = np.abs(logprobs - score(open_llm(plain), tokens))
    assert 0 < errors.mean() < 0.05  # the integer kernels round their inputs
    in_small_steps = open_llm(mixed, max_num_batched_tokens=3, max_num_seqs=1)
    assert score(in_small_steps, tokens).tobytes() == logprobs.tobytes()
