"""Tile sizes. They follow from a model's sizes alone, because they fix the order of every sum."""

from typing import NamedTuple

from triton import next_power_of_2

from sennit.backends.cuda.kernels.common import INTERPRETED
from sennit.program.formats import DType, Matrix


class LinearTile(NamedTuple):
    rows: int
    width: int  # rows of weights
    depth: int
    splits: int
    warps: int
    stages: int  # at most. They only say how far ahead a tile loads, and leave its sums alone.

    def stages_within(self, shared_bytes: int, weight_size: int, x_size: int) -> int:
        stage_bytes = self.splits * self.depth * (self.width * weight_size + self.rows * x_size)
        return min(self.stages, shared_bytes // stage_bytes)


# By the least number of rows of weights. A narrow matrix splits its inputs among warps to fill the device.
LINEAR_TILES = {
    32768: LinearTile(32, 64, 128, 1, 4, 3),
    4096: LinearTile(32, 64, 128, 1, 4, 5),
    0: LinearTile(16, 16, 128, 4, 4, 5),
}
FLOAT32_TILE = LinearTile(16, 16, 16, 4, 4, 2)
# The interpreter's time goes by the number of programs.
_INTERPRETED_TILES = LinearTile(32, 256, 64, 1, 4, 1), LinearTile(32, 128, 32, 2, 4, 1)
# A matmul asks L2 for up to this much of its weights while it waits for the kernel before it.
PREFETCH_BYTES = 8 << 20

ROW_BLOCK = 1024
NORM_BLOCK = 512
CONVOLUTION_BLOCK = 256
VOCABULARY_BLOCK = 2048
SCAN_CELLS, SCAN_WARPS, SCAN_STAGES = 1024, 1, 1
ATTENTION_QUERIES, ATTENTION_WARPS, ATTENTION_STAGES = 16, 4, 2


def linear_tile(matrix: Matrix) -> LinearTile:
    weight_rows = matrix.outputs * (1 + matrix.gated)
    if INTERPRETED:
        return _INTERPRETED_TILES[weight_rows <= 128]
    if matrix.dtype is DType.float32:
        return FLOAT32_TILE
    tile = next(tile for least, tile in LINEAR_TILES.items() if weight_rows * min(matrix.groups, 8) >= least)
    return tile._replace(depth=min(tile.depth, max(next_power_of_2(matrix.inputs) // tile.splits, 16)))


def scan_block(key_dim: int, value_dim: int) -> int:
    """The rows of a head's state that one program keeps in registers."""
    return int(min(max(SCAN_CELLS // next_power_of_2(key_dim), 1), next_power_of_2(value_dim)))


def attention_splits(heads: int) -> int:
    """Enough for one sequence's key heads to keep many multiprocessors busy."""
    return 2 if INTERPRETED else int(min(max(64 // next_power_of_2(heads), 4), 16))


def attention_blocks(key_dim: int, value_dim: int, dtype: DType) -> tuple[int, int]:
    """The key and value channels that are loaded at once. Shared memory holds two pages of each."""
    most = 128 if dtype is DType.float32 else 256
    key_block = max(next_power_of_2(key_dim), 16) if key_dim <= most else 64
    return key_block, min(max(next_power_of_2(value_dim), 16), most)
