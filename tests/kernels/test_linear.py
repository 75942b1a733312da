import numpy as np
import pytest

from sennit._native import Activation, DType, Matrix
from tests.kernels.rig import (
    ACTIVATIONS,
    ROUNDING,
    assert_close,
    assert_rows_are_independent,
    batch_of,
    buffer,
    read,
    rounded,
    run,
    zeros,
)

SUM_ERROR = 1e-5  # of a few hundred products in fp32, and of multiplying two such sums


def packed(kernels, dtype, weights, source=DType.float32):
    """`weights` is [groups, 1 or 2 halves, outputs, inputs]. It goes in as two slices that share a panel."""
    groups, halves, outputs, inputs = weights.shape
    matrix = Matrix(kernels, dtype, outputs, inputs, groups, gated=halves == 2)
    matrix.attach(zeros(1, matrix.nbytes, np.uint8)[0])
    for group, half in np.ndindex(groups, halves):
        rows, first = buffer(weights[group, half], source), outputs // 3
        run(kernels, "pack", rows[first:], matrix, group, first, up=bool(half), threads=2)
        if first:
            run(kernels, "pack", rows[:first], matrix, group, 0, up=bool(half))
    return matrix


def random_matrix(kernels, dtype, rng, outputs, inputs, groups=1, halves=1):
    shape = (groups, halves, outputs, inputs)
    weights = rounded(rng.normal(size=shape).reshape(-1, inputs) / inputs**0.5, dtype).reshape(shape)
    return packed(kernels, dtype, weights), weights


@pytest.mark.parametrize("source", ROUNDING, ids=str)
def test_packing_rounds_to_nearest_and_embedding_reads_it_back(kernels, dtype, source, rng):
    weights = rng.normal(size=(71, 37)) * 10.0 ** rng.integers(-7, 3, (71, 37))
    table, out = packed(kernels, dtype, weights[None, None], source), zeros(71, 37)
    tokens = rng.permutation(71)
    run(kernels, "embed", table, out, 2.0, batch=batch_of(tokens.tolist()), rows=71, threads=3)
    np.testing.assert_array_equal(out, 2 * rounded(rounded(weights, source), dtype)[tokens])


def test_learned_positions_are_added(kernels, dtype, rng):
    table, [[weights]] = random_matrix(kernels, dtype, rng, 40, 19)
    out = buffer(rng.normal(size=(5, 19)))
    expected = read(out) + weights[30:35]
    run(kernels, "embed", table, out, add_positions=True, batch=batch_of([0] * 5, start=30), rows=5)
    assert_close(out, expected)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (5, 31, 7), (13, 33, 65), (400, 97, 301)])
def test_linear_is_a_matrix_product(kernels, dtype, rng, rows, outputs, inputs):
    matrix, [[weights]] = random_matrix(kernels, dtype, rng, outputs, inputs)
    x = buffer(rng.normal(size=(rows, inputs)), kernels.input_dtype(dtype))
    frame = buffer(np.full((rows + 1, outputs + 2), np.nan))
    run(kernels, "linear", x, matrix, frame[:, 1:-1], rows=rows, threads=2)
    assert_close(frame[:-1, 1:-1], read(x) @ weights.T, error=SUM_ERROR)
    assert np.isnan(frame).sum() == frame.size - rows * outputs


def test_a_lone_row_keeps_its_padding_when_numpy_exports_it_as_contiguous(kernels, dtype, rng):
    class BeforeNumPy24(np.ndarray):
        def __dlpack__(self, **options):
            return np.asarray(self)[0].reshape(1, -1).__dlpack__(**options)

    matrix, [[weights]] = random_matrix(kernels, dtype, rng, 5, 7)
    x, out = buffer(rng.normal(size=7), kernels.input_dtype(dtype)), zeros(1, 5)
    run(kernels, "linear", x.view(BeforeNumPy24), matrix, out, rows=1)
    assert_close(out, read(x) @ weights.T, error=SUM_ERROR)


@pytest.mark.parametrize("halves", [1, 2], ids=["plain", "gated"])
@pytest.mark.parametrize("out_dtype", ROUNDING, ids=str)
def test_linear_applies_bias_activation_gate_and_residual(kernels, dtype, out_dtype, rng, halves):
    matrix, [weights] = random_matrix(kernels, dtype, rng, 45, 23, halves=halves)
    x = buffer(rng.normal(size=(14, 23)), kernels.input_dtype(dtype))
    bias = buffer(rng.normal(size=(halves, 45)))
    sums = read(x) @ weights.swapaxes(1, 2) + read(bias)[:, None]
    for activation, twin in ACTIVATIONS.items():
        out = buffer(rng.normal(size=(14, 45)), out_dtype)
        up = ACTIVATIONS[Activation.clamped_up if activation == Activation.clamped_gate else Activation.none]
        expected = read(out) + 0.5 * twin(sums[0]) * up(sums[1:]).prod(axis=0)
        run(kernels, "linear", x, matrix, out, bias, activation, 0.5, accumulate=True, rows=14)
        assert_close(out, expected, out_dtype, SUM_ERROR)


def test_each_group_multiplies_its_own_columns(kernels, dtype, rng):
    matrix, weights = random_matrix(kernels, dtype, rng, 21, 11, groups=3)
    x, out = buffer(rng.normal(size=(7, 33)), kernels.input_dtype(dtype)), zeros(7, 63)
    run(kernels, "linear", x, matrix, out, x_step=11, out_step=21, rows=7, threads=2)
    expected = np.einsum("rgi,goi->rgo", read(x).reshape(7, 3, 11), weights[:, 0])
    assert_close(out, expected.reshape(7, 63), error=SUM_ERROR)


@pytest.mark.parametrize("halves", [1, 2], ids=["plain", "gated"])
@pytest.mark.parametrize("inputs", [301, 2049], ids=["in slices", "in stretches"])
def test_linear_gives_the_same_bits_whatever_the_rows_and_threads(kernels, dtype, rng, halves, inputs):
    matrix, _ = random_matrix(kernels, dtype, rng, 75, inputs, halves=halves)
    x = buffer(rng.normal(size=(110, inputs)), kernels.input_dtype(dtype))  # several blocks of rows

    def compute(part, threads):
        out = zeros(len(x[part]), 75)
        run(kernels, "linear", x[part], matrix, out, None, Activation.silu, rows=len(out), threads=threads)
        return out

    assert_rows_are_independent(compute, len(x))
