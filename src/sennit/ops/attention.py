"""Causal attention over a paged cache, with vLLM's description of a batch."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from sennit import _native
from sennit.backends.cpu.memory import new_partials
from sennit.errors import InvalidArgumentError
from sennit.ops.arrays import Tensor, floats, indices, like, rows
from sennit.ops.runtime import one_step
from sennit.program.formats import Array
from sennit.program.limits import count_pages
from sennit.validation import choice, flag, integer, number, refuse

MAX_HEAD_SIZE = 1024
MAX_HEADS = 4096
_MAX_BYTES = 1 << 44
_MAX_SOFTCAP = 1e18  # far beyond it, a score over the cap is a denormal, which the kernels flush to zero
_INT32 = np.iinfo(np.int32)
_local = threading.local()


class PagedKvCache:
    """Pages of 32 tokens' keys and values. Their layout depends on the instruction set, so it is private."""

    page_tokens = _native.PAGE_TOKENS

    def __init__(
        self,
        num_pages: int,
        num_kv_heads: int,
        key_size: int,
        value_size: int | None = None,
        dtype: object = "bfloat16",
    ) -> None:
        self.num_pages = integer("num_pages", num_pages, 1)
        self.num_kv_heads = integer("num_kv_heads", num_kv_heads, 1, MAX_HEADS)
        self.key_size = integer("key_size", key_size, 1, MAX_HEAD_SIZE)
        self.value_size = integer(
            "value_size", key_size if value_size is None else value_size, 1, MAX_HEAD_SIZE
        )
        self.dtype: str = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        choice("dtype", self.dtype, ("float32", "bfloat16", "float16"))
        kernels = _native.select_kernels()
        self._isa = kernels.name
        self._layout = _native.PageLayout(
            kernels, _native.DType[self.dtype], self.num_kv_heads, self.key_size, self.value_size
        )
        self.nbytes = self.num_pages * self._layout.nbytes
        if self.nbytes > _MAX_BYTES:
            raise refuse("num_pages", num_pages, f"at most {_MAX_BYTES // self._layout.nbytes} of this size")
        self._pages = _native.Memory(self.nbytes, True).view().reshape(self.num_pages, -1)


def write_kv_cache(
    key: Tensor,
    value: Tensor,
    cache: PagedKvCache,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
) -> None:
    """Store the new tokens, which are the last of their sequences. Both are [tokens, KV heads, size]."""
    _check_cache(cache)
    keys = floats("key", key, ("tokens", cache.num_kv_heads, cache.key_size))
    tokens = len(keys)
    values = floats("value", value, (tokens, cache.num_kv_heads, cache.value_size))
    sequences = _sequences(tokens, query_start_loc, seq_lens, block_table)
    if tokens:
        with _step(tokens, sequences) as plan:
            plan.write_cache(rows(keys, tokens), rows(values, tokens), cache._pages, cache._layout, 0)


def paged_attention(
    query: Tensor,
    cache: PagedKvCache,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    *,
    scale: float | None = None,
    sliding_window: int | None = None,
    chunk_size: int | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    split_kv: bool = True,
) -> Tensor:
    """Attend from [tokens, heads, key size] to the cache, which must already hold these tokens too.

    Returns [tokens, heads, value size], of the query's kind and dtype.
    """
    _check_cache(cache)
    queries = floats("query", query, ("tokens", "heads", cache.key_size))
    tokens, heads, _ = queries.shape
    if not heads or heads % cache.num_kv_heads:
        raise InvalidArgumentError(
            f"query has {heads} heads; expected a multiple of the cache's {cache.num_kv_heads}", "query"
        )
    scoring = (
        cache.key_size**-0.5 if scale is None else number("scale", scale, -3e38, 3e38),
        _native.Window(_extent("sliding_window", sliding_window), _extent("chunk_size", chunk_size)),
        _softcap(softcap),
        per_head("alibi_slopes", alibi_slopes, heads),
        per_head("sinks", sinks, heads),
        partials() if flag("split_kv", split_kv) else None,
    )
    sequences = _sequences(tokens, query_start_loc, seq_lens, block_table)
    out = np.empty((tokens, heads, cache.value_size), queries.dtype)
    if tokens:
        with _step(tokens, sequences) as plan:
            plan.attention(rows(queries, tokens), rows(out, tokens), cache._pages, cache._layout, 0, *scoring)
    return like(query, out)


def _check_cache(cache: object) -> None:
    if not isinstance(cache, PagedKvCache):
        raise refuse("cache", cache, "a PagedKvCache")
    if (isa := _native.select_kernels().name) != cache._isa:
        raise InvalidArgumentError(
            f"cache is laid out for {cache._isa}, but SENNIT_ISA now selects {isa}; make a new cache", "cache"
        )


def _extent(name: str, value: int | None) -> int:
    return 0 if value is None else integer(name, value, 1)


def _softcap(value: float | None) -> float:
    if value is None or not number("softcap", value, 0, _MAX_SOFTCAP):
        return 0.0
    return number("softcap", value, 1 / _MAX_SOFTCAP, _MAX_SOFTCAP)


def per_head(name: str, value: Tensor | None, heads: int) -> Array | None:
    return None if value is None else rows(floats(name, value, (heads,)).astype(np.float32, copy=False), 1)


def partials() -> Array:
    """The calling thread's room for split-KV."""
    if not hasattr(_local, "partials"):
        _local.partials = new_partials()
    room: Array = _local.partials
    return room


_Sequence = tuple[int, int, list[int]]  # new tokens, earlier tokens, pages


def _sequences(
    tokens: int, query_start_loc: Tensor, seq_lens: Tensor, block_table: Tensor
) -> list[_Sequence]:
    """Those with new tokens. The native contract checks their page ids before any kernel runs."""
    lengths = indices("seq_lens", seq_lens, ("N",)).tolist()
    bounds = indices("query_start_loc", query_start_loc, (len(lengths) + 1,)).tolist()
    table = indices("block_table", block_table, (len(lengths), "pages"))
    if bounds[0] != 0 or bounds[-1] != tokens or bounds != sorted(bounds):
        raise refuse("query_start_loc", bounds, f"running totals from 0 to the {tokens} tokens given")
    if table.itemsize > 4 and table.size and not _INT32.min <= table.min() <= table.max() <= _INT32.max:
        raise refuse("block_table", table.tolist(), "page ids that fit in 32 bits")
    capacity, sequences = table.shape[1] * _native.PAGE_TOKENS, []
    for index, length in enumerate(lengths):
        new = bounds[index + 1] - bounds[index]
        if not new <= length <= capacity:
            raise InvalidArgumentError(
                f"seq_lens[{index}] is {length}; expected at least its {new} new tokens, "
                f"and at most the {capacity} that a row of block_table holds",
                "seq_lens",
            )
        if new:
            sequences.append((new, length - new, table[index, : count_pages(length)].tolist()))
    return sequences


@contextmanager
def _step(tokens: int, sequences: list[_Sequence]) -> Iterator[_native.Plan]:
    with one_step(tokens) as (plan, batch):
        for new, start, pages in sequences:
            batch.add_sequence([0] * new, start, [pages])
        yield plan
