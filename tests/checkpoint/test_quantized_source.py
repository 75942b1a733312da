"""Joining and reordering rows that are stored in blocks."""

import numpy as np
import pytest

from sennit.checkpoint.tensor import QuantizedSource, TensorSource
from sennit.program.formats import Blocks, Encoding
from tests.kernels.ggml import dequantize, random_blocks

INPUTS = 256


def stored(name, rows, *, seed=0, scale=None):
    """A source of random blocks, and its values. With `scale`, row i is multiplied by scale * 2**i."""
    codes = random_blocks(np.random.default_rng(seed), name, rows, INPUTS)
    scales = None if scale is None else np.float32(scale * 2.0 ** np.arange(rows))[:, None]

    def fetch_blocks(first, end):
        return Blocks(codes[first:end], None if scales is None else scales[first:end])

    source = QuantizedSource.of_blocks((rows, INPUTS), Encoding.ggml(name), fetch_blocks)
    return source, dequantize(codes, name) * (1 if scales is None else scales)


def assert_every_run_of_rows_is(source, expected):
    assert source.shape == expected.shape
    for start in range(len(expected)):
        for stop in range(start, len(expected) + 1):
            np.testing.assert_array_equal(source.read(start, stop), expected[start:stop])


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"])
def test_parts_of_one_type_join_as_blocks(name):
    (first, first_values), (second, second_values) = stored(name, 3), stored(name, 7, seed=1)
    joined = TensorSource.join([first, second.narrow(2, 6), first])
    assert joined.encoding == Encoding.ggml(name)
    assert_every_run_of_rows_is(joined, np.concatenate([first_values, second_values[2:6], first_values]))
    np.testing.assert_array_equal(joined.narrow(3, 9).read_blocks(0, 4).codes, second.read_blocks(2, 6).codes)


def test_each_joined_part_keeps_its_own_scales_or_none():
    parts, values = zip(
        stored("NVFP4", 2, scale=0.5), stored("NVFP4", 3, seed=1), stored("NVFP4", 2, scale=4), strict=True
    )
    joined = TensorSource.join(parts)
    assert isinstance(joined, QuantizedSource)
    assert_every_run_of_rows_is(joined, np.concatenate(values))


def test_parts_of_different_types_join_as_floats():
    floats = np.random.default_rng(0).normal(size=(2, INPUTS)).astype(np.float32)
    parts, values = zip(
        stored("Q4_K", 3), stored("Q6_K", 2), (TensorSource.from_array(floats), floats), strict=True
    )
    for count in (2, 3):
        joined = TensorSource.join(parts[:count])
        assert not isinstance(joined, QuantizedSource)
        assert_every_run_of_rows_is(joined, np.concatenate(values[:count]))


@pytest.mark.parametrize(("name", "scale"), [("Q4_K", None), ("NVFP4", 0.25)])
def test_taken_rows_keep_their_blocks_and_scales(name, scale):
    source, values = stored(name, 9, scale=scale)
    order = [5, 0, 0, 6, 2, 1]
    taken = source.narrow(2, 9).take_rows(order)
    assert taken.encoding == Encoding.ggml(name)
    assert_every_run_of_rows_is(taken, values[2:][order])


def test_rows_are_taken_across_joined_parts():
    parts, values = zip(stored("Q5_K", 3), stored("Q5_K", 3, seed=1), strict=True)
    order = [0, 3, 1, 4, 2, 5]
    taken = TensorSource.join(parts).take_rows(order)
    assert isinstance(taken, QuantizedSource)
    assert_every_run_of_rows_is(taken, np.concatenate(values)[order])


def test_whole_matrices_are_taken_from_a_stack():
    source, values = stored("Q4_K", 6)
    taken = source.reshape((3, 2, INPUTS)).take_rows([2, 0])
    assert_every_run_of_rows_is(taken, values.reshape(3, 2, INPUTS)[[2, 0]])
