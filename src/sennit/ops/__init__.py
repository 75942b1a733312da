"""Sennit's kernels as functions of NumPy arrays or CPU tensors, under other libraries' names."""

from sennit.ops.attention import PagedKvCache, paged_attention, write_kv_cache
from sennit.ops.chunks import prepare_chunk_indices
from sennit.ops.delta_rule import chunk_gated_delta_rule, chunk_kda
from sennit.ops.group_query import group_query_attention
from sennit.ops.runtime import set_threads

__all__ = [
    "PagedKvCache",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "group_query_attention",
    "paged_attention",
    "prepare_chunk_indices",
    "set_threads",
    "write_kv_cache",
]
