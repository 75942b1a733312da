"""Programs and steps that are written by hand, on the CPU back end."""

import numpy as np
import pytest

from sennit import _native
from sennit.backends.cpu import CpuBackend
from sennit.program import limits, ops
from sennit.program.recorder import Recorder
from sennit.program.step import ALL_TOKENS, NO_TOKEN, Sampler, Status, StepInput

VOCAB_SIZE = 40


@pytest.fixture
def sampling():
    """An executor whose logits are its input."""
    backend = CpuBackend(1)
    recorder = Recorder(backend, 8)
    recorder.add(ops.Sample(recorder.begin_head(recorder.input("logits", VOCAB_SIZE))))
    return backend.compile(recorder.program(), [backend.pool_memory(2, 64, 4096)])


def one_row_each(samplers):
    step = StepInput.empty()
    for seat, settings in enumerate(samplers):
        step.add_arrival(seat, {}, Sampler(tokens=[0], num_prompt_tokens=1, **settings))
        step.add_sequence(seat, [0], 0)
    return step


def test_the_limits_are_the_kernels():
    for name in ("PAGE_TOKENS", "BLOCK_INPUTS", "MAX_THREADS"):
        assert getattr(limits, name) == getattr(_native, name)


def test_each_output_has_its_own_status(sampling):
    logits = np.tile(np.arange(VOCAB_SIZE, dtype=np.float32), (6, 1))
    logits[[1, 5], 3] = np.nan
    sampling.write("logits", logits)
    only_seven = np.array([1 << 7, 0], np.int32)
    step = one_row_each([{}, {}, {}, {"logit_bias": {7: -np.inf}}, {"min_tokens": 1, "end_tokens": {7}}, {}])
    step.add_output(0, num_top=ALL_TOKENS)
    step.add_output(1)
    for row in (2, 3, 4):
        step.add_output(row, allowed=only_seven)
    step.add_output(5, target=2, num_top=0)

    result = sampling.run(step)
    assert result.tokens == [VOCAB_SIZE - 1, NO_TOKEN, 7, NO_TOKEN, NO_TOKEN, NO_TOKEN]
    ok, bad, stuck = Status.OK, Status.NOT_FINITE, Status.NOTHING_ALLOWED
    assert result.statuses == [ok, bad, ok, stuck, stuck, bad]
    expected = logits[0] - np.logaddexp.reduce(logits[0].astype(np.float64))
    np.testing.assert_allclose(result.logprobs[0].values[1:], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seats": [5]}, "no sequence has arrived at seat 5"),
        ({"row_starts": [0, 2]}, "don't agree in length"),
        ({"table_changes": [0, 0, 0, 2, 1]}, "cut short"),
        ({"table_changes": [0, 0, 1, 1, 1]}, "leaves a gap"),
        ({"table_changes": [0, 1, 0, 0]}, "no track 1"),
        ({"copies": [0, 0, 2]}, "two different rows"),
        ({"taps": [0, 0]}, "no table for its tap"),
        ({"output_rows": [1], "output_targets": [0]}, "belongs to no sequence"),
        ({"output_rows": [-1], "output_targets": [0]}, "rising order"),
        ({"output_rows": [0], "output_targets": [VOCAB_SIZE]}, "outside the vocabulary"),
        ({"output_rows": [0], "output_targets": [NO_TOKEN], "arrivals": {0: None}}, "without a sampler"),
        ({"num_top": {3: 1}}, "no output 3"),
    ],
)
def test_an_index_out_of_range_is_refused(sampling, changes, cause):
    with pytest.raises(ValueError, match=cause):
        sampling.run(one_row_each([{}])._replace(**changes))


def test_programs_that_name_one_storage_share_it():
    backend = CpuBackend(1)
    first, second = Recorder(backend, 4), Recorder(backend, 4, "second")
    between = second.input("between", 3)
    first.add(ops.Map(first.input("x", 3), between, scale=2))
    second.outputs["y"] = second.buffer(3)
    second.add(ops.Map(between, second.outputs["y"], scale=5))
    doubling, rest = (backend.compile(recorder.program()) for recorder in (first, second))
    doubling.write("x", np.array([[1, 2, 3]], np.float32))
    for executor in (doubling, rest):
        executor.run(one_row_each([{}]))
    assert rest.read("y", 1).tolist() == [[10, 20, 30]]
