"""The ops with a state. Each case runs a mixed batch, then goes on from the states that it stored."""

import numpy as np
import pytest

from sennit import _native
from sennit._native import Activation
from tests.kernels.rig import ACTIVATIONS, assert_close, assert_same_bits, buffer, read, run, zeros
from tests.ops import twin

ROWS, SLOTS = 150, 8


class Convolve:
    def __init__(self, rng, channels, taps, activation, has_bias):
        self.x, self.taps = (buffer(rng.normal(size=(rows, channels))) for rows in (ROWS, taps))
        self.bias = buffer(rng.normal(size=channels)) if has_bias else None
        self.activation, self.width, self.floats = activation, channels, (taps - 1) * channels

    def call(self, rows, out, states):
        return "convolve", self.x[rows], out, self.taps, self.bias, self.activation, states, 0

    def twin(self):
        x = np.pad(read(self.x), [(len(self.taps) - 1, 0), (0, 0)])
        total = sum(x[i : i + ROWS] * tap for i, tap in enumerate(read(self.taps)))
        return ACTIVATIONS[self.activation](total + (0 if self.bias is None else read(self.bias)))


class Mamba:
    def __init__(self, rng, heads, head_dim, groups, state_dim, limits):
        self.width, self.floats = heads * head_dim, heads * head_dim * state_dim
        self.x, self.dt = (buffer(rng.normal(size=(ROWS, columns))) for columns in (self.width, heads))
        self.b, self.c = (buffer(rng.normal(0, state_dim**-0.25, (ROWS, groups * state_dim))) for _ in "bc")
        self.per_head = [buffer(rng.normal(mean, 1, heads)) for mean in (-1, -1, 0)]
        self.heads, self.groups, self.limits = heads, groups, limits

    def call(self, rows, out, states):
        inputs = (x[rows] for x in (self.x, self.b, self.c, self.dt))
        return "mamba_scan", *inputs, out, states, 0, self.groups, *self.per_head, *self.limits

    def twin(self):
        a_log, dt_bias, skip = (read(values)[0] for values in self.per_head)
        steps = np.clip(np.logaddexp(0, read(self.dt) + dt_bias), *self.limits)
        x = read(self.x).reshape(ROWS, self.heads, -1)
        b, c = (
            read(y).reshape(ROWS, self.groups, -1).repeat(self.heads // self.groups, 1)
            for y in (self.b, self.c)
        )
        state, out = 0, x * skip[:, None]
        for t, step in enumerate(steps):
            state = state * np.exp(-np.exp(a_log) * step)[:, None, None]
            state = state + np.einsum("hn,h,hp->hnp", b[t], step, x[t])
            out[t] += np.einsum("hnp,hn->hp", state, c[t])
        return out.reshape(ROWS, -1)


class Delta:
    """With packed states, as the models run it. The tests of sennit.ops cover the flags."""

    def __init__(self, rng, key_dim, value_dim, gates):
        self.width, self.floats, self.shape = 2 * value_dim, 2 * key_dim * value_dim, (2, key_dim, value_dim)
        widths = (key_dim, key_dim, self.width, 2 * gates, 2)
        self.inputs = [buffer(rng.normal(size=(ROWS, columns))) for columns in widths]
        self.inputs[3][:] = -np.abs(self.inputs[3]) / 20

    def call(self, rows, out, states):
        inputs = (x[rows] for x in self.inputs)
        return "delta_rule", *inputs, out, states, 0, 1, 2, 1.0, True, None, None, 0.0, 1.0

    def twin(self):
        q, k, v, g, beta = map(read, self.inputs)
        q, k, v, g = (
            twin.unit(q[:, None]),
            twin.unit(k[:, None]),
            v.reshape(ROWS, 2, -1),
            g.reshape(ROWS, 2, -1),
        )
        return twin.delta_rule(q, k, v, g, twin.sigmoid(beta), np.zeros(self.shape))[0].reshape(ROWS, -1)


CASES = [
    (Convolve, 531, 4, Activation.silu, False),
    (Convolve, 7, 2, Activation.none, True),
    (Convolve, 33, 9, Activation.gelu, True),
    (Convolve, 5, 1, Activation.silu, True),
    (Mamba, 6, 23, 1, 5, (0, np.inf)),
    (Mamba, 4, 32, 2, 16, (0.1, 0.5)),
    (Mamba, 150, 1, 1, 3, (0, np.inf)),
    (Delta, 19, 141, 1),
    (Delta, 16, 32, 16),
]


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0].__name__}-{case[1]}")
def case(request, rng):
    kind, *sizes = request.param
    return kind(rng, *sizes)


def step(kernels, case, states, *sequences, threads=1):
    """Each sequence is its first row of the case's inputs, its end and its state table."""
    batch = _native.Batch()
    for first, end, table in sequences:
        batch.add_sequence([0] * (end - first), first, [table])
    rows = np.concatenate([np.arange(first, end) for first, end, _ in sequences])
    out = zeros(len(rows), case.width)
    run(kernels, *case.call(rows, out, states), batch=batch, rows=len(rows), threads=threads)
    return out, rows


def dirty_states(case):
    return buffer(np.full((SLOTS, case.floats), np.nan))


def test_a_sequence_matches_the_twin(kernels, case):
    out, _ = step(kernels, case, dirty_states(case), (0, ROWS, [-1]))
    assert_close(out, case.twin(), error=1e-5)


@pytest.mark.parametrize("threads", [1, 3])
def test_going_on_from_a_stored_state_changes_no_bit(kernels, case, threads):
    states = dirty_states(case)
    whole, _ = step(kernels, case, states, (0, ROWS, [-1]))
    for sequences in (
        [(0, 1, [-1, 1, 0]), (0, 130, [-1, 2, 1, 64, 2, 65, 3, 65, 4, 130, 5])],
        [
            (1, 2, [0, 1, 0]),
            (2, 70, [1, 1, 6, 68, 1]),
            (64, 66, [2]),
            (65, ROWS, [3]),
            (65, 66, [4]),
            (130, 131, [5]),
        ],
        [(2, 9, [0]), (70, 79, [1]), (3, 9, [6]), (64, 70, [2])],
    ):
        out, rows = step(kernels, case, states, *sequences, threads=threads)
        assert_same_bits(out, whole[rows])
    assert np.isnan(states[7]).all()


def test_bad_state_tables_are_refused_before_any_store(kernels, case):
    states = dirty_states(case)
    for cause, tables in {
        "no state table": [[], [0, 1]],
        "starts from slot": [[-2], [SLOTS]],
        "names slot": [[0, 1, -1], [0, 1, SLOTS]],
        "in order": [[0, 0, 1], [0, 6, 1], [0, 3, 1, 2, 2], [0, 2, 0, 5, 1]],
    }.items():
        for table in tables:
            with pytest.raises(ValueError, match=cause):
                step(kernels, case, states, (0, 5, [-1, 5, 7]), (0, 5, table))
    assert np.isnan(states).all()
    with pytest.raises(ValueError, match="states must be rows of"):
        step(kernels, case, zeros(SLOTS, case.floats + 1), (0, 5, [-1]))


def test_groups_of_very_different_scale_are_normed_apart(kernels, rng):
    case = Mamba(rng, 6, 7, 2, 5, (0, np.inf))
    case.x[:, :21] *= 1e4
    scanned, _ = step(kernels, case, dirty_states(case), (0, ROWS, [-1]))
    gate, weight, out = buffer(rng.normal(size=(ROWS, 42))), buffer(rng.normal(size=42)), zeros(ROWS, 42)
    run(kernels, "norm", scanned, out, weight, None, 21, 1e-5, False, gate, Activation.silu, True, rows=ROWS)
    gated = (case.twin() * ACTIVATIONS[Activation.silu](read(gate))).reshape(ROWS, 2, 21)
    normed = gated / np.sqrt((gated**2).mean(-1, keepdims=True) + 1e-5)
    assert_close(out, normed.reshape(ROWS, 42) * read(weight), error=1e-5)
