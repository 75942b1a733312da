import mmap

import numpy as np
import pytest

from sennit.ops import group_query_attention
from tests.onnx.nodes import add_rotary, attention_graph, make_call, peer_session
from tests.support.errors import refused

ABSENT = dict.fromkeys(("key", "value", "past_key", "past_value"))


def attend(feeds, attributes, *, in_place=False):
    bound = {"present_key": feeds["past_key"], "present_value": feeds["past_value"]} if in_place else {}
    return group_query_attention(**ABSENT | feeds, **attributes, **bound)


def copied(feeds):
    return {name: array.copy() for name, array in feeds.items()}


def random_call(seed, dtype):
    """A call that onnxruntime accepts, and how many of each row's tokens are not padding."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def chance(odds=0.3):
        return rng.random() < odds

    kind, form = pick("first", "later", "decode", "chunk"), pick("growing", "fixed", "fixed", "windowed")
    batch, new = 1 if kind == "later" else pick(1, 2, 3), 1 if kind == "decode" else pick(2, 5, 33, 70)
    is_padded = kind == "chunk" or (kind == "first" and form != "windowed")
    counts = rng.integers(1, new + 1, batch) if is_padded else np.full(batch, new)
    starts = rng.integers(1, pick(9, 80, 700), batch) * (kind != "first")
    window = pick(1, 2, 7, 40) if form == "windowed" or chance() else -1
    total = int(starts.max()) + new
    capacity = {"growing": starts.max(), "fixed": total + pick(0, 1, 50), "windowed": window + pick(0, 5)}[
        form
    ]
    total = capacity if form == "fixed" and kind == "decode" and chance() else total
    kv_heads, size = pick(1, 2, 3), pick(16, 32, 48, 64, 80, 112, 128)
    heads = kv_heads * pick(1, 2, 3, 8)
    feeds, attributes = make_call(
        starts + counts,
        new,
        capacity,
        total=total,
        heads=(heads, kv_heads),
        size=size,
        dtype=dtype,
        seed=seed,
    )
    attributes.update(local_window_size=window, sliding_window_cache=int(form == "windowed"))
    optional = {"scale": 0.17, "softcap": 1.5, "smooth_softmax": 1, "rotary_interleaved": 1}
    attributes.update({name: value for name, value in optional.items() if chance()})
    if kind == "chunk":
        feeds["query_seqlens"] = counts.astype(np.int32)
    if chance(0.6):
        add_rotary(feeds, attributes, total + 90, pick(8, size // 2))
        if chance():
            feeds["position_ids"] = rng.integers(0, 20 if kind == "first" else total, (batch, new))
    if chance():
        feeds["attention_bias"] = rng.standard_normal((pick(1, batch), pick(1, heads), new, total)).astype(
            dtype
        )
    if chance():
        feeds["head_sink"] = rng.standard_normal(heads).astype(dtype)
    if chance():
        feeds["query"] = np.concatenate([feeds["query"], feeds.pop("key"), feeds.pop("value")], axis=2)
    if chance():
        feeds["seqlens_k"] = feeds["seqlens_k"][:, None]
    return feeds, attributes, counts


def filled_rows(length, capacity, window):
    if length <= capacity:
        return length
    step = capacity - window + 1
    return length - step * -(-(length - capacity) // step)


def largest_difference(seed, dtype):
    """From onnxruntime, in the output and the filled rows, with the cache both shared and not."""
    feeds, attributes, counts = random_call(seed, dtype)
    expected = peer_session(attention_graph(feeds, attributes)).run(None, feeds)
    results = [attend(feeds, attributes)]
    if expected[1].shape == feeds["past_key"].shape:
        results.append(attend(copied(feeds), attributes, in_place=True))
        np.testing.assert_array_equal(results[0][0], results[1][0])
    differences = []
    for result in results:
        assert [(x.shape, x.dtype) for x in result] == [(x.shape, x.dtype) for x in expected]
        with np.errstate(invalid="ignore"):  # onnxruntime leaves junk in padded rows
            output, *caches = (a.astype(float) - b for a, b in zip(result, expected, strict=True))
        for row, last in enumerate(feeds["seqlens_k"].flat):
            filled = filled_rows(last + 1, expected[1].shape[2], attributes["local_window_size"])
            differences += [output[row, : counts[row]], *(cache[row, :, :filled] for cache in caches)]
    return np.max([np.abs(difference).max() for difference in differences])


@pytest.mark.parametrize(("dtype", "count", "tolerance"), [(np.float32, 300, 1e-4), (np.float16, 60, 1e-2)])
def test_random_calls_match_onnxruntime(dtype, count, tolerance):
    differences = {seed: largest_difference(seed, dtype) for seed in range(count)}
    assert not {seed: value for seed, value in differences.items() if not value <= tolerance}


def test_every_instruction_set_matches_onnxruntime(isa):
    assert all(largest_difference(seed, np.float32) <= 1e-4 for seed in range(1000, 1012))


@pytest.mark.parametrize("size", [1, 7, 20, 257])
def test_head_sizes_that_onnxruntime_refuses_follow_the_formula(size):
    feeds, attributes = make_call([40], 40, 0, heads=(1, 1), size=size)
    query, key, value = (feeds[name][0].astype(float) for name in ("query", "key", "value"))
    weights = np.tril(np.exp(query @ key.T / size**0.5))
    expected = weights @ value / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(attend(feeds, attributes)[0][0], expected, atol=1e-5)


def test_a_shared_cache_gains_one_row_each_and_agrees_with_a_growing_one():
    feeds, attributes = make_call([4, 8], 1, 16)
    feeds["seqlens_k"] = np.array([[3], [7]], np.int32)
    growing = feeds | {name: feeds[name][:, :, :7].copy() for name in ("past_key", "past_value")}
    for name in ("past_key", "past_value"):
        feeds[name][0, :, 3:] = feeds[name][1, :, 7:] = np.nan
    expected = copied(feeds)
    output, *presents = attend(feeds, attributes, in_place=True)
    for present, name in zip(presents, ("key", "value"), strict=True):
        expected[f"past_{name}"][[0, 1], :, [3, 7]] = feeds[name].reshape(2, 2, 16)
        np.testing.assert_array_equal(present, expected[f"past_{name}"])
        assert present is feeds[f"past_{name}"]
    grown_output, grown_keys, _ = attend(growing, attributes)
    assert grown_keys.shape == (2, 2, 8, 16)
    assert np.isfinite(output).all() and np.array_equal(output, grown_output)


def test_an_in_place_step_touches_only_the_filled_pages():
    feeds, attributes = make_call([100], 1, 0)
    memory = mmap.mmap(-1, 1 << 29, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    feeds["past_key"], feeds["past_value"] = np.frombuffer(memory, np.float32).reshape(2, 1, 2, -1, 16)
    attend(feeds, attributes, in_place=True)
    with open("/proc/self/pagemap", "rb") as pagemap:  # a page that was read or written is present
        pagemap.seek(feeds["past_key"].ctypes.data // mmap.PAGESIZE * 8)
        present = np.frombuffer(pagemap.read(len(memory) // mmap.PAGESIZE * 8), np.uint64) >> 63
    assert 4 <= present.sum() <= 16


def test_a_window_of_two_shows_a_query_itself_and_one_earlier_key():
    feeds, attributes = make_call([4], 4, 0, heads=(1, 1), size=4)
    feeds.update(query=np.zeros((1, 4, 4), np.float32), value=np.eye(4, dtype=np.float32)[None])
    expected = [[1, 0, 0, 0], [0.5, 0.5, 0, 0], [0, 0.5, 0.5, 0], [0, 0, 0.5, 0.5]]
    np.testing.assert_allclose(
        attend(feeds, attributes | {"local_window_size": 2})[0][0], expected, atol=1e-6
    )


def test_a_right_padded_row_starts_at_position_zero():
    feeds, attributes = make_call([2, 5], 5, 8)
    alone, _ = make_call([2], 2, 0)
    alone.update({name: feeds[name][:1, :2] for name in ("query", "key", "value")})
    for call in (feeds, alone):
        add_rotary(call, attributes, 8, 8)
    unwritten = feeds["past_key"][0, :, 2:].copy()
    output, keys, _ = attend(feeds, attributes, in_place=True)
    np.testing.assert_array_equal(output[0, :2], attend(alone, attributes)[0][0])
    np.testing.assert_array_equal(keys[0, :, 2:], unwritten)
    assert not output[0, 2:].any()


def test_a_bias_of_minus_infinity_hides_keys():
    feeds, attributes = make_call([100], 1, 99)
    bias = np.where(np.arange(100) < 90, -np.inf, 0).astype(np.float32).reshape(1, 1, 1, -1)
    windowed = attend(feeds, attributes | {"local_window_size": 10})[0]
    np.testing.assert_allclose(attend(feeds | {"attention_bias": bias}, attributes)[0], windowed, atol=1e-6)


def test_tensors_are_updated_in_place():
    import torch

    feeds, attributes = make_call([6], 2, 9)
    expected = attend(copied(feeds), attributes, in_place=True)
    tensors = {name: torch.from_numpy(array) for name, array in feeds.items()}
    assert torch.equal(attend(tensors, attributes, in_place=True)[0], torch.from_numpy(expected[0]))
    np.testing.assert_array_equal(feeds["past_value"], expected[2])


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seqlens_k": np.int32([50]), "total_sequence_length": 100}, "50 past tokens, but past_key holds 4"),
        ({"seqlens_k": np.int32([-1])}, "can't be negative"),
        ({"seqlens_k": np.int32([4])}, "less than the present length, 4"),
        ({"seqlens_k": np.int32([1, 1])}, r"expected \[1\]"),
        ({"total_sequence_length": 1}, "at most 0"),
        ({"total_sequence_length": 5}, r"present buffer of past_key has shape \[1, 2, 4, 16\]"),
        ({"query_seqlens": np.int32([2])}, "query_seqlens"),
        ({"sin_cache": ones(2, 8)}, "sin_cache has shape"),
        ({"cos_cache": ones(2, 8), "sin_cache": ones(2, 8)}, "at least 3 rows"),
        ({"cos_cache": ones(4, 9), "sin_cache": ones(4, 9)}, "1 to 8 columns"),
        ({"cos_cache": None}, "cos_cache is None"),
        ({"position_ids": np.int64([[4]])}, "position 4"),
        ({"position_ids": np.int64([[-1]])}, "position -1"),
        ({"attention_bias": ones(1, 1, 1, 2)}, "at least 3"),
        ({"head_sink": ones(3)}, "head_sink"),
        ({"value": None}, "both or neither"),
        ({"query": ones(1, 1, 63)}, "4 heads"),
        ({"query": ones(1, 1, 64, dtype=np.float16)}, "past_key holds float32"),
        ({"present_value": np.broadcast_to(np.float32(0), (1, 2, 4, 16))}, "read-only or strided"),
        ({"kv_num_heads": 3}, "a multiple"),
        ({"local_window_size": 0}, "local_window_size"),
        ({"local_window_size": 5, "sliding_window_cache": 1}, "at least the window"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(changes, cause):
    feeds, attributes = make_call([3], 1, 4)
    add_rotary(feeds, attributes, 4, 8)
    before = copied(feeds)
    bound = {"present_key": feeds["past_key"], "present_value": feeds["past_value"]}
    with refused(cause):
        group_query_attention(**feeds | attributes | bound | changes)
    np.testing.assert_equal(feeds, before)


def test_overlapping_buffers_are_refused():
    feeds, attributes = make_call([3], 1, 4)
    with refused("overlap"):
        attend(feeds | {"present_key": feeds["past_value"]}, attributes)
    with refused("overlap"):
        attend(feeds | {"past_value": feeds["past_key"]}, attributes, in_place=True)


def test_a_ragged_later_prompt_needs_its_counts():
    with refused("one at a time"):
        attend(*make_call([5, 7], 2, 8))
