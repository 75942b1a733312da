"""Random blocks of GGUF's types, and their values according to the gguf package."""

import sys

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from sennit.program.formats import GGML_TYPES

# The bytes of a block at which an fp16 scale or offset starts, where that isn't just byte 0.
_HALVES = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **dict.fromkeys(("MXFP4", "NVFP4", "IQ1_M"), ()),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}


def random_blocks(rng, name, rows, inputs, fills=()):
    """[rows, bytes]. Any bytes are a valid block, once its scales are finite. The first rows can be `fills`."""
    _, block_inputs, block_bytes = GGML_TYPES[name]
    blocks = rng.integers(256, size=(rows, inputs // block_inputs, block_bytes), dtype=np.uint8)
    for row, fill in enumerate(fills):
        blocks[row] = fill
    for start in _HALVES.get(name, (0,)):
        scales = rng.uniform(0.5, 1, (*blocks.shape[:2], 1)) * rng.choice(
            [-1e-3, 1e-3], (*blocks.shape[:2], 1)
        )
        blocks[..., start : start + 2] = scales.astype("<f2").view(np.uint8)
    if name == "MXFP4":
        blocks[..., 0] = 120 + blocks[..., 0] % 4
    if name == "IQ1_M":  # the top half of this byte has the scale's sign and most of its exponent
        blocks[..., 55] = blocks[..., 55] & 0x8F | 0x20
    return blocks.reshape(rows, -1)


def dequantize(stored, name):
    if name in ("Q1_0", "Q2_0"):  # which the package lacks: a scale, and then codes from the lowest bit up
        blocks = stored.reshape(len(stored), -1, 18)
        bits = np.unpackbits(blocks[..., 2:], axis=-1, bitorder="little").astype(np.float32)
        levels = 2 * bits - 1 if name == "Q1_0" else bits[..., ::2] + 2 * bits[..., 1::2] - 1
        return (blocks[..., :2].copy().view("<f2") * levels).reshape(len(stored), -1)
    if sys.byteorder == "big":
        pytest.skip("the gguf package reads blocks in the machine's byte order")
    return quants.dequantize(stored, GGMLQuantizationType[name])
