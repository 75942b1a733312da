"""The keywords that flash-linear-attention takes through **kwargs."""

import numpy as np
import pytest

from sennit import ops
from sennit.errors import InvalidArgumentError


@pytest.mark.parametrize("op", [ops.chunk_kda, ops.chunk_gated_delta_rule])
def test_the_old_name_of_state_v_first_works_and_other_keywords_are_ignored(op):
    q, v = (np.random.default_rng(0).random((1, 3, 1, size), np.float32) for size in (4, 6))
    given = q, q, v, -q if op is ops.chunk_kda else -q[..., 0], q[..., 0]
    with pytest.deprecated_call(match="state_v_first"):
        _, state = op(*given, output_final_state=True, transpose_state_layout=True, use_cache=True)
    np.testing.assert_array_equal(state, op(*given, output_final_state=True, state_v_first=True)[1])
    for refused in ({"transpose_state_layout": True, "state_v_first": True}, {"head_first": True}):
        with pytest.raises(InvalidArgumentError, match=next(iter(refused))):
            op(*given, **refused)
