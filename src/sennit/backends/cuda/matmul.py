"""The launch of a matmul, with any norm that is folded into it."""

from typing import Any

from triton import cdiv

from sennit.backends.cuda import tiles
from sennit.backends.cuda.builder import Builder
from sennit.backends.cuda.fusion import AfterNorm, BeforeNorm
from sennit.backends.cuda.kernels import linear
from sennit.backends.cuda.launch import Shape
from sennit.backends.cuda.memory import TORCH_TYPES, padded
from sennit.program import ops
from sennit.program.formats import Matrix


def _count_tiles(matrix: Matrix) -> int:
    return int(cdiv(matrix.outputs * (1 + matrix.gated), tiles.linear_tile(matrix).width))


def _folded_norm(builder: Builder, fused: ops.Op) -> dict[str, Any]:
    """The arguments with which two matmuls compute the norm between them."""
    arguments = dict.fromkeys(("x_squares", "norm_weight", "weighted", "squares")) | {
        "epsilon": 0.0,
        "X_TILES": 0,
    }
    source = fused.source if isinstance(fused, AfterNorm) else fused
    if not isinstance(source, BeforeNorm):
        return arguments
    norm, num_tiles = source.norm, _count_tiles(source.linear.matrix)
    weighted = builder.scratch("weighted", padded(norm.width), TORCH_TYPES[norm.out.dtype])
    squares = builder.scratch("squares", num_tiles)
    if fused is source:
        return arguments | {"norm_weight": norm.weight, "weighted": weighted, "squares": squares}
    return arguments | {
        "x": weighted,
        "x_squares": squares,
        "epsilon": float(norm.epsilon),
        "X_TILES": num_tiles,
    }


def lower_linear(builder: Builder, op: ops.Linear, fused: ops.Op) -> None:
    matrix, tile = op.matrix, tiles.linear_tile(op.matrix)
    choices = cdiv(op.out.storage.rows, builder.max_rows)

    def grid(shape: Shape) -> tuple[int, ...]:
        if op.offsets is None:
            return cdiv(shape.rows, tile.rows), _count_tiles(matrix), matrix.groups
        num_sorted = shape.rows * choices  # each group that has rows may end in a partial tile
        return min(num_sorted, matrix.groups + num_sorted // tile.rows), _count_tiles(matrix)

    builder.add(
        linear.linear,
        grid,
        **{"x": op.x} | _folded_norm(builder, fused),
        weights=matrix.packed.tensor,
        out=op.out,
        bias=op.bias,
        offsets=op.offsets,
        scale=float(op.scale),
        x_step=op.x_step,
        out_step=op.out_step,
        PREFETCH_BYTES=0 if matrix.groups > 1 else min(matrix.num_bytes, tiles.PREFETCH_BYTES),
        GROUPS=matrix.groups,
        OUTPUTS=matrix.outputs,
        HALVES=1 + matrix.gated,
        INPUTS=matrix.inputs,
        PADDED_INPUTS=padded(matrix.inputs),
        ACTIVATION=op.activation,
        ACCUMULATE=op.accumulate,
        MULTIPLY=op.multiply,
        ROWS=tile.rows,
        WIDTH=tile.width,
        DEPTH=tile.depth,
        SPLITS=tile.splits,
        THREADS=32 * tile.warps,
        num_warps=tile.warps,
        num_stages=tile.stages_within(
            builder.device.shared_bytes, TORCH_TYPES[matrix.dtype].itemsize, TORCH_TYPES[op.x.dtype].itemsize
        ),
    )
