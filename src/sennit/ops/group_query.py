"""onnxruntime's GroupQueryAttention, on the caller's own cache buffers."""

import numpy as np

from sennit import _native
from sennit.backends.cpu.lowering import native_dtype
from sennit.errors import InvalidArgumentError
from sennit.ops.arrays import Tensor, floats, indices, like, rows
from sennit.ops.attention import MAX_HEAD_SIZE, MAX_HEADS, partials, per_head
from sennit.ops.bound import BoundBuffer, Lengths, rotary_tables
from sennit.ops.runtime import one_step
from sennit.program.formats import FLOAT_TYPES, Array
from sennit.validation import choice, integer, number, refuse


def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor | int,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    sliding_window_cache: int = 0,
    query_seqlens: Tensor | None = None,
    present_key: Tensor | None = None,
    present_value: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, which is zero on padded rows, and the present keys and values.

    Give the past buffers as `present_key` and `present_value`, and only the new rows are written, in place.
    """
    heads = integer("num_heads", num_heads, 1, MAX_HEADS)
    kv_heads = integer("kv_num_heads", kv_num_heads, 1, MAX_HEADS)
    if heads % kv_heads:
        raise refuse("num_heads", heads, f"a multiple of kv_num_heads, {kv_heads}")
    _require_pair("past_key", past_key, "past_value", past_value)
    queries, keys, values = _split(query, key, value, heads, kv_heads)
    dtype, head_size = queries.dtype, queries.shape[2] // heads
    lengths = Lengths.read(queries.shape[:2], seqlens_k, total_sequence_length, query_seqlens)

    window = read_window(local_window_size, sliding_window_cache)
    geometry = (lengths, (kv_heads, head_size), dtype, window if sliding_window_cache else 0)
    key_cache = BoundBuffer("past_key", past_key, present_key, *geometry)
    value_cache = BoundBuffer("past_value", past_value, present_value, *geometry)
    BoundBuffer.require_separate((key_cache, value_cache))
    scoring = (
        number("scale", scale or head_size**-0.5, -3e38, 3e38),
        _native.Window(window),
        number("softcap", softcap, 0, 3e38),
    )
    choice("smooth_softmax", smooth_softmax, (-1, 0, 1))
    if head_sink is None and smooth_softmax == 1:
        head_sink = np.zeros(heads, np.float32)
    sinks = per_head("head_sink", head_sink, heads)
    bias = None if attention_bias is None else _bias(attention_bias, lengths, heads)

    shape, is_new = queries.shape, lengths.new_tokens_mask()
    out = np.empty((lengths.num_tokens, shape[2]), dtype)
    choice("do_rotary", do_rotary, (0, 1))
    choice("rotary_interleaved", rotary_interleaved, (0, 1))
    table = _rotary_rows(cos_cache, sin_cache, position_ids, lengths, head_size) if do_rotary else None

    key_cache.open()
    value_cache.open()
    if tokens := len(out):
        if is_new is not None:
            queries, keys, values = queries[is_new], keys[is_new], values[is_new]
        queries, keys, values = rows(queries, tokens), rows(keys, tokens), rows(values, tokens)
        with one_step(tokens) as (plan, batch):
            if table is not None:
                both = np.concatenate((queries, keys), axis=1, dtype=np.float32)
                plan.rotate(both, table, head_size, bool(rotary_interleaved))
                queries, keys = both[:, : out.shape[1]], both[:, out.shape[1] :]
            layout = _native.PageLayout(
                _native.select_kernels(), native_dtype(FLOAT_TYPES[dtype]), kv_heads, head_size, head_size
            )
            plan.write_cache(keys, values, None, layout, 0)
            plan.attention(queries, out, None, layout, 0, *scoring, sinks=sinks, partials=partials())
            for span in lengths.spans:
                if span.start < span.end:
                    batch.add_sequence([0] * (span.end - span.start), span.start, [])
                    batch.bind(
                        key_cache.rows(span.row), value_cache.rows(span.row), *_row_bias(bias, span.row)
                    )
    key_cache.close()
    value_cache.close()
    output = out.reshape(shape) if is_new is None else _padded(out, is_new)
    return like(query, output), like(query, key_cache.present), like(query, value_cache.present)


def read_window(local_window_size: int, sliding_window_cache: int) -> int:
    """How many keys a query sees, its own included, or 0 for all."""
    choice("sliding_window_cache", sliding_window_cache, (0, 1))
    if local_window_size == -1 and not sliding_window_cache:
        return 0
    return integer("local_window_size", local_window_size, 1)


def _require_pair(first_name: str, first: object, second_name: str, second: object) -> None:
    if (first is None) != (second is None):
        raise InvalidArgumentError(
            f"only one of {first_name} and {second_name} is given; pass both or neither"
        )


def _split(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, kv_heads: int) -> list[Array]:
    """Queries, keys and values, each [batch, tokens, width], whether or not they came packed."""
    _require_pair("key", key, "value", value)
    queries = floats("query", query, ("batch", "tokens", "width"))
    if queries.dtype not in (np.float32, np.float16):
        raise InvalidArgumentError(f"query holds {queries.dtype}; expected float32 or float16", "query")
    held_heads = heads + 2 * kv_heads if key is None else heads
    head_size, rest = divmod(queries.shape[2], held_heads)
    if rest or not queries.size or head_size > MAX_HEAD_SIZE:
        raise InvalidArgumentError(
            f"query has shape {list(queries.shape)}; "
            f"expected at least one token, with {held_heads} heads of 1 to {MAX_HEAD_SIZE} channels",
            "query",
        )
    if key is None:
        ends = heads * head_size, (heads + kv_heads) * head_size
        return [queries[..., : ends[0]], queries[..., ends[0] : ends[1]], queries[..., ends[1] :]]
    shape = (*queries.shape[:2], kv_heads * head_size)
    keys, values = floats("key", key, shape), floats("value", value, shape)
    return [queries, keys.astype(queries.dtype, copy=False), values.astype(queries.dtype, copy=False)]


def _padded(out: Array, is_new: Array) -> Array:
    padded = np.zeros((*is_new.shape, out.shape[1]), out.dtype)
    padded[is_new] = out
    return padded


def _rotary_rows(
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None,
    lengths: Lengths,
    size: int,
) -> Array:
    """[cos | sin] for each new token."""
    length = max(lengths.total, lengths.longest if position_ids is None else 0)
    cos, sin = rotary_tables(cos_cache, sin_cache, size, length)
    if position_ids is not None:
        positions = _positions(position_ids, lengths, len(cos))
        return np.concatenate((cos[positions], sin[positions]), axis=1, dtype=np.float32)
    table, first, pairs = np.empty((lengths.num_tokens, 2 * cos.shape[1]), np.float32), 0, cos.shape[1]
    for _, start, end in lengths.spans:
        last = first + end - start
        table[first:last, :pairs], table[first:last, pairs:], first = cos[start:end], sin[start:end], last
    return table


def _positions(position_ids: Tensor, lengths: Lengths, count: int) -> Array:
    shape, is_new = (len(lengths.spans), lengths.width), lengths.new_tokens_mask()
    if not lengths.is_first_prompt:
        grid = indices("position_ids", position_ids, shape)
    elif (ids := indices("position_ids", position_ids, None)).size:  # onnxruntime reads only the first
        grid = np.broadcast_to(ids.flat[0] + np.arange(lengths.width), shape)
    else:
        raise refuse("position_ids", ids.tolist(), "at least the first position")
    positions = grid.reshape(-1) if is_new is None else grid[is_new]
    if (strays := positions[(positions < 0) | (positions >= count)]).size:
        raise InvalidArgumentError(
            f"a token is at position {strays[0]}; expected 0 to {count - 1}, the rotary tables' rows"
        )
    return positions


def _bias(attention_bias: Tensor, lengths: Lengths, heads: int) -> Array:
    batch, width = len(lengths.spans), lengths.width
    bias = floats("attention_bias", attention_bias, ("batch or 1", "heads or 1", width, "length"))
    if bias.shape[0] not in (1, batch) or bias.shape[1] not in (1, heads) or bias.shape[3] < lengths.longest:
        raise InvalidArgumentError(
            f"attention_bias has shape {list(bias.shape)}; "
            f"expected [{batch} or 1, {heads} or 1, {width}, at least {lengths.longest}]",
            "attention_bias",
        )
    return np.ascontiguousarray(bias[..., : lengths.longest], np.float32)


def _row_bias(bias: Array | None, row: int) -> tuple[Array | None, int]:
    return (None, 1) if bias is None else (bias[row % len(bias)].reshape(-1, bias.shape[3]), bias.shape[1])
