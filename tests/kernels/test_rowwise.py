import itertools

import numpy as np
import pytest

from sennit._native import Activation, DType
from tests.kernels.rig import (
    ACTIVATIONS,
    ROUNDING,
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    batch_of,
    buffer,
    read,
    rounded,
    run,
    zeros,
)


def normalize(x, width, epsilon, center=False):
    runs = x.reshape(len(x), -1, width)
    runs = runs - center * runs.mean(-1, keepdims=True)
    return (runs / np.sqrt((runs**2).mean(-1, keepdims=True) + epsilon)).reshape(x.shape)


@pytest.mark.parametrize("center", [False, True], ids=["rms", "layer"])
@pytest.mark.parametrize("width", [1, 7, 16, 83])
def test_norm_scales_each_run(kernels, dtype, rng, width, center):
    x, out = buffer(rng.normal(1, 3, (5, 3 * width))), buffer(np.zeros((5, 3 * width)), dtype)
    x[0] = 0
    for span in (width, 3 * width):
        weight, bias = buffer(rng.normal(size=span)), buffer(rng.normal(size=span))
        run(kernels, "norm", x, out, weight, bias, width, 1e-2, center, rows=5, threads=2)
        expected = normalize(read(x), width, 1e-2, center).reshape(-1, span) * weight + bias
        assert_close(out, expected.reshape(x.shape), dtype)


@pytest.mark.parametrize("gate_first", [False, True])
def test_norm_gates_its_input_or_its_result(kernels, rng, gate_first):
    x, gate, out = (buffer(rng.normal(size=(3, 42))) for _ in range(3))
    factor = ACTIVATIONS[Activation.silu](read(gate))
    gated = normalize(x * factor, 21, 1e-5) if gate_first else normalize(read(x), 21, 1e-5) * factor
    expected = out + gated
    run(kernels, "norm", x, out, None, None, 21, 1e-5, False, gate, Activation.silu, gate_first, True, rows=3)
    assert_close(out, expected)


@pytest.mark.parametrize("activation", Activation, ids=str)
def test_activations_are_accurate_over_the_whole_range(kernels, activation):
    large = np.geomspace(1e-30, 1e30, 601)
    if activation is Activation.relu2:
        large = np.sqrt(large)  # so that the results span the range
    x = buffer(np.concatenate([np.linspace(-100, 100, 8001), large, -large]))
    out = zeros(*x.shape)
    run(kernels, "map", x, out, activation, rows=1)
    assert_close(out, ACTIVATIONS[activation](read(x)), error=1e-6)


@pytest.mark.parametrize("activation", Activation, ids=str)
def test_activations_pass_nan_on(kernels, activation):
    x = buffer([np.nan] * 19)
    run(kernels, "map", x, x, activation, rows=1)
    assert np.isnan(x).all()


@pytest.mark.parametrize("factor_width", [1, 29])
@pytest.mark.parametrize("x_dtype", ROUNDING, ids=str)
def test_map_scales_multiplies_and_accumulates(kernels, dtype, x_dtype, rng, factor_width):
    x, out = buffer(rng.normal(size=(4, 29)), x_dtype), buffer(rng.normal(size=(4, 29)), dtype)
    factor = buffer(rng.normal(size=(4, factor_width)))
    expected = read(out) + 3 * np.tanh(read(x) / 4) * factor
    run(kernels, "map", x, out, Activation.tanh, 0.25, 3.0, factor, accumulate=True, rows=4, threads=3)
    assert_close(out, expected, dtype)


def test_map_spreads_each_column_of_a_factor_over_a_run_and_applies_a_weight(kernels, rng):
    x, factor, weight = (buffer(rng.normal(size=shape)) for shape in [(4, 57), (4, 3), 57])
    out = zeros(4, 57)
    run(kernels, "map", x, out, factor=factor, weight=weight, rows=4, threads=2)
    assert_close(out, read(x) * factor.repeat(19, axis=1) * weight)
    with pytest.raises(ValueError, match="factor is 4 by 2"):
        run(kernels, "map", x, out, factor=factor[:, :2], rows=4)


@pytest.mark.parametrize("shift", [0, 1])
def test_the_temperature_rises_with_each_period(kernels, shift):
    out = zeros(20, 1)
    run(kernels, "temperature_table", out, 8, 0.5, shift, rows=20)
    assert_close(out[:, 0], 1 + 0.5 * np.log1p((np.arange(20) + shift) // 8))


@pytest.mark.parametrize("dtype", [DType.bfloat16, DType.float16], ids=str)
@np.errstate(over="ignore", invalid="ignore")
def test_every_16_bit_value_widens_exactly_and_ties_round_to_even(kernels, dtype):
    narrow = buffer(np.zeros(1 << 16), dtype)
    narrow.view(np.uint16)[:] = np.arange(1 << 16)
    values, wide = read(narrow), zeros(1, 1 << 16)
    kept = ~(np.abs(values) < np.finfo(np.float32).tiny)  # a step flushes fp32 denormals to zero
    run(kernels, "map", narrow, wide, rows=1)
    np.testing.assert_array_equal(wide[kept], values[kept])

    ties = (values + np.roll(values, -1)) / 2
    for x in (values, ties, ties * (1 + 2.0**-20), ties * (1 - 2.0**-20), values * 2):
        run(kernels, "map", buffer(x), narrow, rows=1)
        normal = kept & ~(np.abs(x) < np.finfo(np.float32).tiny)
        np.testing.assert_array_equal(read(narrow)[normal], rounded(x, dtype)[normal])


def test_an_element_has_the_same_bits_in_a_vector_and_in_a_tail(kernels, rng):
    x = buffer(rng.normal(0, 3, 48))
    for activation, width in itertools.product(Activation, (1, 3, 9, 17)):
        whole, tail = zeros(1, 48), zeros(1, width)
        run(kernels, "map", x, whole, activation, rows=1)
        run(kernels, "map", x[:, 5 : 5 + width], tail, activation, rows=1)
        assert_same_bits(tail, whole[:, 5 : 5 + width])


def test_norm_gives_the_same_bits_whatever_the_rows_and_threads(kernels, rng):
    x = buffer(rng.normal(size=(20, 150)))

    def compute(part, threads):
        out = zeros(*x[part].shape)
        run(kernels, "norm", x[part], out, None, None, 75, 1e-5, True, rows=len(out), threads=threads)
        return out

    assert_rows_are_independent(compute, len(x))


@pytest.mark.parametrize("start", [0, 1_000_003])
def test_the_rotary_table_holds_cosines_then_sines_of_fp32_angles(kernels, start):
    frequencies, out = buffer(np.geomspace(1, 1e-5, 13)), zeros(6, 26)
    run(kernels, "rotary_table", frequencies, out, 1.25, batch=batch_of([0] * 6, start), rows=6, threads=2)
    angles = rounded(np.arange(start, start + 6)[:, None] * read(frequencies), DType.float32)
    assert_close(out, 1.25 * np.hstack([np.cos(angles), np.sin(angles)]), error=2e-7)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_dim", "half"), [(2, 1), (64, 32), (42, 21), (45, 9)])
def test_rotation_multiplies_pairs_as_complex_numbers(kernels, rng, head_dim, half, interleaved):
    x, table = buffer(rng.normal(size=(4, 3 * head_dim))), buffer(rng.normal(size=(4, 2 * half)))
    heads, index = read(x).reshape(4, 3, head_dim), np.arange(half)
    real, imaginary = (2 * index, 2 * index + 1) if interleaved else (index, index + half)
    turned = (heads[..., real] + 1j * heads[..., imaginary]) * (table[:, :half] + 1j * table[:, half:])[
        :, None
    ]
    heads[..., real], heads[..., imaginary] = turned.real, turned.imag
    run(kernels, "rotate", x, table, head_dim, interleaved, rows=4, threads=3)
    assert_close(x, heads.reshape(x.shape))


def test_the_probe_counts_a_whole_number_of_vector_operations(kernels, dtype):
    operations = np.zeros(1, np.int32)
    run(kernels, "probe", zeros(3, 200, np.uint8), dtype, 10, operations, threads=2)
    assert operations[0] > 0 and operations[0] % 8 == 0  # a multiply and an add on at least 4 lanes
