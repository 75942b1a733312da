"""The matmul. A matrix is [group, output, half, input], so a gate's row lies beside its up row."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from sennit.backends.cuda.kernels.common import activate, dot, load_floats, wait_then_start_next

_PIECE_BYTES = constexpr(4096)


@triton.jit
def _prefetch(memory: tensor, start: tensor, stop: tensor, THREADS: constexpr) -> None:
    """Asks for bytes `start` to `stop` to be brought into L2, a piece for each thread. Both divide by 16."""
    first = start + tl.arange(0, THREADS) * _PIECE_BYTES
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r",
        [memory.to(tl.int64) + first, tl.minimum(stop - first, _PIECE_BYTES).to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _find_run(
    offsets: tensor, tile: tensor, GROUPS: constexpr, ROWS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """The group of a tile, when each group's rows are cut into tiles; its first row; and the group's end."""
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))
    starts, ends = (
        tl.load(offsets + groups, groups < GROUPS, 0),
        tl.load(offsets + groups + 1, groups < GROUPS, 0),
    )
    counts = (ends - starts + (ROWS - 1)) // ROWS
    within = tile - (tl.cumsum(counts, 0) - counts)
    is_found = (within >= 0) & (within < counts)
    return (
        tl.sum(tl.where(is_found, groups, 0)),
        tl.sum(tl.where(is_found, starts + within * ROWS, 0)),
        tl.sum(tl.where(is_found, ends, 0)),
    )


@triton.jit
def _multiply(
    x_rows: tensor,
    has_row: tensor,
    weight_rows: tensor,
    has_weights: tensor,
    INPUTS: constexpr,
    DEPTH: constexpr,
    SPLITS: constexpr,
) -> tensor:
    """[rows, weight rows]. With splits, each warp sums its own runs of `DEPTH` inputs."""
    if SPLITS == 1:
        inputs = tl.arange(0, DEPTH)
        x_inputs, weight_inputs = inputs[:, None], inputs[None, :]
        x_rows, has_row = x_rows[None, :], has_row[None, :]
        weight_rows, has_weights = weight_rows[:, None], has_weights[:, None]
        total = tl.zeros((weight_rows.shape[0], x_rows.shape[1]), tl.float32)
    else:
        inputs = tl.arange(0, SPLITS)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
        x_inputs, weight_inputs = inputs[:, :, None], inputs[:, None, :]
        x_rows, has_row = x_rows[None, None, :], has_row[None, None, :]
        weight_rows, has_weights = weight_rows[None, :, None], has_weights[None, :, None]
        total = tl.zeros((SPLITS, weight_rows.shape[1], x_rows.shape[2]), tl.float32)
    for first in range(0, INPUTS, SPLITS * DEPTH):
        x_mask, weight_mask = has_row, has_weights
        if INPUTS % (SPLITS * DEPTH):
            x_mask, weight_mask = (
                x_mask & (x_inputs + first < INPUTS),
                weight_mask & (weight_inputs + first < INPUTS),
            )
        weights = tl.load(weight_rows + weight_inputs + first, weight_mask, 0.0)
        total = dot(weights, tl.load(x_rows + x_inputs + first, x_mask, 0.0).to(weights.dtype), total)
    if SPLITS > 1:
        total = tl.sum(total, 0)
    return tl.trans(total)


@triton.jit(do_not_specialize=["num_rows"])
def linear(
    x: tensor,
    x_stride: int,
    weights: tensor,
    out: tensor,
    out_stride: int,
    bias: tensor,
    offsets: tensor,
    x_squares: tensor,  # of a norm that is folded in: x lacks its scale, and these sum to the row's squares
    norm_weight: tensor,  # of a norm that follows: `weighted` gets out times it, and `squares` a sum a tile
    weighted: tensor,
    weighted_stride: int,
    squares: tensor,
    num_rows: int,
    scale: float,
    epsilon: float,
    x_step: int,
    out_step: int,
    PREFETCH_BYTES: constexpr,
    X_TILES: constexpr,
    GROUPS: constexpr,
    OUTPUTS: constexpr,
    HALVES: constexpr,
    INPUTS: constexpr,
    PADDED_INPUTS: constexpr,
    ACTIVATION: constexpr,
    ACCUMULATE: constexpr,
    MULTIPLY: constexpr,
    ROWS: constexpr,
    WIDTH: constexpr,
    DEPTH: constexpr,
    SPLITS: constexpr,
    THREADS: constexpr,
    OVERLAP: constexpr,
) -> None:
    """A program takes `ROWS` rows by `WIDTH` rows of weights. The grid is (row tiles, weight tiles, groups)."""
    row_tile, tile, group = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    NUM_TILES: constexpr = (OUTPUTS * HALVES + WIDTH - 1) // WIDTH
    if OVERLAP and PREFETCH_BYTES:
        own: constexpr = WIDTH * PADDED_INPUTS * weights.dtype.element_ty.primitive_bitwidth // 8
        stop = tl.where(row_tile == 0, tl.minimum((tile + 1) * own, PREFETCH_BYTES), 0)
        _prefetch(weights, tile * own, stop, THREADS)
    wait_then_start_next(OVERLAP)
    first_row, end_row = row_tile * ROWS, num_rows
    if offsets is not None:
        group, first_row, end_row = _find_run(offsets, row_tile, GROUPS, ROWS)
        if first_row >= end_row:
            return

    rows = first_row + tl.arange(0, ROWS)
    has_row = rows < end_row
    rows = rows.to(tl.int64)
    columns = tile * (WIDTH // HALVES) + tl.arange(0, WIDTH // HALVES)
    has_column = columns < OUTPUTS
    mask = has_row[:, None] & has_column[None, :]
    places = out + group * out_step + rows[:, None] * out_stride + columns[None, :]
    # These loads come first, so that the products hide their latency.
    if ACCUMULATE or MULTIPLY:
        before = load_floats(places, mask)
    if x_squares is not None:
        tiles = tl.arange(0, triton.next_power_of_2(X_TILES))[None, :]
        sums = tl.load(x_squares + rows[:, None] * X_TILES + tiles, has_row[:, None] & (tiles < X_TILES), 0.0)
    if norm_weight is not None:
        factors = tl.load(norm_weight + columns, has_column, 0.0)

    stored = tile * WIDTH + tl.arange(0, WIDTH)
    weight_rows = weights + (group.to(tl.int64) * (OUTPUTS * HALVES) + stored) * PADDED_INPUTS
    x_rows = x + group * x_step + rows * x_stride
    result = _multiply(x_rows, has_row, weight_rows, stored < OUTPUTS * HALVES, INPUTS, DEPTH, SPLITS)

    if x_squares is not None:
        result *= tl.rsqrt(tl.sum(sums, 1) / INPUTS + epsilon)[:, None]
    if bias is not None:
        entries = (stored % HALVES * GROUPS + group) * OUTPUTS + stored // HALVES
        result += tl.load(bias + entries, stored < OUTPUTS * HALVES, 0.0)[None, :]
    if HALVES == 2:
        gate, up = tl.split(tl.reshape(result, (ROWS, WIDTH // 2, 2)))
        if ACTIVATION == "clamped_gate":
            up = activate(up, "clamped_up")
        result = activate(gate, ACTIVATION) * up * scale
    else:
        result = activate(result, ACTIVATION) * scale
    if ACCUMULATE:
        result += before
    if MULTIPLY:
        result *= before
    tl.store(places, result, mask)
    if norm_weight is not None:
        tl.store(
            weighted + rows[:, None] * weighted_stride + columns[None, :], result * factors[None, :], mask
        )
        tl.store(squares + rows * NUM_TILES + tile, tl.sum(tl.where(mask, result * result, 0.0), 1), has_row)
