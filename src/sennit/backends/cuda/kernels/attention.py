"""Paged attention. A page is [head, token, key channel], and then the same for values.

Page p of a sequence always belongs to split p % SPLITS, whose pages are taken in order, and the splits are
merged in order. So a row gets the same sums in prefill and in decode, and the grid ignores the context's length.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from sennit.backends.cuda.kernels import records
from sennit.backends.cuda.kernels.common import (
    activate,
    dot,
    load_floats,
    start_next,
    wait,
    wait_then_start_next,
)
from sennit.backends.cuda.kernels.records import PAGE_TOKENS

# Finite, so that a page of which a row sees nothing rescales its sums by exactly 1.
_LOWEST = constexpr(-1e30)


@triton.jit
def _first_key(position: tensor, SLIDING: constexpr, CHUNK: constexpr) -> tensor:
    first = position * 0
    if SLIDING:
        first = tl.maximum(first, position + 1 - SLIDING)
    if CHUNK:
        first = tl.maximum(first, position - position % CHUNK)
    return first


@triton.jit
def _store_head(source: tensor, target: tensor, is_stored: tensor, DIM: constexpr) -> None:
    channels = tl.arange(0, triton.next_power_of_2(DIM))
    tl.store(target + channels, tl.load(source + channels, channels < DIM), (channels < DIM) & is_stored)


@triton.jit(do_not_specialize=["track"])
def write_cache(
    step: tensor,
    keys: tensor,
    keys_stride: int,
    values: tensor,
    values_stride: int,
    pages: tensor,
    pages_stride: int,
    track: int,
    HEADS: constexpr,
    KEY_DIM: constexpr,
    VALUE_DIM: constexpr,
    OVERLAP: constexpr,
) -> None:
    start_next(OVERLAP)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    unit, place = records.find_page(step, row, track)
    page, token = pages + unit * pages_stride, head * PAGE_TOKENS + place
    wait(OVERLAP)
    _store_head(keys + row * keys_stride + head * KEY_DIM, page + token * KEY_DIM, unit >= 0, KEY_DIM)
    if values is not None:
        target = page + HEADS * PAGE_TOKENS * KEY_DIM + token * VALUE_DIM
        _store_head(values + row * values_stride + head * VALUE_DIM, target, unit >= 0, VALUE_DIM)


@triton.jit(do_not_specialize=["track"])
def attend(
    step: tensor,
    queries: tensor,
    queries_stride: int,
    pages: tensor,
    pages_stride: int,
    partials: tensor,  # [row, query head, split, value channel]
    softmaxes: tensor,  # [row, query head, split, (largest score, total weight)]
    track: int,
    scale: float,
    SOFTCAP: constexpr,
    SLIDING: constexpr,
    CHUNK: constexpr,
    HEADS: constexpr,
    GROUP: constexpr,
    KEY_DIM: constexpr,
    VALUE_DIM: constexpr,
    LATENT: constexpr,
    SPLITS: constexpr,
    QUERIES: constexpr,
    KEY_BLOCK: constexpr,
    VALUE_BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    """A program takes `QUERIES` (row, query head) pairs of a chunk, for one key head and one split.

    The grid is (chunks, tiles of pairs, heads * blocks of values * splits).
    """
    sequence, offset, num_rows = records.read_chunk(step, tl.program_id(0))
    first_pair = tl.program_id(1) * QUERIES
    split, head = tl.program_id(2) % SPLITS, tl.program_id(2) // SPLITS % HEADS
    channels = tl.program_id(2) // (SPLITS * HEADS) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    first_row = tl.load(sequence + records.FIRST_ROW) + offset
    start = tl.load(records.row_record(step, first_row) + records.POSITION)
    table, _ = records.read_table(step, sequence, track)
    earliest = _first_key(start + first_pair // GROUP, SLIDING, CHUNK)
    latest = start + tl.minimum((first_pair + (QUERIES - 1)) // GROUP, num_rows - 1)
    first_page = earliest // PAGE_TOKENS
    first_page += (split + SPLITS - first_page % SPLITS) % SPLITS
    wait_then_start_next(OVERLAP)
    if (first_pair >= num_rows * GROUP) | (first_page * PAGE_TOKENS > latest):
        return

    pairs = first_pair + tl.arange(0, QUERIES)
    has_pair, positions = pairs < num_rows * GROUP, start + pairs // GROUP
    rows, query_heads = (first_row + pairs // GROUP).to(tl.int64), head * GROUP + pairs % GROUP
    first_keys = _first_key(positions, SLIDING, CHUNK)
    tokens, depth = tl.arange(0, PAGE_TOKENS), tl.arange(0, KEY_BLOCK)[None, :]
    query_rows = (queries + rows * queries_stride + query_heads * KEY_DIM)[:, None] + depth
    dtype: constexpr = pages.dtype.element_ty
    if KEY_DIM <= KEY_BLOCK:
        query = tl.load(query_rows, has_pair[:, None] & (depth < KEY_DIM), 0.0).to(dtype)
    largest = tl.full((QUERIES,), _LOWEST, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, VALUE_BLOCK), tl.float32)
    for index in range(first_page, latest // PAGE_TOKENS + 1, SPLITS):
        page = pages + tl.load(table + index).to(tl.int64) * pages_stride
        keys_at = index * PAGE_TOKENS + tokens
        is_stored = ((keys_at >= earliest) & (keys_at <= latest))[:, None]
        stored = (head * PAGE_TOKENS + tokens)[:, None]
        key_rows = page + stored * KEY_DIM
        scores = tl.zeros((QUERIES, PAGE_TOKENS), tl.float32)
        if KEY_DIM <= KEY_BLOCK:
            scores = dot(
                query, tl.trans(tl.load(key_rows + depth, is_stored & (depth < KEY_DIM), 0.0)), scores
            )
        else:
            for first in range(0, KEY_DIM, KEY_BLOCK):
                has_channel = depth + first < KEY_DIM
                part = tl.load(query_rows + first, has_pair[:, None] & has_channel, 0.0).to(dtype)
                scores = dot(
                    part, tl.trans(tl.load(key_rows + depth + first, is_stored & has_channel, 0.0)), scores
                )
        value_rows = key_rows if LATENT else page + HEADS * PAGE_TOKENS * KEY_DIM + stored * VALUE_DIM
        values = tl.load(value_rows + channels[None, :], is_stored & (channels < VALUE_DIM)[None, :], 0.0)
        scores *= scale
        if SOFTCAP != 0:
            scores = activate(scores / SOFTCAP, "tanh") * SOFTCAP
        is_seen = (keys_at[None, :] >= first_keys[:, None]) & (keys_at[None, :] <= positions[:, None])
        raised = tl.maximum(largest, tl.max(tl.where(is_seen, scores, _LOWEST), 1))
        weights, kept = tl.where(is_seen, tl.exp(scores - raised[:, None]), 0.0), tl.exp(largest - raised)
        total = total * kept + tl.sum(weights, 1)
        mixed = dot(weights.to(dtype), values, mixed * kept[:, None])
        largest = raised

    parts = (rows * (HEADS * GROUP) + query_heads) * SPLITS + split
    tl.store(
        partials + parts[:, None] * VALUE_DIM + channels[None, :],
        mixed,
        has_pair[:, None] & (channels < VALUE_DIM)[None, :],
    )
    tl.store(softmaxes + parts * 2, largest, has_pair)
    tl.store(softmaxes + parts * 2 + 1, total, has_pair)


@triton.jit
def merge(
    step: tensor,
    partials: tensor,
    softmaxes: tensor,
    sinks: tensor,
    gate: tensor,
    gate_stride: int,
    out: tensor,
    out_stride: int,
    GATE_ACTIVATION: constexpr,
    SLIDING: constexpr,
    CHUNK: constexpr,
    VALUE_DIM: constexpr,
    SPLITS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Joins the splits of one row and query head, and multiplies by its gate."""
    start_next(OVERLAP)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    record = records.row_record(step, row)
    position, sequence = (
        tl.load(record + records.POSITION),
        records.sequence_record(step, tl.load(record + records.ROW_SEQUENCE)),
    )
    first_page = _first_key(position, SLIDING, CHUNK) // PAGE_TOKENS
    splits, channels = tl.arange(0, SPLITS), tl.arange(0, triton.next_power_of_2(VALUE_DIM))
    is_used = first_page + (splits + SPLITS - first_page % SPLITS) % SPLITS <= position // PAGE_TOKENS
    is_live, has_channel = tl.load(sequence + records.NUM_ROWS) > 0, channels < VALUE_DIM
    is_used &= is_live
    parts = (row * tl.num_programs(1) + head) * SPLITS + splits
    wait(OVERLAP)
    tops = tl.load(softmaxes + parts * 2, is_used, _LOWEST)
    totals = tl.load(softmaxes + parts * 2 + 1, is_used, 0.0)
    mixed = tl.load(
        partials + parts[:, None] * VALUE_DIM + channels[None, :],
        is_used[:, None] & has_channel[None, :],
        0.0,
    )
    if gate is not None:
        gates = load_floats(gate + row * gate_stride + head * VALUE_DIM + channels, has_channel)
    largest = tl.max(tops)
    if sinks is not None:
        largest = tl.maximum(largest, tl.load(sinks + head))
    shares = tl.exp(tops - largest)
    total = tl.sum(shares * totals)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head) - largest)
    result = tl.sum(mixed * shares[:, None], 0) / tl.where(is_live, total, 1.0)
    if gate is not None:
        result *= activate(gates, GATE_ACTIVATION)
    tl.store(out + row * out_stride + head * VALUE_DIM + channels, result, has_channel)
