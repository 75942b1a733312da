"""Single ops against their equations in float64, and the sampler against the CPU's."""

import numpy as np
import pytest

from sennit.backends.cpu import CpuBackend
from sennit.backends.cuda.backend import CudaBackend
from sennit.program import ops
from sennit.program.buffers import CacheSlice
from sennit.program.formats import Activation, DType, Encoding, MatrixRows, PageLayout, Window
from sennit.program.recorder import Recorder
from sennit.program.step import Sampler, Status, StepInput
from tests.ops import twin

ROWS = 37


class Rig:
    """One step of one sequence, on random inputs."""

    def __init__(self, backend=None):
        self.backend, self.rng = backend or CudaBackend(), np.random.default_rng(0)
        self.recorder, self.inputs = Recorder(self.backend, ROWS), []

    def random(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def input(self, width):
        self.inputs.append(self.random(ROWS, width))
        return self.recorder.input(len(self.inputs) - 1, width), self.inputs[-1].astype(np.float64)

    def execute(self, step, unit_bytes=4):
        executor = self.backend.compile(
            self.recorder.program(), [self.backend.pool_memory(2, unit_bytes, 4096)]
        )
        for name, rows in enumerate(self.inputs):
            executor.write(name, rows)
        return executor, executor.run(step)

    def check(self, recorded, expected, table=(), unit_bytes=4):
        for op in recorded:
            self.recorder.add(op)
        self.recorder.outputs["out"], step = recorded[-1].out, StepInput.empty()
        step.add_arrival(0, {0: list(table)})
        step.add_sequence(0, [0] * ROWS, 0)
        result = self.execute(step, unit_bytes)[0].read("out", ROWS)
        np.testing.assert_allclose(result, expected.reshape(ROWS, -1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("multiply", [False, True])
def test_gated_linear(multiply):
    rig = Rig()
    (x, xs), (out, before), weights, bias = (
        rig.input(75),
        rig.input(83),
        rig.random(2, 83, 75) / 8,
        rig.random(2, 83),
    )
    matrix = rig.backend.new_matrix(Encoding(DType.float32), 83, 75, 1, gated=True)
    for half in (0, 1):
        rig.backend.pack(weights[half], MatrixRows(matrix, up=bool(half)))
    gate, up = xs @ weights.swapaxes(1, 2) + bias[:, None]
    result = 0.5 * gate * twin.sigmoid(gate) * up
    op = ops.Linear(x, matrix, out, bias, Activation.silu, 0.5, accumulate=not multiply, multiply=multiply)
    rig.check([op], before * result if multiply else before + result)


def test_layer_norm_by_head():
    rig = Rig()
    (x, xs), weight, bias = rig.input(39), rig.random(13), rig.random(13)
    heads = xs.reshape(ROWS, 3, 13)
    expected = (heads - heads.mean(-1, keepdims=True)) / np.sqrt(
        heads.var(-1, keepdims=True) + 1e-5
    ) * weight + bias
    rig.check([ops.Norm(x, rig.recorder.buffer(39), weight, bias, 13, 1e-5, center=True)], expected)


@pytest.mark.parametrize("dim", [20, 150])
def test_attention_with_a_window_a_cap_and_sinks(dim):
    rig, layout = Rig(), PageLayout(DType.float32, 1, dim, dim)
    (q, qs), (k, ks), (v, vs), sinks = rig.input(3 * dim), rig.input(dim), rig.input(dim), rig.random(3)
    pages, age = CacheSlice(0, 0, rig.backend.page_bytes(layout)), np.arange(ROWS)[:, None] - np.arange(ROWS)
    weights = (
        np.exp(3 * np.tanh(0.2 * qs.reshape(ROWS, 3, dim) @ ks.T / 3)) * ((age >= 0) & (age < 9))[:, None]
    )
    expected = weights @ vs / (weights.sum(-1) + np.exp(sinks))[..., None]
    attention = ops.Attention(q, rig.recorder.buffer(3 * dim), pages, layout, 0.2, Window(9), 3.0, sinks)
    rig.check([ops.WriteCache(k, v, pages, layout), attention], expected, [1, 0], pages.num_bytes)


def test_convolution():
    rig = Rig()
    (x, xs), taps, bias = rig.input(21), rig.random(3, 21), rig.random(21)
    expected = bias + sum(np.pad(xs, ((2, 0), (0, 0)))[tap : tap + ROWS] * taps[tap] for tap in range(3))
    op = ops.Convolve(x, rig.recorder.buffer(21), taps, bias, Activation.none, CacheSlice(0, 0, 168))
    rig.check([op], expected, [-1, ROWS, 0], 168)


@pytest.mark.parametrize("tiled", [False, True])
def test_delta_rule(tiled):
    rig = Rig()
    buffers, (q, k, v, g, beta) = zip(*map(rig.input, (10, 10, 28, 4, 4)), strict=True)
    a_log, dt_bias, heads = rig.random(4), rig.random(4), [0, 1, 0, 1] if tiled else [0, 0, 1, 1]
    q, k = (twin.unit(x.reshape(ROWS, 2, 5))[:, heads] for x in (q, k))
    decay = -np.exp(a_log) * np.logaddexp(0, g + dt_bias)
    expected, _ = twin.delta_rule(
        q / 2, k, v.reshape(ROWS, 4, 7), decay, twin.sigmoid(beta), np.zeros((4, 5, 7))
    )
    op = ops.DeltaRule(
        *buffers, rig.recorder.buffer(28), CacheSlice(0, 0, 560), 2, 4, 0.5, a_log, dt_bias, tiled
    )
    rig.check([op], expected, [-1, 5, 1, ROWS, 0], 560)


def test_mamba_scan():
    rig, state, expected = Rig(), np.zeros((2, 7, 5)), []
    buffers, values = zip(*map(rig.input, (14, 5, 5, 2)), strict=True)
    a_log, dt_bias, skip = (rig.random(2) for _ in range(3))
    for x, b, c, dt in zip(*values, strict=True):
        step, x = np.logaddexp(0, dt + dt_bias).clip(0.3, 2), x.reshape(2, 7)
        state = state * np.exp(-np.exp(a_log) * step)[:, None, None] + (step[:, None] * x)[..., None] * b
        expected.append(state @ c + skip[:, None] * x)
    op = ops.MambaScan(
        *buffers, rig.recorder.buffer(14), CacheSlice(0, 0, 280), 1, a_log, dt_bias, skip, 0.3, 2.0
    )
    rig.check([op], np.array(expected), [-1, ROWS, 0], 280)


def test_the_sampler_agrees_with_the_cpu():
    settings = [
        {},
        {"temperature": 1.0, "min_p": 0.1, "logit_bias": {4500: 5.0}},
        {"temperature": 0.7, "top_k": 9, "top_p": 0.8, "processed_logprobs": True},
        {
            "logit_bias": {3: 9.0, 4: 50.0},
            "frequency_penalty": 4.0,
            "min_tokens": 5,
            "end_tokens": frozenset({4}),
        },
        {"temperature": 1.0},  # nothing is allowed
        {"temperature": 1.0},  # the logits hold NaN
    ]
    results = []
    for rig in (Rig(), Rig(CpuBackend(1))):
        rig.recorder.add(ops.Sample(rig.recorder.begin_head(rig.input(5000)[0])))
        rig.inputs[0][5, 2500], step = np.nan, StepInput.empty()
        for seat, each in enumerate(settings):
            step.add_arrival(
                seat, {}, Sampler(tokens=[1, 3, 3], num_prompt_tokens=1, seed=2**63 + seat, **each)
            )
            step.add_output(
                step.add_sequence(seat, [3], 2),
                num_top=4,
                allowed=np.zeros(157, np.int32) if seat == 4 else None,
            )
        results.append(rig.execute(step)[1])
    ours, theirs = results
    assert ours.tokens == theirs.tokens
    assert ours.statuses == theirs.statuses == [Status.OK] * 4 + [Status.NOTHING_ALLOWED, Status.NOT_FINITE]
    for index in range(4):
        np.testing.assert_array_equal(ours.logprobs[index].ids, theirs.logprobs[index].ids)
        np.testing.assert_allclose(ours.logprobs[index].values, theirs.logprobs[index].values, atol=1e-5)
