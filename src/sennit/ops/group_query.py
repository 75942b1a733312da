"""onnxruntime's GroupQueryAttention, on the caller's own cache buffers."""

import numpy as np

from sennit import _native
from sennit.errors import InvalidArgumentError
from sennit.ops.arrays import Tensor, floats, indices, like, rows
from sennit.ops.attention import MAX_HEAD_SIZE, MAX_HEADS, partials, per_head
from sennit.ops.bound import BoundBuffer, Lengths, rotary_tables
from sennit.ops.runtime import one_step
from sennit.plan.formats import FLOAT_TYPES, Array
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
    bias = None if attention_bias is None else _bias(attention_bias, lengths, heads, queries.shape[1])

    is_new = np.arange(queries.shape[1]) < np.array([[span.end - span.start] for span in lengths.spans])
    out = np.empty((np.count_nonzero(is_new), queries.shape[2]), dtype)
    choice("do_rotary", do_rotary, (0, 1))
    choice("rotary_interleaved", rotary_interleaved, (0, 1))
    table = (
        _rotary_rows(cos_cache, sin_cache, position_ids, lengths, is_new, head_size) if do_rotary else None
    )

    key_cache.open()
    value_cache.open()
    if tokens := len(out):
        queries, keys, values = (
            rows(x if tokens == is_new.size else x[is_new], tokens) for x in (queries, keys, values)
        )
        with one_step(tokens) as (plan, batch):
            if table is not None:
                both = np.concatenate((queries, keys), axis=1, dtype=np.float32)
                plan.rotate(both, table, head_size, bool(rotary_interleaved))
                queries, keys = both[:, : out.shape[1]], both[:, out.shape[1] :]
            layout = _native.PageLayout(
                _native.select_kernels(), FLOAT_TYPES[dtype], kv_heads, head_size, head_size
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
    output = _padded(out, is_new)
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
    others = floats("key", key, shape), floats("value", value, shape)
    return [queries, *(other.astype(queries.dtype, copy=False) for other in others)]


def _padded(out: Array, is_new: Array) -> Array:
    if len(out) == is_new.size:
        return out.reshape(*is_new.shape, -1)
    padded = np.zeros((*is_new.shape, out.shape[1]), out.dtype)
    padded[is_new] = out
    return padded


def _rotary_rows(
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None,
    lengths: Lengths,
    is_new: Array,
    size: int,
) -> Array:
    """[cos | sin] for each new token."""
    cos, sin = rotary_tables(cos_cache, sin_cache, size, lengths.total)
    offsets = np.arange(is_new.shape[1])
    if position_ids is None:
        grid = np.array([[span.start] for span in lengths.spans]) + offsets
    elif not lengths.is_first_prompt:
        grid = indices("position_ids", position_ids, is_new.shape)
    elif (ids := indices("position_ids", position_ids, None)).size:  # onnxruntime reads only the first
        grid = np.broadcast_to(ids.flat[0] + offsets, is_new.shape)
    else:
        raise refuse("position_ids", ids.tolist(), "at least the first position")
    positions = grid[is_new]
    if (strays := positions[(positions < 0) | (positions >= len(cos))]).size:
        raise InvalidArgumentError(
            f"a token is at position {strays[0]}; expected 0 to {len(cos) - 1}, the rotary tables' rows"
        )
    return np.concatenate((cos[positions], sin[positions]), axis=1, dtype=np.float32)


def _bias(attention_bias: Tensor, lengths: Lengths, heads: int, width: int) -> Array:
    bias = floats("attention_bias", attention_bias, ("batch or 1", "heads or 1", width, "length"))
    batch = len(lengths.spans)
    if bias.shape[0] not in (1, batch) or bias.shape[1] not in (1, heads) or bias.shape[3] < lengths.longest:
        raise InvalidArgumentError(
            f"attention_bias has shape {list(bias.shape)}; "
            f"expected [{batch} or 1, {heads} or 1, {width}, at least {lengths.longest}]",
            "attention_bias",
        )
    return np.ascontiguousarray(bias[..., : lengths.longest], np.float32)


def _row_bias(bias: Array | None, row: int) -> tuple[Array | None, int]:
    return (None, 1) if bias is None else (bias[row % len(bias)].reshape(-1, bias.shape[3]), bias.shape[1])
