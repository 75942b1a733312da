"""Kernels that work on one row at a time: embeddings, norms, maps, rotary and copies."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from sennit.backends.cuda.kernels import records
from sennit.backends.cuda.kernels.common import activate, load_floats, start_next, wait


@triton.jit
def _begin(WIDTH: constexpr, BLOCK: constexpr, OVERLAP: constexpr) -> tuple[tensor, tensor, tensor]:
    """For a grid of (rows, blocks): the row, the block's columns, and which of them exist."""
    start_next(OVERLAP)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0).to(tl.int64), columns, columns < WIDTH


@triton.jit
def embed(
    step: tensor,
    table: tensor,
    table_stride: int,
    out: tensor,
    out_stride: int,
    scale: float,
    ADD_POSITIONS: constexpr,
    WIDTH: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    row, columns, mask = _begin(WIDTH, BLOCK, OVERLAP)
    index = tl.load(records.row_record(step, row) + (records.POSITION if ADD_POSITIONS else records.TOKEN))
    value = load_floats(table + index.to(tl.int64) * table_stride + columns, mask) * scale
    wait(OVERLAP)
    if ADD_POSITIONS:
        value += load_floats(out + row * out_stride + columns, mask)
    tl.store(out + row * out_stride + columns, value, mask)


@triton.jit
def norm(
    x: tensor,
    x_stride: int,
    out: tensor,
    out_stride: int,
    weight: tensor,
    bias: tensor,
    gate: tensor,
    gate_stride: int,
    epsilon: float,
    SPANS_ROW: constexpr,
    CENTER: constexpr,
    GATE_ACTIVATION: constexpr,
    GATE_FIRST: constexpr,
    ACCUMULATE: constexpr,
    WIDTH: constexpr,
    RUNS: constexpr,
    GROUP: constexpr,
    OVERLAP: constexpr,
) -> None:
    """A program takes `GROUP` of a row's `RUNS` runs."""
    start_next(OVERLAP)
    row, runs = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUP + tl.arange(0, GROUP)[:, None]
    within = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    columns, mask = runs * WIDTH + within, (runs < RUNS) & (within < WIDTH)
    entries = columns if SPANS_ROW else runs * 0 + within
    if weight is not None:
        factors = tl.load(weight + entries, mask, 0.0)
    wait(OVERLAP)
    value = load_floats(x + row * x_stride + columns, mask)
    if gate is not None:
        gates = activate(load_floats(gate + row * gate_stride + columns, mask), GATE_ACTIVATION)
        if GATE_FIRST:
            value *= gates
    if CENTER:
        value = tl.where(mask, value - tl.sum(value, 1, keep_dims=True) / WIDTH, 0.0)
    value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / WIDTH + epsilon)
    if weight is not None:
        value *= factors
    if bias is not None:
        value += tl.load(bias + entries, mask, 0.0)
    if gate is not None and not GATE_FIRST:
        value *= gates
    if ACCUMULATE:
        value += load_floats(out + row * out_stride + columns, mask)
    tl.store(out + row * out_stride + columns, value, mask)


@triton.jit
def map_rows(
    x: tensor,
    x_stride: int,
    out: tensor,
    out_stride: int,
    factor: tensor,
    factor_stride: int,
    weight: tensor,
    input_scale: float,
    scale: float,
    ACTIVATION: constexpr,
    FACTOR_RUN: constexpr,  # columns that share one of the factor
    ACCUMULATE: constexpr,
    WIDTH: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    row, columns, mask = _begin(WIDTH, BLOCK, OVERLAP)
    wait(OVERLAP)
    value = activate(load_floats(x + row * x_stride + columns, mask) * input_scale, ACTIVATION) * scale
    if factor is not None:
        value *= load_floats(factor + row * factor_stride + columns // FACTOR_RUN, mask)
    if weight is not None:
        value *= load_floats(weight + columns, mask)
    if ACCUMULATE:
        value += load_floats(out + row * out_stride + columns, mask)
    tl.store(out + row * out_stride + columns, value, mask)


@triton.jit
def rotary_table(
    step: tensor,
    frequencies: tensor,
    out: tensor,
    out_stride: int,
    scale: float,
    WIDTH: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    row, columns, mask = _begin(WIDTH, BLOCK, OVERLAP)
    position = tl.load(records.row_record(step, row) + records.POSITION).to(tl.float32)
    # Models are trained with the angle rounded to fp32.
    angles = (position * tl.load(frequencies + columns, mask, 0.0)).to(tl.float64)
    cosines, sines = tl.cos(angles).to(tl.float32), tl.sin(angles).to(tl.float32)
    wait(OVERLAP)
    tl.store(out + row * out_stride + columns, cosines * scale, mask)
    tl.store(out + row * out_stride + WIDTH + columns, sines * scale, mask)


@triton.jit
def temperature_table(
    step: tensor,
    out: tensor,
    out_stride: int,
    period: float,
    scale: float,
    SHIFT: constexpr,
    OVERLAP: constexpr,
) -> None:
    start_next(OVERLAP)
    row = tl.program_id(0)
    length = (tl.load(records.row_record(step, row) + records.POSITION) + SHIFT).to(tl.float32)
    periods = tl.floor(tl.div_rn(length, period))
    wait(OVERLAP)
    tl.store(out + row * out_stride, 1 + scale * tl.log(1 + periods))


@triton.jit
def rotate(
    x: tensor,
    x_stride: int,
    table: tensor,
    table_stride: int,
    HEAD_DIM: constexpr,
    HALF: constexpr,
    INTERLEAVED: constexpr,
    WIDTH: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    """`WIDTH` counts the pairs of all heads."""
    row, pairs, mask = _begin(WIDTH, BLOCK, OVERLAP)
    pair = pairs % HALF
    first = x + row * x_stride + pairs // HALF * HEAD_DIM + (pair * 2 if INTERLEAVED else pair)
    second = first + (1 if INTERLEAVED else HALF)
    wait(OVERLAP)
    angles = table + row * table_stride + pair
    cosine, sine = tl.load(angles, mask), tl.load(angles + HALF, mask)
    a, b = load_floats(first, mask), load_floats(second, mask)
    tl.debug_barrier()  # in a small block, several threads hold the same pair
    tl.store(first, a * cosine - b * sine, mask)
    tl.store(second, b * cosine + a * sine, mask)


@triton.jit(do_not_specialize=["first_output"])
def gather_outputs(
    step: tensor,
    x: tensor,
    x_stride: int,
    out: tensor,
    out_stride: int,
    first_output: int,
    WIDTH: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    row, columns, mask = _begin(WIDTH, BLOCK, OVERLAP)
    source = tl.load(records.output_record(step, first_output + row) + records.ROW).to(tl.int64)
    wait(OVERLAP)
    tl.store(out + row * out_stride + columns, tl.load(x + source * x_stride + columns, mask), mask)


@triton.jit
def gather_picked(
    step: tensor,
    x: tensor,
    x_stride: int,
    out: tensor,
    out_stride: int,
    WIDTH: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    row, columns, mask = _begin(WIDTH, BLOCK, OVERLAP)
    source = tl.load(step + tl.load(step + records.PICKED) + row).to(tl.int64)
    mask &= source >= 0
    wait(OVERLAP)
    tl.store(out + row * out_stride + columns, tl.load(x + source * x_stride + columns, mask), mask)


@triton.jit(do_not_specialize=["track"])
def store_rows(
    step: tensor,
    x: tensor,
    x_stride: int,
    pages: tensor,
    pages_stride: int,
    track: int,
    WIDTH: constexpr,
    BLOCK: constexpr,
    OVERLAP: constexpr,
) -> None:
    row, columns, mask = _begin(WIDTH, BLOCK, OVERLAP)
    unit, place = records.find_page(step, row, track)
    wait(OVERLAP)
    value = tl.load(x + row * x_stride + columns, mask)
    tl.store(pages + unit * pages_stride + place * WIDTH + columns, value, mask & (unit >= 0))
