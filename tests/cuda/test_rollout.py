"""The decode loop, and what capturing it needs."""

import numpy as np
import pytest
import torch

from sennit.rollout import SamplingConfig
from tests.cuda.support import ON_GPU, PLACE, needs_gpu
from tests.support.checkpoints import random_model, reference
from tests.support.rollouts import assert_logprobs_match, first_call, left_padded, open_rollout

PROMPTS = [[5, 6, 7], [8]]
SMALL = {"device": "cuda", "cache_memory": "64MiB", "eos": None}


@pytest.mark.parametrize("filters", [{}, {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3}])
def test_one_list_of_launches_replays_every_step_and_draws_the_tokens_of_the_cpu(filters):
    sampling = SamplingConfig(40 if ON_GPU else 3, **filters)
    with open_rollout(random_model("qwen3_5").to(PLACE), **SMALL) as rollout:
        completions = rollout.complete(PROMPTS, sampling)
        *_, loop = rollout._model.executors["main"].replays.values()
        assert loop.num_runs >= rollout.stats.num_decode_steps > 1 and loop.is_captured == ON_GPU
    with open_rollout(reference("qwen3_5"), eos=None) as cpu:
        for ours, theirs in zip(completions, cpu.complete(PROMPTS, sampling), strict=True):
            assert ours.token_ids == theirs.token_ids
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-3)


def test_a_step_never_reads_the_device(monkeypatch):
    from sennit.backends.cuda.executor import CudaExecutor
    from sennit.program.step import StepInput

    def guard(name):
        read = getattr(torch.Tensor, name)

        def guarded(tensor, *arguments, **keywords):
            assert tensor.untyped_storage().data_ptr() not in on_device, f"a step called {name}"
            return read(tensor, *arguments, **keywords)

        monkeypatch.setattr(torch.Tensor, name, guarded)

    with open_rollout(random_model("qwen3_5"), **SMALL) as rollout:
        executor = rollout._model.executors["main"]
        assert isinstance(executor, CudaExecutor)
        values = [value for launch in executor._body.launches for value in launch.arguments.values()]
        on_device = {
            x.untyped_storage().data_ptr() for x in (*values, executor._results) if torch.is_tensor(x)
        }
        step = StepInput.empty()
        step.add_arrival(0, {0: [-1, 3, 0], 1: [0]})
        step.add_sequence(0, [5, 6, 7], 0)
        step.add_output(2, target=9, num_top=2)
        for name in ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"):
            guard(name)
        monkeypatch.setattr(
            type(executor._device), "synchronize", counted(waits := [], executor._device.synchronize)
        )
        assert executor.run(step).tokens == [9] and len(waits) == 1
        with pytest.raises(AssertionError, match="called tolist"):
            executor._results.tolist()


def counted(calls, function):
    return lambda _: calls.append(function())


@needs_gpu
@pytest.mark.parametrize("name", ["qwen3_next", "gpt2", "kimi_linear"])
def test_weights_sync_on_the_device_and_the_cache_can_be_released(name):
    model, updated = random_model(name).cuda(), random_model(name, seed=1)
    with open_rollout(model, eos=None, cache_memory="512MiB") as rollout:
        request = left_padded(PROMPTS)
        request.prompt_ids = request.prompt_ids.cuda()
        assert rollout.generate(request, SamplingConfig(4, n_samples_per_prompt=150)).input_ids.is_cuda
        model.load_state_dict(updated.state_dict())
        rollout.sync_weights()
        rollout.release_cache()
        assert rollout.cache_bytes == 0
        for prompt, reply in zip(PROMPTS, first_call(rollout, PROMPTS, SamplingConfig(40)), strict=True):
            assert_logprobs_match(updated, prompt, reply.token_ids, reply.logprobs)
