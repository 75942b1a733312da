"""The causal convolution and the scans, token by token, so that prefill and decode are one recurrence.

A head's state is [value channel, key channel]. Its rows never mix, so a program keeps a few in registers.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from sennit.backends.cuda.kernels import records
from sennit.backends.cuda.kernels.common import (
    activate,
    load_floats,
    sigmoid,
    softplus,
    start_next,
    wait,
    wait_then_start_next,
)


@triton.jit
def _input_row(
    x: tensor,
    x_stride: int,
    state: tensor,
    offset: tensor,
    has_state: tensor,
    mask: tensor,
    CHANNELS: constexpr,
    TAPS: constexpr,
) -> tensor:
    """The input at `offset` from the sequence's first new row. Earlier rows are in the state, or are zeros."""
    new = load_floats(x + offset.to(tl.int64) * x_stride, mask & (offset >= 0))
    old = tl.load(state + (offset + (TAPS - 1)) * CHANNELS, mask & (offset < 0) & has_state, 0.0)
    return tl.where(offset >= 0, new, old)


@triton.jit(do_not_specialize=["track"])
def convolve(
    step: tensor,
    x: tensor,
    x_stride: int,
    out: tensor,
    out_stride: int,
    taps: tensor,
    bias: tensor,
    states: tensor,
    states_stride: int,
    track: int,
    ACTIVATION: constexpr,
    CHANNELS: constexpr,
    TAPS: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    """The grid is (chunks, blocks of channels). A sequence's first chunk alone reads and writes its states."""
    start_next(OVERLAP)
    sequence, offset, num_rows = records.read_chunk(step, tl.program_id(0))
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tap = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
    has_channel = channels < CHANNELS
    mask = has_channel & (tap < TAPS)
    first_row = tl.load(sequence + records.FIRST_ROW).to(tl.int64)
    table, length = records.read_table(step, sequence, track)
    source = tl.load(table, num_rows > 0, -1).to(tl.int64)
    state, inputs = states + source * states_stride + channels, x + first_row * x_stride + channels
    weights = tl.load(taps + tap * CHANNELS + channels, mask, 0.0)
    # Reading the state now brings it into the cache while the kernel before still runs.
    window = tl.load(
        state + tap * CHANNELS, has_channel & (tap < TAPS - 1) & (source >= 0), 0.0, volatile=True
    )
    wait(OVERLAP)
    for row in range(offset, offset + num_rows):
        window = _input_row(
            inputs, x_stride, state, tap + (row + 1 - TAPS), source >= 0, mask, CHANNELS, TAPS
        )
        total = tl.sum(window * weights, 0, keep_dims=True)
        if bias is not None:
            total += tl.load(bias + channels, has_channel, 0.0)
        tl.store(out + (first_row + row) * out_stride + channels, activate(total, ACTIVATION), has_channel)
    is_kept = has_channel & (tap < TAPS - 1)
    for store in range(tl.where((offset == 0) & (num_rows > 0), length // 2, 0)):
        count, slot = tl.load(table + 1 + 2 * store), tl.load(table + 2 + 2 * store).to(tl.int64)
        window = _input_row(
            inputs, x_stride, state, tap + (count + 1 - TAPS), source >= 0, is_kept, CHANNELS, TAPS
        )
        tl.debug_barrier()  # the last store may be over the source
        tl.store(states + slot * states_stride + tap * CHANNELS + channels, window, is_kept)


@triton.jit
def _unit(x: tensor) -> tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@triton.jit
def _delta(
    state: tensor, query: tensor, key: tensor, value: tensor, log_decay: tensor, beta: tensor
) -> tuple[tensor, tensor]:
    """S <- S decay; u = beta (v - S k); S <- S + u k'; o = S q"""
    state *= tl.exp(log_decay)
    change = (value - tl.sum(state * key, 1, keep_dims=True)) * beta
    state += change * key
    return state, tl.sum(state * query, 1, keep_dims=True)


@triton.jit
def _place(VALUE_DIM: constexpr, KEY_DIM: constexpr, BLOCK: constexpr) -> tuple[tensor, tensor, tensor]:
    """For a grid of (sequences * blocks, heads): the sequence, and its state's rows and columns."""
    BLOCKS: constexpr = (VALUE_DIM + BLOCK - 1) // BLOCK
    channels = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[:, None]
    return tl.program_id(0) // BLOCKS, channels, tl.arange(0, triton.next_power_of_2(KEY_DIM))[None, :]


@triton.jit(do_not_specialize=["track"])
def scan(
    step: tensor,
    queries: tensor,
    queries_stride: int,
    keys: tensor,
    keys_stride: int,
    values: tensor,
    values_stride: int,
    gates: tensor,
    gates_stride: int,
    betas: tensor,
    betas_stride: int,
    out: tensor,
    out_stride: int,
    states: tensor,
    states_stride: int,
    a_log: tensor,
    dt_bias: tensor,
    skip: tensor,
    track: int,
    scale: float,
    min_step: float,
    max_step: float,
    KEY_HEADS: constexpr,
    HEADS: constexpr,
    KEY_DIM: constexpr,
    VALUE_DIM: constexpr,
    TILED_HEADS: constexpr,
    PER_CHANNEL: constexpr,
    BLOCK: constexpr,
    STAGES: constexpr,
    OVERLAP: constexpr,
) -> None:
    """The delta rule, or with `skip` Mamba2, whose C, B, x and dt are the queries, keys, values and gates."""
    index, channels, depth = _place(VALUE_DIM, KEY_DIM, BLOCK)
    head, sequence = tl.program_id(1), records.sequence_record(step, index)
    first_row, num_rows = (
        tl.load(sequence + records.FIRST_ROW).to(tl.int64),
        tl.load(sequence + records.NUM_ROWS),
    )
    table, length = records.read_table(step, sequence, track)
    num_stores = tl.where(num_rows > 0, length // 2, 0)
    has_channel, has_depth = channels < VALUE_DIM, depth < KEY_DIM
    cells, has_cell = states + (head * VALUE_DIM + channels) * KEY_DIM + depth, has_channel & has_depth
    source = tl.load(table, num_rows > 0, -1).to(tl.int64)
    state = tl.load(cells + source * states_stride, has_cell & (source >= 0), 0.0)
    key_columns = (head % KEY_HEADS if TILED_HEADS else head // (HEADS // KEY_HEADS)) * KEY_DIM + depth
    columns, rate = head * VALUE_DIM + channels, tl.exp(tl.load(a_log + head))
    shift = (
        tl.load(dt_bias + head * KEY_DIM + depth, has_depth, 0.0) if PER_CHANNEL else tl.load(dt_bias + head)
    )
    wait_then_start_next(OVERLAP)
    for store in range(num_stores + 1):
        # Read anew each time: Triton 3.6 drops a carried value that only bounds an inner loop.
        done = tl.load(table + 2 * store - 1, store > 0, 0)
        stop = tl.load(table + 2 * store + 1, store < num_stores, num_rows)
        slot = tl.load(table + 2 * store + 2, store < num_stores, -1)
        for offset in tl.range(done, stop, num_stages=STAGES):
            row = first_row + offset
            query = load_floats(queries + row * queries_stride + key_columns, has_depth)
            key = load_floats(keys + row * keys_stride + key_columns, has_depth)
            value = load_floats(values + row * values_stride + columns, has_channel)
            if PER_CHANNEL:
                gate = load_floats(gates + row * gates_stride + head * KEY_DIM + depth, has_depth)
            else:
                gate = tl.load(gates + row * gates_stride + head)
            if skip is None:
                beta = sigmoid(tl.load(betas + row * betas_stride + head))
                log_decay = -rate * softplus(gate + shift)
                state, result = _delta(state, _unit(query) * scale, _unit(key), value, log_decay, beta)
            else:
                interval = tl.minimum(tl.maximum(softplus(gate + shift), min_step), max_step)
                state = state * tl.exp(-rate * interval) + value * interval * key
                result = tl.sum(state * query, 1, keep_dims=True) + value * tl.load(skip + head)
            tl.store(out + row * out_stride + columns, result, has_channel)
        if slot >= 0:
            tl.store(cells + slot.to(tl.int64) * states_stride, state, has_cell)


@triton.jit(do_not_specialize=["num_tokens", "num_chunks"])
def packed_delta_rule(
    queries: tensor,
    keys: tensor,
    values: tensor,
    gates: tensor,
    betas: tensor,
    out: tensor,
    initial: tensor,
    final: tensor,
    entering: tensor,  # the state at the start of each chunk
    bounds: tensor,
    first_chunks: tensor,
    a_log: tensor,
    dt_bias: tensor,
    num_tokens: int,
    num_chunks: int,
    scale: float,
    NORMALIZE: constexpr,
    BETA_RANGE: constexpr,
    LOWER_BOUND: constexpr,
    CHUNK: constexpr,
    KEY_HEADS: constexpr,
    HEADS: constexpr,
    KEY_DIM: constexpr,
    VALUE_DIM: constexpr,
    PER_CHANNEL: constexpr,
    BLOCK: constexpr,
) -> None:
    """The public op, on contiguous tensors. The host may not have seen `bounds`, so they are clamped."""
    index, channels, depth = _place(VALUE_DIM, KEY_DIM, BLOCK)
    head = tl.program_id(1)
    start = tl.maximum(tl.load(bounds + index), 0).to(tl.int64)
    stop = tl.minimum(tl.load(bounds + index + 1), num_tokens).to(tl.int64)
    has_channel, has_depth = channels < VALUE_DIM, depth < KEY_DIM
    cells, has_cell = (head * VALUE_DIM + channels) * KEY_DIM + depth, has_channel & has_depth
    SLOT: constexpr = HEADS * VALUE_DIM * KEY_DIM
    state = tl.zeros(cells.shape, tl.float32)
    if initial is not None:
        state = load_floats(initial + index.to(tl.int64) * SLOT + cells, has_cell)
    gate_columns = head * KEY_DIM + depth if PER_CHANNEL else head + depth * 0
    for row in range(start, stop):
        if entering is not None:  # noqa: SIM102 (the first test is the compiler's)
            if (row - start) % CHUNK == 0:
                chunk = tl.load(first_chunks + index) + (row - start) // CHUNK
                tl.store(
                    entering + chunk * SLOT + cells, state, has_cell & (chunk >= 0) & (chunk < num_chunks)
                )
        key_places = (row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + depth
        query, key = load_floats(queries + key_places, has_depth), load_floats(keys + key_places, has_depth)
        if NORMALIZE:
            query, key = _unit(query), _unit(key)
        gate = load_floats(
            gates + row * (HEADS * KEY_DIM if PER_CHANNEL else HEADS) + gate_columns, has_depth
        )
        if dt_bias is not None:
            gate += load_floats(dt_bias + gate_columns, has_depth)
        if a_log is not None:
            rate = tl.exp(tl.load(a_log + head).to(tl.float32))
            gate = sigmoid(rate * gate) * LOWER_BOUND if LOWER_BOUND != 0 else -rate * softplus(gate)
        beta = tl.load(betas + row * HEADS + head).to(tl.float32)
        if BETA_RANGE != 0:
            beta = sigmoid(beta) * BETA_RANGE
        places = (row * HEADS + head) * VALUE_DIM + channels
        state, result = _delta(
            state, query * scale, key, load_floats(values + places, has_channel), gate, beta
        )
        tl.store(out + places, result, has_channel)
    if final is not None:
        tl.store(final + index.to(tl.int64) * SLOT + cells, state, has_cell)
