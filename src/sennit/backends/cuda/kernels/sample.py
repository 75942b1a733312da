"""Logit processing, sampling and logprobs, with the filters and the random numbers of the CPU's sampler.

The vocabulary is cut into fixed blocks. Wide kernels leave sums by block, and narrow ones add those in order.
A token's weight is exp((logit - largest) / temperature), and the filters keep the weights that reach a bound.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from sennit.backends.cuda.kernels import records
from sennit.backends.cuda.kernels.common import INFINITY, start_next, wait
from sennit.backends.cuda.kernels.records import read_float

# `sums` is [output, one of these, block]. From MEASURES on, it holds the measure at each candidate bound.
RAW_LARGEST, RAW_TOTAL, LARGEST, MASS, MEASURES = map(constexpr, range(5))
CANDIDATES = constexpr(16)
NUM_SUMS = constexpr(MEASURES + CANDIDATES)
# `searches` is [output, one of these], in float64.
BOUND, BITS, GOAL, SEARCH_WORDS = map(constexpr, range(4))
# Positive floats are ordered as their bits are, and each round of a search settles four.
SHIFTS = (27, 23, 19, 15, 11, 7, 3, 0)
_SMALLEST, _GREATEST = constexpr(2.0**-126), constexpr(3.4028234663852886e38)
_LISTED = constexpr(256)  # tokens of a list that are read at a time


@triton.jit
def _begin(step: tensor, first_output: int, OVERLAP: constexpr) -> tuple[tensor, tensor, tensor, tensor]:
    """The row of logits, its output's record, its sampler's, and whether it is idle."""
    start_next(OVERLAP)
    row = tl.program_id(0)
    output = records.output_record(step, first_output + row)
    sampler, is_idle = (
        step + tl.load(output + records.SAMPLER),
        tl.load(output + records.TARGET) == records.IDLE,
    )
    wait(OVERLAP)
    return row.to(tl.int64), output, sampler, is_idle


@triton.jit
def _by_block(sums: tensor, row: tensor, KIND: constexpr, other: float, BLOCKS: constexpr) -> tensor:
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    return tl.load(sums + (row * NUM_SUMS + KIND) * BLOCKS + blocks, blocks < BLOCKS, other)


@triton.jit
def _largest(logits: tensor) -> tensor:
    """Infinity if any is NaN."""
    return tl.max(tl.where(logits == logits, logits, INFINITY))


@triton.jit
def _is_greedy(sampler: tensor) -> tensor:
    return read_float(sampler + records.TEMPERATURE) < _SMALLEST


@triton.jit
def _tempered(logits: tensor, largest: tensor, sampler: tensor) -> tensor:
    temperature = tl.where(_is_greedy(sampler), 1.0, read_float(sampler + records.TEMPERATURE))
    return (logits - largest) * tl.div_rn(1.0, temperature)


@triton.jit
def _listed(
    entries: tensor, first: tensor, count: tensor, block: tensor, BLOCK: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Some places of a list, their tokens, and which of those are in this block."""
    places = first + tl.arange(0, _LISTED)
    tokens = tl.load(entries + places, places < count, 0)
    return places, tokens, (places < count) & (tokens // BLOCK == block)


@triton.jit
def _penalize(
    logits: tensor,
    counts: tensor,
    step: tensor,
    output: tensor,
    sampler: tensor,
    block: tensor,
    BLOCK: constexpr,
) -> tensor:
    """`counts` is scratch memory. Bit 30 says that a token has occurred, and the rest how often in the reply."""
    history, length = step + tl.load(output + records.HISTORY), tl.load(output + records.LENGTH)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    tl.debug_barrier()
    tl.store(counts + tokens, 0)
    tl.debug_barrier()
    for first in range(0, length, _LISTED):
        places, seen, is_here = _listed(history, first, length, block, BLOCK)
        tl.atomic_or(counts + seen, tl.full(seen.shape, 1 << 30, tl.int32), is_here, sem="relaxed")
        tl.atomic_add(
            counts + seen, 1, is_here & (places >= tl.load(sampler + records.PROMPT_LENGTH)), sem="relaxed"
        )
    tl.debug_barrier()
    found = tl.load(counts + tokens, volatile=True)
    tl.debug_barrier()
    repeats, repetition = (found & ((1 << 30) - 1)).to(tl.float32), read_float(sampler + records.REPETITION)
    lowered = tl.where(logits > 0, tl.div_rn(logits, repetition), logits * repetition)
    presence = tl.where(repeats > 0, read_float(sampler + records.PRESENCE), 0.0)
    lowered -= read_float(sampler + records.FREQUENCY) * repeats + presence
    return tl.where(found == 0, logits, tl.where(lowered > _GREATEST, _GREATEST, lowered))


@triton.jit(do_not_specialize=["first_output"])
def process(
    step: tensor,
    logits: tensor,
    logits_stride: int,
    processed: tensor,
    sums: tensor,
    searches: tensor,
    first_output: int,
    VOCAB: constexpr,
    BLOCKS: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Applies the grammar, the biases, min_tokens and the penalties. `processed` has whole blocks."""
    row, output, sampler, is_idle = _begin(step, first_output, OVERLAP)
    if is_idle:
        return
    block = tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * logits_stride + tokens, tokens < VOCAB, -INFINITY)
    own_sums, own = sums + row * NUM_SUMS * BLOCKS + block, processed + row * (BLOCKS * BLOCK)
    largest = _largest(values)
    tl.store(own_sums + RAW_LARGEST * BLOCKS, largest)
    tl.store(own_sums + RAW_TOTAL * BLOCKS, tl.sum(tl.exp(values - tl.maximum(largest, -_GREATEST))))

    allowed = tl.load(output + records.ALLOWED)
    if allowed != 0:
        words = tl.load(step + allowed + tokens // 32, tokens < VOCAB, 0)
        values = tl.where((words >> (tokens % 32)) & 1 != 0, values, -INFINITY)
    ends, num_ends = sampler + records.SAMPLER_WORDS, tl.load(sampler + records.NUM_ENDS)
    num_biased = tl.load(sampler + records.NUM_BIASED)
    num_banned = tl.where(
        tl.load(output + records.LENGTH) < tl.load(sampler + records.MIN_LENGTH), num_ends, 0
    )
    if num_biased + num_banned > 0:
        tl.store(own + tokens, values)
        tl.debug_barrier()
        for first in range(0, num_biased, _LISTED):
            places, listed, is_here = _listed(ends + num_ends, first, num_biased, block, BLOCK)
            biases = tl.load(ends + num_ends + num_biased + places, is_here, 0).to(tl.float32, bitcast=True)
            tl.store(own + listed, tl.load(own + listed, is_here, 0.0) + biases, is_here)
        tl.debug_barrier()
        for first in range(0, num_banned, _LISTED):
            places, listed, is_here = _listed(ends, first, num_banned, block, BLOCK)
            tl.store(own + listed, -INFINITY, is_here)
        tl.debug_barrier()
        values = tl.load(own + tokens)
    is_plain = (read_float(sampler + records.PRESENCE) == 0) & (read_float(sampler + records.FREQUENCY) == 0)
    if (read_float(sampler + records.REPETITION) != 1) | ~is_plain:
        values = _penalize(values, own.to(tl.pointer_type(tl.int32)), step, output, sampler, block, BLOCK)
    tl.store(own + tokens, values)
    tl.store(own_sums + LARGEST * BLOCKS, _largest(values))
    if block == 0:
        floor = tl.maximum(read_float(sampler + records.MIN_P), _SMALLEST)
        tl.store(searches + row * SEARCH_WORDS + BOUND, tl.where(_is_greedy(sampler), 0.0, floor))
        tl.store(searches + row * SEARCH_WORDS + BITS, 0.0)


@triton.jit
def _block_logits(
    processed: tensor, row: tensor, block: tensor, BLOCKS: constexpr, BLOCK: constexpr
) -> tensor:
    return tl.load(processed + (row * BLOCKS + block) * BLOCK + tl.arange(0, BLOCK))


@triton.jit
def _is_filtered(sampler: tensor, BY_COUNT: constexpr) -> tensor:
    is_set = tl.load(sampler + records.TOP_K) > 0 if BY_COUNT else read_float(sampler + records.TOP_P) < 1
    return is_set & ~_is_greedy(sampler)


@triton.jit(do_not_specialize=["first_output", "shift"])
def measure(
    step: tensor,
    processed: tensor,
    sums: tensor,
    searches: tensor,
    first_output: int,
    shift: int,
    BY_COUNT: constexpr,
    BLOCKS: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    """The number, or the total, of a block's weights that reach each candidate bound."""
    row, _, sampler, is_idle = _begin(step, first_output, OVERLAP)
    if is_idle | ~_is_filtered(sampler, BY_COUNT):
        return
    block, search = tl.program_id(1), searches + row * SEARCH_WORDS
    largest = tl.max(_by_block(sums, row, LARGEST, -INFINITY, BLOCKS))
    weights = tl.exp(_tempered(_block_logits(processed, row, block, BLOCKS, BLOCK), largest, sampler))
    candidates = tl.arange(0, CANDIDATES)
    bits = tl.load(search + BITS).to(tl.int32) + (candidates << shift)
    bounds = tl.maximum(bits.to(tl.float32, bitcast=True), tl.load(search + BOUND).to(tl.float32))
    counted = tl.where(weights[None, :] >= bounds[:, None], 1.0 if BY_COUNT else weights[None, :], 0.0)
    tl.store(sums + (row * NUM_SUMS + MEASURES + candidates) * BLOCKS + block, tl.sum(counted, 1))


@triton.jit(do_not_specialize=["first_output", "shift"])
def narrow(
    step: tensor,
    sums: tensor,
    searches: tensor,
    first_output: int,
    shift: int,
    FIRST_SHIFT: constexpr,
    BY_COUNT: constexpr,
    BLOCKS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Takes the highest candidate that still measures top_k, or top_p of the total. Ties are all kept."""
    row, _, sampler, is_idle = _begin(step, first_output, OVERLAP)
    if is_idle | ~_is_filtered(sampler, BY_COUNT):
        return
    search, candidates = searches + row * SEARCH_WORDS, tl.arange(0, CANDIDATES)
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))[None, :]
    places = sums + (row * NUM_SUMS + MEASURES + candidates[:, None]) * BLOCKS + blocks
    totals = tl.sum(tl.load(places, blocks < BLOCKS, 0.0).to(tl.float64), 1)
    if BY_COUNT:
        goal = tl.load(sampler + records.TOP_K).to(tl.float64)
    else:
        share = read_float(sampler + records.TOP_P).to(tl.float64) * tl.max(totals)
        goal = tl.where(shift == FIRST_SHIFT, share, tl.load(search + GOAL))
    bits = tl.load(search + BITS).to(tl.int32) + (tl.max(tl.where(totals >= goal, candidates, 0)) << shift)
    bound = tl.maximum(
        tl.minimum(bits.to(tl.float32, bitcast=True), 1.0), tl.load(search + BOUND).to(tl.float32)
    )
    tl.debug_barrier()
    tl.store(search + GOAL, goal)
    tl.store(search + BITS, tl.where(shift == 0, 0, bits).to(tl.float64))
    tl.store(search + BOUND, bound, shift == 0)


@triton.jit
def _kept_weights(logits: tensor, largest: tensor, sampler: tensor, search: tensor) -> tensor:
    weights = tl.exp(_tempered(logits, largest, sampler))
    return tl.where(weights >= tl.load(search + BOUND).to(tl.float32), weights, 0.0)


@triton.jit(do_not_specialize=["first_output"])
def weigh(
    step: tensor,
    processed: tensor,
    sums: tensor,
    searches: tensor,
    first_output: int,
    BLOCKS: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    row, _, sampler, is_idle = _begin(step, first_output, OVERLAP)
    if is_idle:
        return
    block, largest = tl.program_id(1), tl.max(_by_block(sums, row, LARGEST, -INFINITY, BLOCKS))
    logits = _block_logits(processed, row, block, BLOCKS, BLOCK)
    mass = tl.sum(_kept_weights(logits, largest, sampler, searches + row * SEARCH_WORDS))
    tl.store(sums + (row * NUM_SUMS + MASS) * BLOCKS + block, mass)


@triton.jit
def _draw_uniform(sampler: tensor, position: tensor) -> tensor:
    """The last round of the hash that `tables.py` begins."""
    low = tl.load(sampler + records.KEY_LOW).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(sampler + records.KEY_HIGH).to(tl.uint32, bitcast=True).to(tl.uint64)
    state = (high << 32 | low) + position.to(tl.uint64)
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return ((state ^ state >> 31) >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def _walk(weights: tensor, goal: tensor) -> tuple[tensor, tensor]:
    """The entry at which the running total passes `goal`, and how far into that entry."""
    indices, before = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0) - weights
    chosen = tl.max(tl.where((weights > 0) & (before <= goal), indices, 0))
    return chosen, goal - tl.sum(tl.where(indices == chosen, before, 0.0))


@triton.jit
def _first_equal(values: tensor, wanted: tensor) -> tensor:
    return tl.min(tl.where(values == wanted, tl.arange(0, values.shape[0]), values.shape[0]))


@triton.jit(do_not_specialize=["first_output"])
def pick(
    step: tensor,
    logits: tensor,
    logits_stride: int,
    processed: tensor,
    sums: tensor,
    searches: tensor,
    results: tensor,
    first_output: int,
    BLOCKS: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Samples or scores a token, and gives its logprob."""
    row, output, sampler, is_idle = _begin(step, first_output, OVERLAP)
    if is_idle:
        return
    result = results + (first_output + row) * records.RESULT_WORDS
    tops, raw_tops = (
        _by_block(sums, row, LARGEST, -INFINITY, BLOCKS),
        _by_block(sums, row, RAW_LARGEST, -INFINITY, BLOCKS),
    )
    largest, raw_largest = tl.max(tops), tl.max(raw_tops)
    is_processed, token = tl.load(sampler + records.PROCESSED) != 0, tl.load(output + records.TARGET)
    needs_raw = (tl.load(output + records.REPORTS) != 0) & ~is_processed
    if ((token < 0) & (tl.abs(largest) == INFINITY)) | (needs_raw & (tl.abs(raw_largest) == INFINITY)):
        tl.store(result + records.RESULT_TOKEN, -1)
        return

    masses = _by_block(sums, row, MASS, 0.0, BLOCKS).to(tl.float64)
    total = tl.sum(masses)
    if token < 0:
        if _is_greedy(sampler):
            block = _first_equal(tops, largest)
            token = block * BLOCK + _first_equal(_block_logits(processed, row, block, BLOCKS, BLOCK), largest)
        else:
            block, rest = _walk(masses, _draw_uniform(sampler, tl.load(output + records.LENGTH)) * total)
            values = _block_logits(processed, row, block, BLOCKS, BLOCK)
            weights = _kept_weights(values, largest, sampler, searches + row * SEARCH_WORDS)
            within, rest = _walk(weights.to(tl.float64), rest)
            token = block * BLOCK + within
    if is_processed:
        chosen = _tempered(tl.load(processed + row * (BLOCKS * BLOCK) + token), largest, sampler)
    else:
        chosen = tl.load(logits + row * logits_stride + token) - raw_largest
        raw_totals = _by_block(sums, row, RAW_TOTAL, 0.0, BLOCKS) * tl.exp(raw_tops - raw_largest)
        total = tl.sum(raw_totals.to(tl.float64))
    log_total, floats = tl.log(total).to(tl.float32), result.to(tl.pointer_type(tl.float32))
    tl.store(result + records.RESULT_TOKEN, token)
    tl.store(floats + records.RESULT_LOGPROB, chosen - log_total)
    tl.store(floats + records.RESULT_LARGEST, tl.where(is_processed, 0.0, raw_largest))
    tl.store(floats + records.RESULT_LOG_TOTAL, log_total)


@triton.jit(do_not_specialize=["first_output"])
def report(
    step: tensor,
    logits: tensor,
    logits_stride: int,
    processed: tensor,
    sums: tensor,
    searches: tensor,
    first_output: int,
    VOCAB: constexpr,
    BLOCKS: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Where the sampled distribution is the one to report, replaces the logits with its own."""
    row, _, sampler, is_idle = _begin(step, first_output, OVERLAP)
    if is_idle | (tl.load(sampler + records.PROCESSED) == 0):
        return
    block, largest = tl.program_id(1), tl.max(_by_block(sums, row, LARGEST, -INFINITY, BLOCKS))
    values = _tempered(_block_logits(processed, row, block, BLOCKS, BLOCK), largest, sampler)
    is_kept = tl.exp(values) >= tl.load(searches + row * SEARCH_WORDS + BOUND).to(tl.float32)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    tl.store(logits + row * logits_stride + tokens, tl.where(is_kept, values, -INFINITY), tokens < VOCAB)


@triton.jit
def advance(step: tensor, results: tensor, OVERLAP: constexpr) -> None:
    """Turns a decode step into the next: each sequence takes its own sample, or finishes."""
    row, output, sampler, is_idle = _begin(step, 0, OVERLAP)
    if is_idle:
        return
    result, record = results + row * records.RESULT_WORDS, records.row_record(step, row)
    token, length = tl.load(result + records.RESULT_TOKEN), tl.load(output + records.LENGTH)
    num_sampled = length - tl.load(sampler + records.PROMPT_LENGTH)
    is_last = (token < 0) | (length + 1 == tl.load(output + records.MAX_LENGTH))
    for end in range(tl.load(sampler + records.NUM_ENDS)):
        is_last |= tl.load(sampler + records.SAMPLER_WORDS + end) == token
    tl.debug_barrier()
    tl.store(step + tl.load(output + records.HISTORY) + length, token)
    tl.store(
        step + tl.load(output + records.LOGPROBS) + num_sampled, tl.load(result + records.RESULT_LOGPROB)
    )
    tl.store(output + records.LENGTH, length + 1)
    if is_last:
        tl.store(output + records.TARGET, records.IDLE)
        tl.store(records.sequence_record(step, row) + records.NUM_ROWS, 0)
    else:
        tl.store(record + records.TOKEN, token)
        tl.store(record + records.POSITION, length)
