from dataclasses import dataclass

import numpy as np
import pytest

from sennit._native import PAGE_TOKENS, Batch, DType, PageLayout, Plan, ThreadPool, Window
from tests.kernels.rig import ROUNDING, assert_close, assert_same_bits, buffer, read, rounded, zeros


@dataclass
class Shape:
    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    latent: bool = False


class Case:
    """Random sequences, whose pages are shuffled and start out full of NaN."""

    def __init__(self, kernels, dtype, shape, lengths, sliding=0, chunk=0, is_causal=True, **options):
        rng = np.random.default_rng(0)
        self.kernels, self.dtype, self.shape, self.options = kernels, dtype, shape, options
        self.sliding, self.chunk, self.is_causal = sliding, chunk, is_causal
        self.layout = PageLayout(kernels, dtype, shape.kv_heads, shape.key_dim, shape.value_dim, shape.latent)
        widths = np.multiply(
            [shape.query_heads, shape.kv_heads, shape.kv_heads],
            [shape.key_dim, shape.key_dim, shape.value_dim],
        )
        self.inputs = [[rng.normal(size=(length, width)) for width in widths] for length in lengths]
        self.tables = rng.permutation(len(lengths) * (max(lengths) // PAGE_TOKENS + 1)).reshape(
            len(lengths), -1
        )
        self.pages = zeros(self.tables.size, self.layout.nbytes, np.uint8)
        self.pages[:] = 0xFF

    def step(self, spans, threads=1, partials=None):
        """Compute tokens `start` to `stop` of each (sequence, start, stop)."""
        batch, parts = Batch(), []
        for sequence, start, stop in spans:
            batch.add_sequence([0] * (stop - start), start, [self.tables[sequence].tolist()])
            parts.append([x[start:stop] for x in self.inputs[sequence]])
        queries, keys, values = (buffer(np.vstack(x)) for x in zip(*parts, strict=True))
        out = zeros(len(queries), self.shape.query_heads * self.shape.value_dim)
        plan, cache = Plan(self.kernels, len(out)), (self.pages, self.layout, 0)
        scale, window = self.shape.key_dim**-0.5, Window(self.sliding, self.chunk)
        if self.is_causal:
            plan.write_cache(keys, None if self.shape.latent else values, *cache)
            plan.attention(queries, out, *cache, scale, window, partials=partials, **self.options)
        else:
            plan.attention(queries, out, None, self.layout, 0, scale, window, keys=keys, values=values)
        plan.run(ThreadPool(threads), batch)
        return out

    def check(self, sequence, out):
        shape, options, (queries, keys, values) = self.shape, self.options, self.inputs[sequence]
        input_dtype = self.kernels.input_dtype(self.dtype)

        def by_head(x, dtype, heads):
            x = rounded(x, dtype).reshape(len(x), heads, -1).swapaxes(0, 1)
            return x.repeat(shape.query_heads // heads, axis=0)

        queries, keys = (
            by_head(queries, input_dtype, shape.query_heads),
            by_head(keys, self.dtype, shape.kv_heads),
        )
        values = keys[..., : shape.value_dim] if shape.latent else by_head(values, self.dtype, shape.kv_heads)
        scores = queries @ keys.swapaxes(1, 2) / shape.key_dim**0.5
        if softcap := options.get("softcap"):
            scores = softcap * np.tanh(scores / softcap)
        query, key = np.indices(scores.shape[1:])
        if "slopes" in options:
            scores += read(options["slopes"]).reshape(-1, 1, 1) * (key - query)
        seen = (key <= query) & (query - key < (self.sliding or np.inf))
        if self.chunk:
            seen &= key // self.chunk == query // self.chunk
        weights = np.exp(scores) * (seen if self.is_causal else 1)
        sinks = np.exp(read(options["sinks"])).reshape(-1, 1, 1) if "sinks" in options else 0
        weights /= weights.sum(-1, keepdims=True) + sinks
        # The softmax weights are the input of the second matmul, and are rounded as such.
        error = 5e-6 + ROUNDING[input_dtype] * (weights @ np.abs(values)).max()
        assert_close(out, (weights @ values).swapaxes(0, 1).reshape(out.shape), error=error)


SHAPES = [
    Shape(1, 1, 1, 1),
    Shape(3, 3, 7, 7),
    Shape(6, 2, 64, 64),
    Shape(5, 1, 80, 80),
    Shape(2, 1, 256, 256),
    Shape(4, 2, 45, 17),
    Shape(2, 2, 24, 100),
    Shape(3, 1, 72, 64, latent=True),
    Shape(14, 1, 37, 21, latent=True),
]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, vars(shape).values())))
def test_attention_is_a_causal_softmax_in_one_step_or_many(kernels, dtype, shape):
    whole, chunked = (Case(kernels, dtype, shape, [71, 34]) for _ in range(2))
    out = whole.step([(0, 0, 71), (1, 0, 34)], threads=2)
    whole.check(0, out[:71])
    whole.check(1, out[71:])
    for start, stop in [(0, 1), (1, 2), (2, 31), (31, 33), (33, 64), (64, 65), (65, 71)]:
        assert_same_bits(chunked.step([(0, start, stop)], threads=1 + start % 3), out[start:stop])


@pytest.mark.parametrize(
    "options",
    [
        {"sliding": 1},
        {"sliding": 45},
        {"chunk": 50},
        {"softcap": 1.5},
        {"slopes": buffer([0.5, 0.1, 0.01, 0])},
        {"sinks": buffer([-3, 0, 1, 5])},
    ],
    ids=lambda options: next(iter(options)),
)
def test_windows_caps_slopes_and_sinks_shape_the_softmax(kernels, options):
    case = Case(kernels, DType.float32, Shape(4, 2, 20, 20), [300], **options)
    out = case.step([(0, 0, 300)])
    case.check(0, out)
    assert_same_bits(case.step([(0, 297, 300)], threads=2), out[297:])


@pytest.mark.parametrize(
    "shape", [Shape(2, 1, 19, 33), Shape(2, 1, 24, 16, latent=True)], ids=["plain", "latent"]
)
def test_split_kv_gives_the_bits_of_a_whole_pass(kernels, dtype, shape):
    case = Case(kernels, dtype, shape, [700])
    out = case.step([(0, 0, 700)])
    case.check(0, out)
    for start in (699, 690, 505):
        partials = buffer(np.full(1 << 16, np.nan))
        stop = min(start + 15, 700)
        assert_same_bits(case.step([(0, start, stop)], threads=3, partials=partials), out[start:stop])
        assert not np.isnan(partials).all(), "the sequence wasn't split"
    assert_same_bits(case.step([(0, 699, 700)], threads=3, partials=zeros(1, 8)), out[699:])


@pytest.mark.parametrize("latent", [False, True])
def test_nan_in_a_later_token_of_the_step_reaches_no_earlier_one(kernels, dtype, latent):
    clean, spoiled = (Case(kernels, dtype, Shape(2, 1, 20, 12, latent), [40]) for _ in range(2))
    for x in spoiled.inputs[0][1:]:
        x[37] = np.nan
    out = spoiled.step([(0, 0, 40)])
    assert_same_bits(out[:37], clean.step([(0, 0, 37)]))
    assert np.isnan(out[37:]).all()


@pytest.mark.parametrize(
    "shape", [Shape(3, 3, 7, 7), Shape(2, 2, 32, 32), Shape(4, 2, 45, 17)], ids=["odd", "whole", "grouped"]
)
def test_bidirectional_attention_sees_its_whole_sequence_and_no_other(kernels, dtype, shape):
    lengths = [33, 1, 256, 391, 8]
    case = Case(kernels, dtype, shape, lengths, is_causal=False)
    spans = [(sequence, 0, length) for sequence, length in enumerate(lengths)]
    together = np.split(case.step(spans), np.cumsum(lengths[:-1]))
    for span, out in zip(spans, together, strict=True):
        case.check(span[0], out)
        assert_same_bits(case.step([span], threads=5), out)


def test_nan_in_one_packed_sequence_reaches_no_other(kernels, dtype):
    case = Case(kernels, dtype, Shape(2, 2, 20, 12), [31, 40, 5], is_causal=False)
    for x in case.inputs[1]:
        x[:] = np.nan
    out = case.step([(0, 0, 31), (1, 0, 40), (2, 0, 5)])
    case.check(0, out[:31])
    case.check(2, out[71:])


def test_bidirectional_attention_refuses_part_of_a_sequence_and_a_window(kernels):
    shape = Shape(1, 1, 8, 8)
    with pytest.raises(ValueError, match="starts at position 3"):
        Case(kernels, DType.float32, shape, [9], is_causal=False).step([(0, 3, 9)])
    with pytest.raises(ValueError, match="no pages, window or slopes"):
        Case(kernels, DType.float32, shape, [9], sliding=4, is_causal=False).step([(0, 0, 9)])
