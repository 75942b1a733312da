"""Rollouts on the tiny models, and what a trainer makes of the same tokens."""

from types import SimpleNamespace

import numpy as np
import torch

from sennit.rollout import Rollout, RolloutRequest
from tests.support.logprobs import TOLERANCE, reference_score
from tests.support.tokenizer import EOS

PAD = 0


def open_rollout(model, *, pad=PAD, eos=EOS, **options):
    tokenizer = SimpleNamespace(pad_token_id=pad, eos_token_id=eos)
    return Rollout(model, tokenizer, **{"threads": 1, "seed": 0, **options})


def left_padded(prompts, pad=PAD, kind=RolloutRequest):
    width = max(map(len, prompts))
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    return kind(ids, mask)


def first_call(rollout, prompts, sampling):
    """What the rollout gives with the random numbers of its first call. Equal results have equal bits."""
    rollout.num_calls = 0
    return rollout.complete(prompts, sampling)


def assert_logprobs_match(model, prompt, token_ids, logprobs, temperature=1.0):
    scores = torch.from_numpy(reference_score(model, prompt + token_ids)[len(prompt) - 1 :])
    expected = (scores / temperature).log_softmax(-1)[range(len(token_ids)), token_ids]
    np.testing.assert_allclose(logprobs, expected, rtol=0, atol=TOLERANCE)
