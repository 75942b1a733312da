import json

import pytest

from benchmarks import many_threads
from benchmarks.stepping import load, step_after
from sennit import LLM
from sennit.backends.cpu import CpuBackend, lowering
from sennit.backends.cpu.fusion import Chain, RoutedLinears, fuse
from sennit.program import ops
from sennit.program.formats import DType, Encoding
from sennit.program.recorder import Recorder
from tests.support.checkpoints import checkpoint
from tests.support.logprobs import random_tokens, score


@pytest.mark.parametrize(
    ("family", "quantization", "kinds"),
    [
        ("qwen3_moe", None, {Chain}),
        ("qwen3_moe", "int4", {Chain, RoutedLinears}),
        ("qwen3_5_moe", "int8", {Chain, RoutedLinears}),
        ("gemma2", None, {Chain}),
    ],
)
def test_fusion_changes_no_bit(monkeypatch, family, quantization, kinds):
    def scores(rewrite):
        monkeypatch.setattr(lowering, "fuse", rewrite)
        with LLM(checkpoint(family), quantization=quantization, threads=3) as llm:
            return score(llm, random_tokens(150)).tobytes()

    seen = set()

    def watched(part, read_later):
        fused = fuse(part, read_later)
        seen.update(map(type, fused))
        return fused

    assert scores(watched) == scores(lambda part, _: part)
    assert seen & {Chain, RoutedLinears} == kinds


@pytest.fixture
def experts():
    """A route, its quantized experts, and the sum of their results."""
    backend = CpuBackend(1)
    recorder = Recorder(backend, 4)
    x, inputs, results = recorder.buffer(32), recorder.buffer(32, rows=8), recorder.buffer(32, rows=8)
    offsets, places = recorder.buffer(5, DType.int32, rows=1), recorder.buffer(2, DType.int32)
    matrix = backend.new_matrix(Encoding(DType.int4), 32, 32, 4, gated=False)
    return (
        ops.Route(recorder.buffer(4), x, inputs, offsets, places, recorder.buffer(2)),
        ops.Linear(inputs, matrix, results, offsets=offsets),
        ops.Combine(results, places, None, x),
    )


def test_sorted_rows_are_written_if_anything_else_reads_them(experts):
    route, linear, combine = experts
    assert fuse(experts, ()) == [RoutedLinears(route, (linear,)), combine]
    assert fuse(experts, {route.sorted.storage}) == list(experts)
    measured = [*experts, ops.AddSquares(route.sorted, route.x)]
    assert fuse(measured, ()) == measured


def test_a_chain_ends_before_it_would_write_what_another_row_still_reads(experts):
    *_, combine = experts
    in_place, overwrite = ops.Map(combine.out, combine.out), ops.Map(combine.out, combine.sorted)
    assert fuse([combine, in_place, overwrite], ()) == [Chain((combine, in_place)), overwrite]


def test_a_decoded_token_of_a_30b_a3b_shape_has_few_phases(tmp_path):
    narrow = {"num_hidden_layers": 2, "num_experts": 64, "vocab_size": 1024}
    config = many_threads.SHARED | many_threads.SHAPES["Qwen3-30B-A3B"] | narrow
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load(tmp_path, load_format="dummy", quantization="int4", threads=1)
    body, whole = (
        many_threads.model_step(model, step_after(model, 512, 1, samples=samples), 64)[0]
        for samples in (False, True)
    )
    assert body == 2 * 8
    assert body < whole <= body + 2
