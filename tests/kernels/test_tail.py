"""The end of a body that runs only on the rows that outputs need."""

import numpy as np
import pytest

from sennit import _native
from tests.kernels.rig import buffer, pool_of, zeros

ROWS, WIDTH = 12, 5


def run_tail(kernels, x, batch):
    """The tail doubles `x`, and also leaves each row that it sees in the buffer that is returned."""
    plan, seen, logits = _native.Plan(kernels, ROWS), zeros(ROWS, WIDTH), zeros(ROWS, WIDTH)
    plan.begin_tail([x])
    plan.map(x, seen)
    plan.map(x, x, scale=2)
    plan.begin_head(ROWS)
    plan.gather_outputs(x, logits)
    plan.sample(logits)
    plan.run(pool_of(1), batch)
    return seen


def test_only_rows_with_outputs_are_computed(kernels, rng):
    values, batch = rng.normal(size=(ROWS, WIDTH)).astype(np.float32), _native.Batch()
    for length, first, count in [(4, 3, 1), (3, 0, 0), (5, 1, 3)]:
        batch.add_sequence([0] * length, 0, [])
        if count:
            batch.score(first, [0] * count, zeros(count, 1), zeros(count, 2, np.int32))
    x, wanted = buffer(values), [3, 8, 9, 10]
    seen = run_tail(kernels, x, batch)
    np.testing.assert_array_equal(seen[:4], values[wanted])
    assert not seen[4:].any()
    np.testing.assert_array_equal(x[wanted], 2 * values[wanted])


def test_an_op_that_stores_every_row_is_refused(kernels):
    plan, x = _native.Plan(kernels, ROWS), zeros(ROWS, WIDTH)
    plan.begin_tail([x])
    with pytest.raises(ValueError, match="can't be in the tail"):
        plan.gather_picked(x, zeros(ROWS, WIDTH))
