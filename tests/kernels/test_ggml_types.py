"""GGUF's block types in the kernels. tests/kernels/ggml.py has what their values should be."""

import numpy as np
import pytest

from sennit import _native
from sennit._native import DType, Matrix
from sennit.backends.cpu.backend import expand_blocks
from sennit.program.formats import GGML_TYPES, Blocks, Encoding
from tests.kernels.ggml import dequantize, random_blocks
from tests.kernels.rig import assert_close, assert_same_bits, buffer, run, zeros
from tests.kernels.test_quantized import SUM_ERROR, in_bytes, product, unpacked

# These have a scale for each 32 inputs or so, and their activations too. The others' have one for 256.
FLAT = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "Q1_0", "Q2_0")


@pytest.fixture(params=GGML_TYPES)
def name(request):
    return request.param


def two_spans(name):
    """A width of more than one span, which ends inside the second where the type allows."""
    return 256 + GGML_TYPES[name].block_inputs


def packed(kernels, name, inputs, *halves, scales=None):
    outputs = len(halves[0])
    matrix = Matrix(kernels, DType.ggml, outputs, inputs, gated=len(halves) == 2, ggml_type=name)
    matrix.attach(zeros(1, matrix.nbytes, np.uint8)[0])
    for half, stored in enumerate(halves):
        for rows in (slice(3, outputs), slice(0, 3)):
            part = None if scales is None else scales[rows]
            run(
                kernels, "pack_blocks", stored[rows], part, None, matrix, 0, rows.start, bool(half), threads=2
            )
    return matrix


def test_stored_blocks_and_panels_hold_exactly_the_values_of_gguf(kernels, name, rng):
    inputs = two_spans(name)
    stored = random_blocks(rng, name, 70, inputs)
    expected = dequantize(stored, name)
    np.testing.assert_array_equal(expand_blocks(Blocks(stored), Encoding.ggml(name), inputs), expected)
    np.testing.assert_array_equal(unpacked(kernels, packed(kernels, name, inputs, stored)), expected)


def test_linear_is_the_product_with_the_same_bits_for_any_rows(kernels, name, rng):
    inputs = two_spans(name)
    stored = random_blocks(rng, name, 35, inputs)
    matrix, weights = packed(kernels, name, inputs, stored), np.float64(dequantize(stored, name))
    x = rng.normal(size=(70, inputs)) / (weights.std() * inputs**0.5)
    whole = product(kernels, matrix, x, threads=2)
    assert_close(whole, in_bytes(x, 32 if name in FLAT else 256) @ weights.T, error=SUM_ERROR)
    for rows in (*range(1, 14), 24, 25, 32, 33):
        assert_same_bits(product(kernels, matrix, x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("rows", [1, 9, 25])
def test_the_largest_sums_overflow_nothing(kernels, name, rng, rows):
    """Each row of x is 127 or -127 throughout, with the signs of one output's weights or against them."""
    stored = random_blocks(rng, name, 8, 256, fills=[0x00, 0xFF, 0x77, 0x88])
    matrix, weights = packed(kernels, name, 256, stored), np.float64(dequantize(stored, name))
    for signs in (np.ones(256), *np.where(weights < 0, -1.0, 1.0)):
        x = signs * np.resize([1, -1], (rows, 1))
        bound = 1e-6 * np.abs(weights).sum(axis=1).max()
        np.testing.assert_allclose(product(kernels, matrix, x), x @ weights.T, rtol=0, atol=bound)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q5_1"])
@pytest.mark.parametrize("rows", [15, 35])
def test_a_bad_activation_spoils_its_own_row_only(kernels, name, rng, rows):
    matrix = packed(kernels, name, 512, random_blocks(rng, name, 33, 512))
    x = rng.normal(size=(rows, 512))
    clean = product(kernels, matrix, x)
    x[3, 300], x[4] = np.inf, 0
    out = product(kernels, matrix, x)
    assert np.isnan(out[3]).all() and not out[4].any()
    assert_same_bits(np.delete(out, [3, 4], 0), np.delete(clean, [3, 4], 0))


def test_a_gate_and_its_up_half_give_the_same_together_and_apart(kernels, rng):
    gate, up = (random_blocks(rng, "Q4_K", 21, 256) for _ in range(2))
    x, together, apart = buffer(rng.normal(size=(5, 256))), zeros(5, 21), zeros(5, 21)
    silu = _native.Activation.silu
    run(kernels, "linear", x, packed(kernels, "Q4_K", 256, gate, up), together, activation=silu, rows=5)
    run(kernels, "linear", x, packed(kernels, "Q4_K", 256, gate), apart, activation=silu, rows=5)
    run(kernels, "linear", x, packed(kernels, "Q4_K", 256, up), apart, multiply=True, rows=5)
    assert together.all()
    assert_same_bits(apart, together)


def test_nvfp4_takes_a_scale_for_each_row(kernels, rng):
    stored, scales = random_blocks(rng, "NVFP4", 9, 320), np.float32(rng.lognormal(size=(9, 1)))
    found = unpacked(kernels, packed(kernels, "NVFP4", 320, stored, scales=scales))
    np.testing.assert_allclose(found, dequantize(stored, "NVFP4") * scales, rtol=2e-7)


def test_types_of_four_bits_and_more_grow_by_at_most_five_percent(name):
    stored_bytes = 64 * 1024 // GGML_TYPES[name].block_inputs * GGML_TYPES[name].block_bytes
    packed_bytes = Matrix(_native.select_kernels(), DType.ggml, 64, 1024, ggml_type=name).nbytes
    assert packed_bytes <= max(1.05 * stored_bytes, 64 * 1024 * 5.2 / 8 * (8 * stored_bytes < 4 * 64 * 1024))


def test_blocks_that_do_not_fit_are_refused(kernels, rng):
    stored = random_blocks(rng, "Q4_K", 4, 256)
    with pytest.raises(ValueError, match="no block type 'Q9_K'"):
        Matrix(kernels, DType.ggml, 4, 256, ggml_type="Q9_K")
    with pytest.raises(ValueError, match="288 a row"):
        packed(kernels, "Q4_K", 512, stored)
    with pytest.raises(ValueError, match="multiple of 256"):
        packed(kernels, "Q4_K", 200, stored)
    with pytest.raises(ValueError, match="only NVFP4"):
        packed(kernels, "Q4_K", 256, stored, scales=np.ones((4, 1), np.float32))
