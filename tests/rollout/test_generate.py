import copy
import math
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sennit import GenerationError
from sennit.rollout import Rollout, RolloutRequest, SamplingConfig
from tests.support.checkpoints import random_model, reference
from tests.support.errors import refused
from tests.support.families import VOCAB_SIZE
from tests.support.logprobs import random_tokens, reference_score
from tests.support.rollouts import PAD, assert_logprobs_match, first_call, left_padded, open_rollout
from tests.support.tokenizer import EOS

PROMPTS = [random_tokens(length, seed=length) for length in (50, 1, 33)]
SAMPLED = SamplingConfig(12, n_samples_per_prompt=3)


@pytest.fixture(scope="module")
def rollout():
    with open_rollout(reference()) as rollout:
        yield rollout


@pytest.mark.parametrize(
    "family", ["qwen3", "gemma3", "llama4", "qwen3_5", "qwen3_next", "kimi_linear", "granite_hybrid"]
)
def test_greedy_equals_transformers_with_left_padding_and_pad_as_the_end_token(family):
    model, greedy = reference(family), SamplingConfig(16, temperature=0)
    end = open_rollout(model).complete(PROMPTS, greedy)[0].token_ids[5]
    request = left_padded(PROMPTS, end)
    batch = open_rollout(model, pad=end, eos=end, dtype="float32").generate(request, greedy)
    expected = model.generate(
        request.prompt_ids,
        attention_mask=request.prompt_attention_mask,
        max_new_tokens=16,
        do_sample=False,
        pad_token_id=end,
        eos_token_id=[end, EOS],
    )
    assert torch.equal(batch.input_ids, expected)
    length = expected[0, 50:].tolist().index(end) + 1
    assert length <= 6 < batch.seq_len - 50
    assert batch.attention_mask[0].tolist() == [1] * (50 + length) + [0] * (batch.seq_len - 50 - length)


def test_logprobs_are_the_trainers(family):
    model, prompt = reference(family), PROMPTS[0]
    sampling = SamplingConfig(20, temperature=0.8, n_samples_per_prompt=2)
    completion = open_rollout(model).complete([prompt], sampling)[1]
    assert_logprobs_match(model, prompt, completion.token_ids, completion.logprobs, 0.8)


def test_a_batch_is_laid_out_as_deepspeeds():
    model = copy.deepcopy(reference())
    rollout, request = open_rollout(model), left_padded(PROMPTS)
    model.generation_config.eos_token_id = [-1, *range(1, 40)]
    batch = rollout.generate(request, SAMPLED)
    completions = first_call(rollout, PROMPTS, SAMPLED)
    lengths = [len(completion.token_ids) for completion in completions]
    assert min(lengths) < max(lengths)
    assert (batch.batch_size, batch.seq_len) == (9, 50 + max(lengths))
    assert batch.response_start_idx.tolist() == [50] * 9
    assert (
        batch.input_ids.dtype == batch.attention_mask.dtype == batch.response_start_idx.dtype == torch.int64
    )
    for row, (completion, length) in enumerate(zip(completions, lengths, strict=True)):
        rest = max(lengths) - length
        ids, mask = request.prompt_ids[row // 3].tolist(), request.prompt_attention_mask[row // 3].tolist()
        assert batch.input_ids[row].tolist() == ids + completion.token_ids + [PAD] * rest
        assert batch.attention_mask[row].tolist() == mask + [1] * length + [0] * rest
        assert batch.logprobs[row].tolist() == completion.logprobs + [0] * rest
        is_end = [token in (EOS, *range(1, 40)) for token in completion.token_ids]
        assert not any(is_end[:-1]) and (is_end[-1] or length == 12)


def test_arrays_and_any_objects_with_the_fields_will_do(rollout):
    request = SimpleNamespace(
        prompt_ids=np.array([[-100, 7]], np.int32), prompt_attention_mask=[[False, True]]
    )
    batch = rollout.generate(request, SimpleNamespace(max_new_tokens=3, temperature=-1.0))
    [expected] = rollout.complete([[7]], SamplingConfig(3, temperature=0))
    assert isinstance(batch.input_ids, np.ndarray)
    assert batch.input_ids.tolist() == [[-100, 7, *expected.token_ids]]


def test_the_end_token_pads_when_there_is_no_pad_token():
    model, request = copy.deepcopy(reference()), left_padded(PROMPTS)
    model.generation_config.eos_token_id = list(range(40))
    batch = open_rollout(model, pad=None).generate(request, SAMPLED)
    assert set(batch.input_ids[:, 50:][batch.attention_mask[:, 50:] == 0].tolist()) == {EOS}
    with refused("neither a pad_token_id nor an eos_token_id"):
        open_rollout(model, pad=None, eos=None).generate(request, SAMPLED)


def test_a_seed_repeats_while_rows_calls_and_seeds_differ():
    def two_calls(seed):
        rollout = open_rollout(reference(), seed=seed)
        calls = [rollout.complete([PROMPTS[0]] * 2, SAMPLED) for _ in range(2)]
        return [tuple(completion.token_ids) for call in calls for completion in call]

    assert two_calls(1) == two_calls(1)
    assert len({*two_calls(1), *two_calls(2), *two_calls(None), *two_calls(None)}) == 4 * 12


def test_pairs_of_tokens_fit_the_filtered_distribution(rollout):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    def distribution(tokens):
        scores = torch.from_numpy(reference_score(reference(), [*tokens, 0])[-1:])
        for warper in (TemperatureLogitsWarper(1.3), TopKLogitsWarper(7), TopPLogitsWarper(0.85)):
            scores = warper(None, scores)
        return {token: p for token, p in enumerate(scores[0].softmax(-1).tolist()) if p}

    prompt = PROMPTS[0][:5]
    expected = {
        (first, second): p * q
        for first, p in distribution(prompt).items()
        for second, q in distribution([*prompt, first]).items()
    }
    sampling = SamplingConfig(2, temperature=1.3, top_p=0.85, top_k=7, n_samples_per_prompt=1000)
    rollout.num_calls = 0
    completions = [completion for _ in range(4) for completion in rollout.complete([prompt], sampling)]
    for completion in completions:
        assert abs(sum(completion.logprobs) - math.log(expected[tuple(completion.token_ids)])) < 1e-3
    counts = Counter(tuple(completion.token_ids) for completion in completions)
    chi_square = sum((counts[pair] - 4000 * p) ** 2 / (4000 * p) for pair, p in expected.items())
    freedom = len(expected) - 1
    assert freedom > 15
    assert torch.special.gammaincc(torch.tensor(freedom / 2), torch.tensor(chi_square / 2)) > 0.001


@pytest.mark.parametrize(
    ("ids", "mask", "cause"),
    [
        ([[1, 2, 3], [1, 2, 3]], [[1, 1, 1], [1, 0, 1]], "row 1 of prompt_attention_mask has a hole"),
        ([[1, 2, 3]], [[1, 1, 0]], "padding on the right"),
        ([[1, 2, 3]], [[0, 1, 2]], "other than 0 and 1"),
        ([[1, 2], [1, 2]], [[1, 1], [0, 0]], "prompt 1 is empty"),
        ([[1, 2]], [[1, 1, 1]], "prompt_attention_mask has shape [1, 3]"),
        ([1, 2], [1, 1], "prompt_ids has shape [2]"),
        ([[1.0]], [[1]], "prompt_ids holds float32"),
        ([[1, VOCAB_SIZE]], [[1, 1]], "prompt 0 has token id 301, outside the vocabulary"),
        (
            [[1] * 2040],
            [[1] * 2040],
            "2040 tokens, which leaves no room for max_new_tokens=12; the context (max_model_len) is 2048",
        ),
    ],
)
def test_a_bad_request_is_named_and_changes_nothing(rollout, ids, mask, cause):
    expected = first_call(rollout, PROMPTS, SAMPLED)
    rollout.num_calls = 0
    with refused(re.escape(cause)):
        rollout.generate(RolloutRequest(torch.tensor(ids), torch.tensor(mask)), SAMPLED)
    assert rollout.complete(PROMPTS, SAMPLED) == expected


@pytest.mark.parametrize(
    "setting",
    [
        {"max_new_tokens": 0},
        {"temperature": math.nan},
        {"top_p": 0},
        {"top_k": 1.5},
        {"n_samples_per_prompt": 0},
        {"continuous_batch_size": 0},
    ],
)
def test_a_bad_setting_is_named(rollout, setting):
    with refused(f"^{next(iter(setting))} is"):
        rollout.complete(PROMPTS, SamplingConfig(**{"max_new_tokens": 4, **setting}))


def test_arguments_of_the_wrong_kind_are_named(rollout):
    for call, cause in [
        (lambda: open_rollout("a/model"), "model is"),
        (lambda: Rollout(reference(), None), "tokenizer is"),
        (lambda: open_rollout(reference(), gpu_memory_utilization=0.5), "use cache_memory"),
        (lambda: open_rollout(reference(), speculation=True), "speculation is"),
        (lambda: rollout.generate(PROMPTS, SAMPLED), "a RolloutRequest"),
        (lambda: rollout.complete(PROMPTS, {"max_new_tokens": 3}), "a SamplingConfig"),
        (lambda: rollout.complete([], SAMPLED), "at least one prompt"),
        (lambda: rollout.complete(["text"], SAMPLED), "a list of token ids"),
    ]:
        with refused(cause):
            call()


def test_logits_that_overflow_fail_the_call_and_not_the_engine():
    model = random_model()
    rollout, head = open_rollout(model), model.lm_head.weight.data.clone()
    expected = first_call(rollout, PROMPTS, SAMPLED)
    model.lm_head.weight.data.fill_(3e38)
    rollout.sync_weights(1)
    with pytest.raises(GenerationError, match="logits of row 0 are NaN"):
        rollout.complete(PROMPTS, SAMPLED)
    model.lm_head.weight.data = head
    rollout.sync_weights(2)
    assert first_call(rollout, PROMPTS, SAMPLED) == expected


def test_after_shutdown_calls_are_refused():
    rollout = open_rollout(reference())
    rollout.shutdown()
    rollout.shutdown()
    with pytest.raises(GenerationError, match="shut down"):
        rollout.complete(PROMPTS, SAMPLED)


@pytest.mark.parametrize(("name", "value"), [("seed", -1), ("num_calls", 2**32), ("num_calls", 1.5)])
def test_a_bad_seed_or_call_number_that_is_set_later_is_named(name, value):
    rollout = open_rollout(reference())
    setattr(rollout, name, value)
    with refused(f"{name} is"):
        rollout.complete([[5]], SamplingConfig(2))


def test_prompts_without_padding_may_be_one_tensor(rollout):
    prompts, greedy = [[5, 6], [7, 8]], SamplingConfig(2, temperature=0)
    assert rollout.complete(torch.tensor(prompts), greedy) == rollout.complete(prompts, greedy)
