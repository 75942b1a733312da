"""Mixtures of experts: choosing them, sorting rows by expert, and adding the results."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from sennit.backends.cuda.kernels.common import INFINITY, load_floats, sigmoid, start_next, wait

_CHOICES = constexpr(1024)  # read at a time


@triton.jit
def _best(ranks: tensor, is_open: tensor, indices: tensor) -> tuple[tensor, tensor]:
    """The first of the best open entries, and its rank."""
    top = tl.max(tl.where(is_open, ranks, -INFINITY))
    return tl.min(tl.where(is_open & (ranks == top), indices, indices.shape[0])), top


@triton.jit
def _in_best_groups(
    ranks: tensor,
    experts: tensor,
    EXPERTS: constexpr,
    GROUPS: constexpr,
    TOP_GROUPS: constexpr,
    PAIRS: constexpr,
) -> tensor:
    """A group is as good as its best expert, or with `PAIRS` its two best together."""
    groups, sums = experts // (EXPERTS // GROUPS), tl.zeros(ranks.shape, tl.float32)
    for group in range(GROUPS):
        first, total = _best(ranks, groups == group, experts)
        if PAIRS:
            total += tl.max(tl.where((groups == group) & (experts != first), ranks, -INFINITY))
        sums = tl.where(groups == group, tl.where(total == total, total, -INFINITY), sums)
    is_kept = experts < 0
    for _ in range(TOP_GROUPS):
        first, total = _best(sums, (experts < EXPERTS) & ~is_kept, experts)
        is_kept |= groups == first // (EXPERTS // GROUPS)
    return is_kept


@triton.jit
def choose(
    logits: tensor,
    logits_stride: int,
    bias: tensor,
    expert_scales: tensor,
    choices: tensor,
    weights: tensor,
    weights_stride: int,
    scale: float,
    epsilon: float,
    SIGMOID: constexpr,
    RENORMALIZE: constexpr,
    EXPERTS: constexpr,
    TOP_K: constexpr,
    GROUPS: constexpr,
    TOP_GROUPS: constexpr,
    PAIRS: constexpr,
    OVERLAP: constexpr,
) -> None:
    start_next(OVERLAP)
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(EXPERTS))
    is_open = experts < EXPERTS
    wait(OVERLAP)
    ranks = tl.load(logits + row * logits_stride + experts, is_open, -INFINITY)
    scores = sigmoid(ranks) if SIGMOID else tl.exp(ranks - tl.max(ranks))
    if bias is not None:
        ranks = scores + tl.load(bias + experts, is_open, 0.0)
    ranks = tl.where(ranks == ranks, ranks, -INFINITY)  # a row of NaN must still name experts that exist
    if TOP_GROUPS < GROUPS:
        is_open &= _in_best_groups(ranks, experts, EXPERTS, GROUPS, TOP_GROUPS, PAIRS)
    order = tl.full(experts.shape, -1, tl.int32)
    for choice in range(TOP_K):
        best, _ = _best(ranks, is_open, experts)
        order = tl.where(experts == best, choice, order)
        is_open &= experts != best
    if RENORMALIZE:
        scores /= tl.sum(tl.where(order >= 0, scores, 0.0)) + epsilon
    elif not SIGMOID:
        scores /= tl.sum(scores)
    if expert_scales is not None:
        scores *= tl.load(expert_scales + experts, experts < EXPERTS, 0.0)
    tl.store(choices + row * TOP_K + order, experts, order >= 0)
    tl.store(weights + row * weights_stride + order, scores * scale, order >= 0)


@triton.jit(do_not_specialize=["num_rows"])
def place(
    choices: tensor,
    offsets: tensor,
    places: tensor,
    places_stride: int,
    num_rows: int,
    TOP_K: constexpr,
    OVERLAP: constexpr,
) -> None:
    """A counting sort, with a program for each expert and one for the end."""
    start_next(OVERLAP)
    expert, count, block = tl.program_id(0), num_rows * TOP_K, tl.arange(0, _CHOICES)
    wait(OVERLAP)
    start = expert * 0
    for first in range(0, count, _CHOICES):
        start += tl.sum(
            (tl.load(choices + first + block, first + block < count, expert) < expert).to(tl.int32)
        )
    tl.store(offsets + expert, start)
    for first in range(0, count, _CHOICES):
        items = first + block
        is_own = (tl.load(choices + items, items < count, -1) == expert).to(tl.int32)
        tl.store(
            places + items // TOP_K * places_stride + items % TOP_K,
            start + tl.cumsum(is_own, 0) - 1,
            is_own > 0,
        )
        start += tl.sum(is_own)


@triton.jit
def scatter(
    x: tensor,
    x_stride: int,
    out: tensor,
    out_stride: int,
    places: tensor,
    places_stride: int,
    weights: tensor,
    weights_stride: int,
    TOP_K: constexpr,
    WIDTH: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    start_next(OVERLAP)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait(OVERLAP)
    value = load_floats(x + row * x_stride + columns, columns < WIDTH)
    for choice in tl.static_range(TOP_K):
        target = tl.load(places + row * places_stride + choice).to(tl.int64)
        weighed = value if weights is None else value * tl.load(weights + row * weights_stride + choice)
        tl.store(out + target * out_stride + columns, weighed, columns < WIDTH)


@triton.jit
def combine(
    x: tensor,
    x_stride: int,
    out: tensor,
    out_stride: int,
    places: tensor,
    places_stride: int,
    weights: tensor,
    weights_stride: int,
    scale: float,
    TOP_K: constexpr,
    WIDTH: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    start_next(OVERLAP)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait(OVERLAP)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        source = tl.load(places + row * places_stride + choice).to(tl.int64)
        value = load_floats(x + source * x_stride + columns, columns < WIDTH)
        total += value if weights is None else value * tl.load(weights + row * weights_stride + choice)
    targets = out + row * out_stride + columns
    tl.store(targets, load_floats(targets, columns < WIDTH) + total * scale, columns < WIDTH)
