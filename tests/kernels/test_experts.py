from dataclasses import asdict, dataclass

import numpy as np
import pytest

from sennit import _native
from sennit._native import Activation, DType
from tests.kernels.rig import (
    ACTIVATIONS,
    CARRIERS,
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    batch_of,
    buffer,
    pool_of,
    read,
    rounded,
    run,
    zeros,
)

ROWS, HIDDEN, WIDTH, EXPERTS, TOP_K = 29, 37, 45, 21, 3


@dataclass
class Routing:
    sigmoid: bool = False
    renormalize: bool = False
    scale: float = 1.0
    bias: np.ndarray | None = None
    groups: int = 1
    top_groups: int = 1
    weigh_inputs: bool = False
    group_experts: int = 2
    epsilon: float = 1e-20
    expert_scales: np.ndarray | None = None

    def twin(self, logits):
        """Each row's experts, best first, and their weights."""
        softmax = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
        scores = ACTIVATIONS[Activation.sigmoid](logits) if self.sigmoid else softmax
        ranks = (scores + (0 if self.bias is None else self.bias)).reshape(len(logits), self.groups, -1)
        group_order = np.argsort(-np.sort(ranks)[..., -self.group_experts :].sum(-1))
        ranks[np.argsort(group_order) >= self.top_groups] = -np.inf
        chosen = np.argsort(-ranks.reshape(logits.shape), kind="stable")[:, :TOP_K]
        weights = np.take_along_axis(scores, chosen, 1)
        weights /= weights.sum(1, keepdims=True) + self.epsilon if self.renormalize else 1
        return chosen, self.scale * weights * (
            1 if self.expert_scales is None else self.expert_scales[chosen]
        )


BIAS = np.linspace(-0.3, 0.3, EXPERTS, dtype=np.float32)
ROUTINGS = {
    "softmax": Routing(),
    "renormalized": Routing(renormalize=True),
    "weighed inputs": Routing(sigmoid=True, weigh_inputs=True),
    "biased": Routing(True, True, 2.5, BIAS),
    "grouped": Routing(True, True, 2.5, BIAS, groups=7, top_groups=2),
    "grouped by the best": Routing(groups=7, top_groups=2, group_experts=1),
    "damped": Routing(True, True, epsilon=0.5),
    "scaled by expert": Routing(renormalize=True, expert_scales=1 + BIAS),
}


@pytest.fixture(params=ROUTINGS)
def routing(request):
    return ROUTINGS[request.param]


class Routed:
    """A plan that starts with a routing op."""

    def __init__(self, kernels, logits, x, routing, dtype=DType.float32):
        self.rows, self.plan = len(x), _native.Plan(kernels, len(x))
        self.sorted = zeros(len(x) * TOP_K, HIDDEN, CARRIERS[dtype])
        self.offsets, self.places = zeros(1, EXPERTS + 1, np.int32), zeros(len(x), TOP_K, np.int32)
        self.weights = zeros(len(x), TOP_K)
        tables = self.offsets, self.places, self.weights
        self.plan.route(buffer(logits), buffer(x), self.sorted, *tables, **asdict(routing))

    def run(self, threads=1):
        """Returns the experts that were chosen."""
        self.plan.run(pool_of(threads), batch_of([0] * self.rows))
        assert sorted(self.places.ravel()) == list(range(self.rows * TOP_K))
        return np.searchsorted(self.offsets[0], self.places, "right") - 1


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32).astype(np.float64)


def gated_experts(kernels, dtype, weights):
    matrix = _native.Matrix(kernels, dtype, WIDTH, HIDDEN, EXPERTS, gated=True)
    matrix.attach(_native.Memory(matrix.nbytes, False).view())
    for expert, half in np.ndindex(EXPERTS, 2):
        run(kernels, "pack", buffer(weights[expert, half]), matrix, group=expert, up=bool(half))
    return matrix


def test_rows_go_to_the_twins_experts(kernels, rng, routing):
    logits, x = 2 * normal(rng, ROWS, EXPERTS), normal(rng, ROWS, HIDDEN)
    routed, (chosen, weights) = Routed(kernels, logits, x, routing), routing.twin(logits)
    np.testing.assert_array_equal(routed.run(), chosen)
    assert_close(routed.weights, weights)
    factors = weights if routing.weigh_inputs else np.ones_like(weights)
    assert_close(routed.sorted[routed.places], x[:, None] * factors[..., None])


@pytest.mark.parametrize("weighed", [True, False])
def test_experts_and_their_sum_match_the_twin(kernels, dtype, rng, weighed):
    routing, input_dtype = Routing(renormalize=True), kernels.input_dtype(dtype)
    logits, stream = normal(rng, ROWS, EXPERTS), normal(rng, ROWS, WIDTH)
    logits[:, 4], logits[:, [0, 9, -1]] = 3, -50  # an expert that takes every row, and three that take none
    x = rounded(normal(rng, ROWS, HIDDEN), input_dtype)
    experts = rounded(normal(rng, EXPERTS * 2 * WIDTH, HIDDEN) / 6, dtype).reshape(EXPERTS, 2, WIDTH, HIDDEN)
    matrix = gated_experts(kernels, dtype, experts)

    def compute(rows, threads):
        routed, out = Routed(kernels, logits[rows], x[rows], routing, input_dtype), buffer(stream[rows])
        results = zeros(len(routed.sorted), WIDTH)
        routed.plan.linear(routed.sorted, matrix, results, activation=Activation.silu, offsets=routed.offsets)
        routed.plan.combine(results, routed.places, routed.weights if weighed else None, out, 0.5)
        routed.run(threads)
        return out

    chosen, weights = routing.twin(logits)
    gate, up = np.einsum("rchoi,ri->hrco", experts[chosen], x)
    results = ACTIVATIONS[Activation.silu](gate) * up * (weights[..., None] if weighed else 1)
    assert_close(compute(slice(ROWS), 1), stream + 0.5 * results.sum(1), error=1e-5)
    assert_rows_are_independent(compute, ROWS)


def test_each_expert_has_its_own_biases_inside_the_clamps(kernels, rng):
    routing, logits, x = Routing(), normal(rng, ROWS, EXPERTS), normal(rng, ROWS, HIDDEN)
    experts, biases = normal(rng, EXPERTS, 2, WIDTH, HIDDEN), normal(rng, 2, EXPERTS, WIDTH)
    routed, results = Routed(kernels, logits, x, routing), zeros(ROWS * TOP_K, WIDTH)
    matrix, bias = gated_experts(kernels, DType.float32, experts), buffer(biases.reshape(2, -1))
    routed.plan.linear(routed.sorted, matrix, results, bias, Activation.clamped_gate, offsets=routed.offsets)
    chosen = routed.run()
    gate, up = np.einsum("rchoi,ri->hrco", experts[chosen], x) + biases[:, chosen]
    assert gate.max() > 7 and up.max() > 7 and up.min() < -7
    expected = ACTIVATIONS[Activation.clamped_gate](gate) * ACTIVATIONS[Activation.clamped_up](up)
    assert_close(results[routed.places], expected, error=1e-4)


def test_logits_that_are_not_finite_stay_in_their_rows(kernels, rng, routing):
    logits, x = normal(rng, ROWS, EXPERTS), normal(rng, ROWS, HIDDEN)
    clean = Routed(kernels, logits, x, routing)
    logits[0], logits[1, ::2], logits[2], logits[3] = np.nan, np.nan, np.inf, -np.inf
    routed = Routed(kernels, logits, x, routing)
    chosen = routed.run()
    assert all(len(set(row)) == TOP_K and set(row) <= set(range(EXPERTS)) for row in chosen)
    assert np.isnan(read(routed.weights[0])).all()
    assert_same_bits(chosen[4:], clean.run()[4:])
    assert_same_bits(routed.weights[4:], clean.weights[4:])


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_a_nan_of_either_sign_reaches_the_weights(kernels, nan):
    logits = np.zeros((1, EXPERTS), np.float32)
    logits[0, 5] = nan
    routed = Routed(kernels, logits, np.ones((1, HIDDEN)), Routing())
    assert routed.run()[0, 0] == 5 and np.isnan(read(routed.weights)[0, 0])


def test_ties_go_to_the_first_experts(kernels):
    routed = Routed(kernels, np.zeros((1, EXPERTS)), np.ones((1, HIDDEN)), Routing())
    assert routed.run().tolist() == [[0, 1, 2]]


def test_impossible_choices_and_foreign_tables_are_refused(kernels):
    logits, x = np.zeros((ROWS, EXPERTS)), np.zeros((ROWS, HIDDEN))
    for groups, top_groups in [(2, 1), (3, 4), (21, 2), (0, 0)]:
        with pytest.raises(ValueError, match="can't choose"):
            Routed(kernels, logits, x, Routing(groups=groups, top_groups=top_groups))
    routed, results = Routed(kernels, logits, x, Routing()), zeros(ROWS * TOP_K, WIDTH)
    matrix = gated_experts(kernels, DType.float32, np.zeros((EXPERTS, 2, WIDTH, HIDDEN)))
    with pytest.raises(ValueError, match="offsets must come from"):
        routed.plan.linear(routed.sorted, matrix, results, offsets=routed.offsets.copy())
    with pytest.raises(ValueError, match="a row for each choice"):
        routed.plan.linear(routed.sorted, matrix, results[:-1], offsets=routed.offsets)
    with pytest.raises(ValueError, match="places must come from"):
        routed.plan.combine(results, routed.places.copy(), None, zeros(ROWS, WIDTH))
    with pytest.raises(ValueError, match="sorted is"):
        routed.plan.combine(results[:-1], routed.places, None, zeros(ROWS, WIDTH))
