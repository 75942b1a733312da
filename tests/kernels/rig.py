"""Buffers for the kernels, one-step plans, and the activations in float64."""

import functools
import math

import ml_dtypes
import numpy as np

from sennit import _native
from sennit._native import Activation, DType
from sennit.backends.cpu import memory

CARRIERS = {DType[dtype.name]: carrier for dtype, carrier in memory.CARRIERS.items()}

# The most that rounding to each type changes a value, relative to it.
ROUNDING = {DType.float32: 2.0**-24, DType.bfloat16: 2.0**-8, DType.float16: 2.0**-11}


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS = {
    Activation.none: lambda x: x,
    Activation.silu: lambda x: x * _sigmoid(x),
    Activation.sigmoid: _sigmoid,
    Activation.gelu: lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    Activation.gelu_tanh: lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    Activation.relu: lambda x: np.maximum(x, 0),
    Activation.tanh: np.tanh,
    Activation.relu2: lambda x: np.maximum(x, 0) ** 2,
    Activation.clamped_gate: lambda x: np.minimum(x, 7) * _sigmoid(1.702 * np.minimum(x, 7)),
    Activation.clamped_up: lambda x: np.clip(x, -7, 7) + 1,
}


def zeros(rows, columns, carrier=np.float32):
    """Rows that start on a cache line and end in at least a line of zeros, as a plan's buffers do."""
    stride = (columns * np.dtype(carrier).itemsize // 64 + 2) * 64
    return _native.Memory(rows * stride, False).view().view(carrier).reshape(rows, -1)[:, :columns]


def _numbers(array):
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def buffer(values, dtype=DType.float32):
    values = np.atleast_2d(values)
    array = zeros(*values.shape, CARRIERS[dtype])
    _numbers(array)[:] = values.astype(np.float32)
    return array


def read(array):
    return _numbers(array).astype(np.float64)


def rounded(values, dtype):
    return read(buffer(values, dtype))


def batch_of(tokens, start=0, pages=()):
    batch = _native.Batch()
    batch.add_sequence(tokens, start, [pages])
    return batch


@functools.cache
def pool_of(threads):
    """Shared, since an emulator is slow to map a pool's scratch memory, and keeps a record of each page."""
    return _native.ThreadPool(threads)


def run(kernels, op, *arguments, batch=None, rows=0, threads=1, **options):
    """Run one op on `rows` rows, which are those of `batch` if there is one."""
    plan = _native.Plan(kernels, rows)
    getattr(plan, op)(*arguments, **options)
    plan.run(pool_of(threads), batch or (batch_of([0] * rows) if rows else _native.Batch()))


def assert_close(array, expected, dtype=DType.float32, error=2e-6):
    """`error` is that of fp32 arithmetic on values near 1. Storing the result may add one rounding."""
    np.testing.assert_allclose(
        read(array), expected, rtol=error + ROUNDING[dtype], atol=error, equal_nan=False
    )


def assert_same_bits(array, expected):
    np.testing.assert_array_equal(array.view(f"u{array.itemsize}"), expected.view(f"u{expected.itemsize}"))


def assert_rows_are_independent(compute, rows):
    """`compute(rows, threads)` returns the results for a slice of the rows."""
    whole = compute(slice(0, rows), 1)
    for threads in (3, 9, 64):
        assert_same_bits(compute(slice(0, rows), threads), whole)
    assert_same_bits(compute(slice(rows - 1, rows), 64), whole[-1:])
    for count in range(1, 14):
        part = slice(rows - count, rows)
        assert_same_bits(compute(part, 1 + count % 2), whole[part])
