"""Packed sequences: their lengths, and the table of their chunks."""

from itertools import pairwise

import numpy as np

from sennit.errors import InvalidArgumentError
from sennit.ops.arrays import Tensor, indices, is_on_gpu, like, on_host
from sennit.program.formats import Array
from sennit.validation import MAX_COUNT, integer, refuse


def sequence_lengths(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None = None) -> list[int]:
    bounds = indices("cu_seqlens", cu_seqlens, ("N + 1",)).tolist()
    lengths = [end - start for start, end in pairwise(bounds)]
    if bounds[:1] != [0] or min(lengths, default=0) < 0 or bounds[-1] > MAX_COUNT:
        raise refuse(
            "cu_seqlens", bounds, f"running totals that start at 0, never fall and end by {MAX_COUNT}"
        )
    if cu_seqlens_cpu is not None:
        copy = indices("cu_seqlens_cpu", cu_seqlens_cpu, ("N + 1",)).tolist()
        if copy != bounds:
            raise refuse("cu_seqlens_cpu", copy, "the same values as cu_seqlens")
    return lengths


def host_bounds(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None) -> Tensor:
    """`cu_seqlens` where the host can read it. A GPU is waited for only if there is no copy."""
    return cu_seqlens_cpu if is_on_gpu(cu_seqlens) and cu_seqlens_cpu is not None else on_host(cu_seqlens)


def _chunk_table(lengths: list[int], chunk_size: int) -> Array:
    counts = -(-np.array(lengths, np.int64) // chunk_size)
    sequences = np.repeat(np.arange(len(lengths)), counts)
    first_rows = np.cumsum(counts) - counts
    return np.stack([sequences, np.arange(len(sequences)) - first_rows[sequences]], axis=1)


def check_chunk_indices(chunk_indices: Tensor, lengths: list[int], chunk_size: int) -> None:
    given, derived = indices("chunk_indices", chunk_indices, ("NT", 2)), _chunk_table(lengths, chunk_size)
    if not np.array_equal(given, derived):
        raise InvalidArgumentError(
            f"the {len(given)} rows of chunk_indices are not the {len(derived)} chunks that cu_seqlens has; "
            f"pass prepare_chunk_indices(cu_seqlens, {chunk_size}), or leave it out",
            "chunk_indices",
        )


def prepare_chunk_indices(
    cu_seqlens: Tensor, chunk_size: int, cu_seqlens_cpu: Tensor | None = None
) -> Tensor:
    """A (sequence, chunk within it) row for each chunk, in the dtype and kind of `cu_seqlens`."""
    bounds = indices("cu_seqlens", host_bounds(cu_seqlens, cu_seqlens_cpu), ("N + 1",))
    table = _chunk_table(sequence_lengths(bounds, cu_seqlens_cpu), integer("chunk_size", chunk_size, 1))
    return like(cu_seqlens, table.astype(bounds.dtype))
