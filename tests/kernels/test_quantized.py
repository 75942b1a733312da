"""Integer matrices and int8 pages. The twins quantize activations as the kernels do, and sum in float64."""

import numpy as np
import pytest

from sennit import _native
from sennit._native import Activation, DType, Matrix, PageLayout, Plan, ThreadPool
from sennit.program.formats import Blocks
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
from tests.kernels.test_attention import SHAPES, Case, Shape

BLOCK = 32
SUM_ERROR = 1e-5
FORMS = {"int8": (8, False), "int4": (4, False), "int8-wide": (8, True), "int4-wide": (4, True)}


@pytest.fixture(params=FORMS.values(), ids=FORMS)
def form(request):
    """Bits, and whether scales are fp32 and int8 has zeros."""
    return request.param


@pytest.fixture(params=[8, 4], ids=["int8", "int4"])
def bits(request):
    return request.param


def num_blocks(inputs):
    return -(-inputs // BLOCK)


def expand(blocks, inputs):
    codes, scales, points = (part.astype(np.float64) for part in blocks)
    if codes.shape[1] < scales.shape[1] * BLOCK:
        codes, points = np.stack([codes % 16, codes // 16], axis=-1), points / 8
    levels = codes.reshape(*scales.shape, BLOCK) - points[..., None]
    return (scales[..., None] * levels).reshape(len(scales), -1)[:, :inputs]


def in_bytes(x, width=BLOCK):
    """Each run of `width` values on 255 levels. fp32 picks the level, so that near ties go the same way."""
    runs = np.pad(np.float32(x), [(0, 0), (0, -x.shape[1] % width)]).reshape(len(x), -1, width)
    scales = np.abs(runs).max(-1, keepdims=True) * np.float32(1 / 127)
    inverses = np.divide(1, scales, out=np.zeros_like(scales), where=scales > 1e-37)
    return (np.rint(runs * inverses) * scales.astype(np.float64)).reshape(len(x), -1)[:, : x.shape[1]]


def random_blocks(rng, form, outputs, inputs):
    """Even the padding's codes are random: they must not count."""
    (bits, wide), shape = form, (outputs, num_blocks(inputs))
    scales = rng.normal(size=shape) / ((100 if bits == 8 else 12) * inputs**0.5)
    points = rng.integers(2 ** (7 + (bits == 8)), size=shape) if wide or bits == 4 else np.full(shape, 128)
    return Blocks(
        rng.integers(256, size=(outputs, shape[1] * BLOCK * bits // 8), dtype=np.uint8),
        np.float32(scales if wide else np.float16(scales)),
        np.uint8(points),
    )


def packed(kernels, form, inputs, blocks):
    """`blocks` is [groups][1 or 2 halves]. Each goes in as two slices that share a panel."""
    outputs, is_gated = len(blocks[0][0].codes), len(blocks[0]) == 2
    matrix = Matrix(kernels, DType[f"int{form[0]}"], outputs, inputs, len(blocks), is_gated, form[1])
    matrix.attach(zeros(1, matrix.nbytes, np.uint8)[0])
    for group, half in np.ndindex(len(blocks), 1 + is_gated):
        parts, first = blocks[group][half], outputs // 3
        run(kernels, "pack_blocks", *(x[first:] for x in parts), matrix, group, first, bool(half), threads=2)
        if first:
            run(kernels, "pack_blocks", *(x[:first] for x in parts), matrix, group, 0, bool(half))
    return matrix


def random_matrix(kernels, form, rng, outputs, inputs, groups=1, halves=1):
    blocks = [[random_blocks(rng, form, outputs, inputs) for _ in range(halves)] for _ in range(groups)]
    weights = np.array([[expand(half, inputs) for half in group] for group in blocks])
    return packed(kernels, form, inputs, blocks), weights


def product(kernels, matrix, x, threads=1):
    out = zeros(len(x), matrix.outputs)
    run(kernels, "linear", buffer(x), matrix, out, rows=len(x), threads=threads)
    return out


def unpacked(kernels, matrix):
    out = zeros(matrix.outputs, matrix.inputs)
    run(kernels, "embed", matrix, out, batch=batch_of(list(range(len(out)))), rows=len(out), threads=2)
    return out


def quantized(kernels, bits, weights, importance=None, search=True, source=DType.float32, threads=1):
    shape = len(weights), num_blocks(weights.shape[1])
    codes = np.empty((len(weights), shape[1] * BLOCK * bits // 8), np.uint8)
    blocks = Blocks(codes, np.empty(shape, np.float32), np.empty(shape, np.uint8))
    arguments = (buffer(weights, source), DType[f"int{bits}"], *blocks, importance, search)
    run(kernels, "quantize", *arguments, threads=threads)
    return blocks


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (5, 31, 7), (13, 33, 64), (400, 97, 301)])
def test_linear_is_a_matrix_product(kernels, form, rng, rows, outputs, inputs):
    matrix, [[weights]] = random_matrix(kernels, form, rng, outputs, inputs)
    wider = buffer(np.full((rows, inputs + BLOCK), np.nan))  # what lies past a row isn't read
    x = wider[:, :inputs]
    x[:] = rng.normal(size=x.shape)
    frame = buffer(np.full((rows + 1, outputs + 2), np.nan))
    run(kernels, "linear", x, matrix, frame[:, 1:-1], rows=rows, threads=2)
    assert_close(frame[:-1, 1:-1], in_bytes(x) @ weights.T, error=SUM_ERROR)
    assert np.isnan(frame).sum() == frame.size - rows * outputs


def test_every_row_count_gives_the_same_bits(kernels, form, rng):
    matrix, [[weights]] = random_matrix(kernels, form, rng, 45, 77)
    x = rng.normal(size=(40, 77))
    whole = product(kernels, matrix, x)
    assert_close(whole, in_bytes(x) @ weights.T, error=SUM_ERROR)
    for rows in range(1, 41):
        assert_same_bits(product(kernels, matrix, x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("halves", [1, 2], ids=["plain", "gated"])
def test_long_rows_give_the_same_bits_whatever_the_rows_and_threads(kernels, form, rng, halves):
    matrix, _ = random_matrix(kernels, form, rng, 35, 4099, halves=halves)
    x = rng.normal(size=(110, 4099))  # several blocks of rows
    assert_rows_are_independent(lambda part, threads: product(kernels, matrix, x[part], threads), len(x))


@pytest.mark.parametrize("halves", [1, 2], ids=["plain", "gated"])
def test_linear_applies_bias_activation_gate_and_residual(kernels, form, rng, halves):
    matrix, [weights] = random_matrix(kernels, form, rng, 45, 23, halves=halves)
    x, bias = buffer(rng.normal(size=(14, 23))), buffer(rng.normal(size=(halves, 45)))
    sums = in_bytes(x) @ weights.swapaxes(1, 2) + read(bias)[:, None]
    for out_dtype in ROUNDING:
        out = buffer(rng.normal(size=(14, 45)), out_dtype)
        expected = read(out) + 0.5 * ACTIVATIONS[Activation.silu](sums[0]) * sums[1:].prod(axis=0)
        run(kernels, "linear", x, matrix, out, bias, Activation.silu, 0.5, accumulate=True, rows=14)
        assert_close(out, expected, out_dtype, SUM_ERROR)


def test_groups_read_the_same_columns(kernels, form, rng):
    matrix, weights = random_matrix(kernels, form, rng, 21, 43, groups=3)
    x, out = buffer(rng.normal(size=(7, 3 * 43))), zeros(7, 63)
    run(kernels, "linear", x[:, :43], matrix, out, out_step=21, rows=7, threads=2)
    assert_close(out, in_bytes(x[:, :43]) @ weights.reshape(63, 43).T, error=SUM_ERROR)
    with pytest.raises(ValueError, match="same columns"):
        run(kernels, "linear", x, matrix, out, x_step=43, out_step=21, rows=7)


@pytest.mark.parametrize("rows", [1, 2, 29])
def test_each_expert_multiplies_its_own_rows(kernels, form, rng, rows):
    matrix, weights = random_matrix(kernels, form, rng, 19, 41, groups=5, halves=2)
    logits = rng.normal(size=(rows, 5)) - [0, 0, 99, 0, 0]  # one expert has no rows
    x, inputs, out = buffer(rng.normal(size=(rows, 41))), zeros(2 * rows, 41), zeros(2 * rows, 19)
    offsets, places = zeros(1, 6, np.int32), zeros(rows, 2, np.int32)
    plan = Plan(kernels, rows)
    plan.route(buffer(logits), x, inputs, offsets, places, zeros(rows, 2))
    plan.linear(inputs, matrix, out, offsets=offsets)
    plan.run(ThreadPool(2), batch_of([0] * rows))
    chosen = weights[np.argsort(-logits)[:, :2]]
    expected = np.einsum("ri,rkhoi->rkho", in_bytes(x), chosen).prod(axis=2)
    assert_close(out[places], expected, error=SUM_ERROR)


@pytest.mark.parametrize("rows", [1, 9])
def test_extreme_codes_and_activations_overflow_nothing(kernels, form, rng, rows):
    codes, scales, points = random_blocks(rng, form, 4, 96)
    codes[:], scales[:] = [[0], [255], [0], [255]], 1
    if form != FORMS["int8"]:
        points[:] = np.array([[0], [0], [1], [1]]) * (255 if form[0] == 8 else 127)
    blocks = Blocks(codes, scales, points)
    matrix, weights = packed(kernels, form, 96, [[blocks]]), expand(blocks, 96)
    for size in (1, -1, 1e30, -1e-30):
        x = np.full((rows, 96), size)
        np.testing.assert_allclose(product(kernels, matrix, x), in_bytes(x) @ weights.T, rtol=1e-6)


@pytest.mark.parametrize("size", [0, 1e-44])
def test_a_row_of_zeros_or_denormals_gives_zeros(kernels, form, rng, size):
    matrix, _ = random_matrix(kernels, form, rng, 33, 70)
    assert not product(kernels, matrix, np.full((3, 70), size)).any()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("column", [0, 69])
def test_a_bad_activation_spoils_its_own_row_only(kernels, form, rng, bad, column):
    matrix, _ = random_matrix(kernels, form, rng, 33, 70)
    x = rng.normal(size=(7, 70))
    clean = product(kernels, matrix, x)
    x[3, column] = bad
    out = product(kernels, matrix, x)
    assert np.isnan(out[3]).all()
    assert_same_bits(np.delete(out, 3, 0), np.delete(clean, 3, 0))


def test_embedding_reads_the_weights_back(kernels, form, rng):
    table, [[weights]] = random_matrix(kernels, form, rng, 71, 37)
    assert_same_bits(unpacked(kernels, table), np.float32(weights) + np.float32(0))
    out = buffer(rng.normal(size=(5, 37)))
    expected = read(out) + 2 * weights[30:35]
    run(kernels, "embed", table, out, 2.0, add_positions=True, batch=batch_of([0] * 5, start=30), rows=5)
    assert_close(out, expected)


def test_gguf_q8_0_repacks_without_loss(kernels, rng):
    """A block is an fp16 scale and 32 signed bytes."""
    scales, codes = np.float16(rng.normal(size=(35, 3))), rng.integers(-128, 128, (35, 96), np.int8)
    blocks = Blocks(codes.view(np.uint8) ^ 128, np.float32(scales), np.full((35, 3), 128, np.uint8))
    matrix = packed(kernels, FORMS["int8"], 96, [[blocks]])
    np.testing.assert_array_equal(unpacked(kernels, matrix), np.float64(scales).repeat(BLOCK, 1) * codes)


def test_gguf_q4_0_repacks_without_loss(kernels, rng):
    """A weight is scale * (code - 8)."""
    scales = np.float16(2 ** rng.uniform(-24, 4, (35, 3)) * rng.choice([-1, 1], (35, 3)))
    stored = rng.integers(256, size=(35, 3, 16), dtype=np.uint8)
    codes = np.concatenate([stored & 15, stored >> 4], axis=-1).reshape(35, 96)
    blocks = Blocks(codes[:, ::2] | codes[:, 1::2] << 4, np.float32(scales), np.full((35, 3), 64, np.uint8))
    expected = np.float64(scales).repeat(BLOCK, 1) * (codes - 8.0)
    np.testing.assert_array_equal(unpacked(kernels, packed(kernels, FORMS["int4"], 96, [[blocks]])), expected)


@pytest.mark.parametrize("block_size", [32, 128])
def test_onnx_matmulnbits_repacks_without_loss(kernels, bits, rng, block_size):
    """A weight is an fp32 scale times (code - zero), and the codes' bytes stay as they are."""
    levels, shape, unit = (
        rng.integers(2**bits, size=(35, 256)),
        (35, 256 // block_size),
        8 if bits == 4 else 1,
    )
    scales, points = np.float32(rng.normal(size=shape)), rng.integers(2**bits, size=shape)
    stored = np.uint8(levels if bits == 8 else levels[:, ::2] | levels[:, 1::2] << 4)
    spread = [part.repeat(block_size // BLOCK, 1) for part in (scales, np.uint8(points * unit))]
    matrix = packed(kernels, (bits, True), 256, [[Blocks(stored, *spread)]])
    expected = scales.repeat(block_size, 1) * np.float32(levels - points.repeat(block_size, 1))
    np.testing.assert_array_equal(unpacked(kernels, matrix), expected)


@pytest.mark.parametrize("source", ROUNDING, ids=str)
def test_every_instruction_set_chooses_the_same_codes(kernels, bits, source, rng):
    weights = rng.standard_t(3, (37, 109)) * 10.0 ** rng.integers(-4, 2, (37, 1))
    importance = np.float32(rng.lognormal(size=109))
    portable = next(each for each in _native.available_kernels() if each.name == "portable")
    blocks = quantized(kernels, bits, weights, importance, source=source, threads=3)
    expected = quantized(portable, bits, rounded(weights, source)[5:], importance)
    for part, expected_part in zip(blocks, expected, strict=True):
        assert_same_bits(part[5:], expected_part)
    np.testing.assert_array_equal(np.float16(blocks.scales), blocks.scales)
    assert (blocks.zeros == 128 if bits == 8 else blocks.zeros < 128).all()


def test_the_search_beats_the_plain_grid_and_follows_importance(kernels, bits, rng):
    weights = rounded(rng.standard_t(5, (128, 128)) * 0.05, DType.float32)
    importance = np.float32(np.where(np.arange(128) % BLOCK == 5, 100, 1))

    def errors(**options):
        return (expand(quantized(kernels, bits, weights, **options), 128) - weights) ** 2

    plain, searched, weighted = errors(search=False), errors(), errors(importance=importance)
    by_block = [each.reshape(-1, BLOCK).sum(1) for each in (searched, plain)]
    assert (by_block[0] <= by_block[1] * (1 + 1e-4)).all()
    assert searched.sum() < 0.9 * plain.sum()
    assert (weighted * importance).sum() < 0.6 * (searched * importance).sum()
    assert searched.sum() / (weights**2).sum() < (1e-2 if bits == 4 else 5e-5)


def test_zero_weights_stay_zero_and_bad_ones_spoil_their_own_output(kernels, bits, rng):
    weights = rng.normal(size=(6, 70))
    weights[0], weights[1], weights[2, 69], weights[3, 0] = 0, 0.25, np.nan, np.inf
    matrix = packed(kernels, (bits, False), 70, [[quantized(kernels, bits, weights)]])
    [out] = product(kernels, matrix, np.ones((1, 70)))
    assert out[0] == 0 and out[1] == pytest.approx(17.5, rel=1e-3)
    assert np.isnan(out).tolist() == [False, False, True, True, False, False]


class BytePages(Case):
    def __init__(self, kernels, dtype, shape, *arguments, **options):
        # A page is expanded straight to the type that the products take.
        super().__init__(kernels, kernels.input_dtype(dtype), shape, *arguments, **options)
        sizes = shape.kv_heads, shape.key_dim, shape.value_dim
        self.layout = PageLayout(kernels, dtype, *sizes, shape.latent, quantized=True)
        self.pages = zeros(self.tables.size, self.layout.nbytes, np.uint8)
        self.pages[:] = 0xFF

    def check(self, sequence, out):
        exact = queries, keys, values = self.inputs[sequence]
        stored = in_bytes(keys, self.shape.key_dim), in_bytes(values, self.shape.value_dim)
        self.inputs[sequence] = [queries, *stored]
        super().check(sequence, out)
        self.inputs[sequence] = exact


@pytest.mark.parametrize("dtype", [DType.float32, DType.bfloat16], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, vars(shape).values())))
def test_int8_pages_have_a_scale_for_each_token_and_head(kernels, dtype, shape):
    whole, chunked = (BytePages(kernels, dtype, shape, [71, 34]) for _ in range(2))
    out = whole.step([(0, 0, 71), (1, 0, 34)], threads=2)
    whole.check(0, out[:71])
    whole.check(1, out[71:])
    for start, stop in [(0, 1), (1, 2), (2, 31), (31, 33), (33, 64), (64, 65), (65, 71)]:
        assert_same_bits(chunked.step([(0, start, stop)], threads=1 + start % 2), out[start:stop])


@pytest.mark.parametrize("latent", [False, True])
def test_int8_pages_split_between_threads_and_keep_nan_to_later_tokens(kernels, latent):
    case = BytePages(kernels, DType.bfloat16, Shape(2, 1, 20, 12, latent), [700], sliding=650)
    out = case.step([(0, 0, 700)])
    case.check(0, out)
    partials = buffer(np.full(1 << 16, np.nan))
    assert_same_bits(case.step([(0, 699, 700)], threads=3, partials=partials), out[699:])
    assert not np.isnan(partials).all(), "the sequence wasn't split"
    case.inputs[0][1][690, 0] = np.nan
    spoiled = case.step([(0, 680, 700)])
    assert_same_bits(spoiled[:10], out[680:690])
    assert np.isnan(spoiled[10:]).all()
