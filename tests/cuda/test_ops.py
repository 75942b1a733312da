"""The public delta rules on the device, against the CPU's."""

import pytest
import torch

from sennit import ops
from tests.cuda.support import ON_GPU, PLACE


@pytest.mark.parametrize("op", [ops.chunk_kda, ops.chunk_gated_delta_rule])
def test_packed_sequences_match_the_cpu_without_a_wait(op, monkeypatch):
    torch.manual_seed(0)
    bounds = torch.tensor([0, 35, 35, 38])
    given = {
        "q": torch.randn(1, 38, 1, 13),
        "k": torch.randn(1, 38, 1, 13),
        "v": torch.randn(1, 38, 2, 21),
        "g": torch.randn(1, 38, 2, *[13] * (op is ops.chunk_kda)),
        "beta": torch.rand(1, 38, 2),
        "A_log": torch.randn(2),
        "initial_state": torch.randn(3, 2, 13, 21),
        "cu_seqlens": bounds,
        "chunk_indices": ops.prepare_chunk_indices(bounds, 32),
    }
    flags = (
        "output_final_state",
        "use_qk_l2norm_in_kernel",
        "use_gate_in_kernel",
        "return_intermediate_states",
    )
    settings = dict.fromkeys(flags, True) | {"chunk_size": 32}
    expected, given = op(**given, **settings), {name: x.to(PLACE) for name, x in given.items()}
    if ON_GPU:
        op(**given, **settings)  # compiles
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # which fails at any wait
            results = op(**given, **settings)
        graph.replay()
    else:
        monkeypatch.setattr(ops.delta_rule, "is_on_gpu", lambda _: True)
        results = op(**given, **settings)
    for ours, theirs in zip(results, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=1e-4)
