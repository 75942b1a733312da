import copy
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support.checkpoints import reference
from tests.support.logprobs import TOLERANCE, random_tokens
from tests.support.rollouts import left_padded, open_rollout

PROMPTS = [random_tokens(length, seed=length) for length in (9, 30, 2)]


@pytest.fixture
def deepspeed(monkeypatch, tmp_path):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    import deepspeed.runtime.rollout

    return deepspeed


def test_a_greedy_batch_equals_that_of_deepspeeds_own_engine(deepspeed):
    theirs, model = deepspeed.runtime.rollout, copy.deepcopy(reference("qwen3"))
    sampling = theirs.SamplingConfig(12, temperature=0, n_samples_per_prompt=2)
    end = open_rollout(model).complete(PROMPTS, sampling)[0].token_ids[4]
    request = left_padded(PROMPTS, end, theirs.RolloutRequest)
    rollout = open_rollout(model, pad=end, eos=end)
    batch = rollout.generate(request, sampling)
    tokenizer = SimpleNamespace(pad_token_id=end, eos_token_id=end)
    expected = theirs.HybridEngineRollout(SimpleNamespace(module=model), tokenizer).generate(
        request, sampling
    )
    assert isinstance(rollout, theirs.RolloutEngine) and isinstance(batch, theirs.RolloutBatch)
    assert not batch.attention_mask[0, -1]
    for name in ("input_ids", "attention_mask", "response_start_idx"):
        torch.testing.assert_close(getattr(batch, name), getattr(expected, name))


@pytest.mark.slow
def test_a_deepspeed_engine_distils_on_rollouts_from_its_current_weights(deepspeed, monkeypatch, tmp_path):
    theirs, student = deepspeed.runtime.rollout, copy.deepcopy(reference("qwen3"))
    for name, value in {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }.items():
        monkeypatch.setenv(name, value)
    # One process needs no shared-memory collectives, which DeepSpeed would compile first.
    monkeypatch.setattr(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        engine, *_ = deepspeed.initialize(
            model=student,
            optimizer=torch.optim.Adam(student.parameters(), 0.01),
            config={"train_batch_size": 6, "zero_optimization": {"stage": 2}},
        )
        rollout, request = open_rollout(engine), left_padded(PROMPTS, kind=theirs.RolloutRequest)
        for step in range(3):
            rollout.sync_weights(step)
            batch = rollout.generate(request, theirs.SamplingConfig(8, n_samples_per_prompt=2))
            targets = theirs.ResponseTokenBatch.from_rollout(batch)
            inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
            logits = targets.select_causal_logits(engine(**inputs).logits)
            logprobs = logits.log_softmax(-1).gather(-1, targets.target_ids[..., None])[..., 0]
            sampled = batch.logprobs[batch.attention_mask[:, 30:].bool()]
            torch.testing.assert_close(logprobs[targets.response_mask], sampled, rtol=0, atol=TOLERANCE)
            with torch.no_grad():
                teacher = targets.select_causal_logits(reference("llama")(**inputs).logits)
            engine.backward(theirs.generalized_jsd_loss(logits, teacher, targets.response_mask).loss)
            engine.step()
        assert not torch.equal(student.lm_head.weight, reference("qwen3").lm_head.weight)
    finally:
        torch.distributed.destroy_process_group()
