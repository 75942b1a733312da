"""Each option of SamplingParams that shapes the distribution, against a float64 twin."""

import math
import pickle

import numpy as np
import pytest
import torch

from sennit import SamplingParams
from tests.support.checkpoints import copy_checkpoint, edit_json, reference
from tests.support.families import VOCAB_SIZE
from tests.support.logprobs import as_array, random_tokens

PROMPT = random_tokens(40)


def sample(llm, **options):
    return llm.generate([PROMPT], SamplingParams(**{"seed": 0, "ignore_eos": True, **options}))[0].outputs


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def expected_logprobs(reply, params):
    logits = reference()(torch.tensor([PROMPT + reply])).logits[0, -1].detach().double().numpy()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if len(reply) < params.min_tokens:
        logits[params.stop_token_ids] = -np.inf
    seen = list({*PROMPT, *reply})
    logits[seen] *= params.repetition_penalty ** -np.sign(logits[seen])
    counts = np.bincount(reply, minlength=VOCAB_SIZE)
    logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    logits /= params.temperature
    logits[np.exp(logits - logits.max()) < params.min_p] = -np.inf
    order = np.argsort(-logits)
    if params.top_k > 0:
        logits[order[params.top_k :]] = -np.inf
    if params.top_p < 1:
        mass = np.exp(log_softmax(logits)[order])
        logits[order[np.cumsum(mass) - mass >= params.top_p]] = -np.inf
    return log_softmax(logits)


FAVOURED = {7: 6.0, 8: 6.0}  # so that the reply repeats itself


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_k": -1},
        {"top_k": VOCAB_SIZE + 1},
        {"top_p": 0.5},
        {"min_p": 0.2},
        {"logit_bias": {3: 2.5, 300: -math.inf}},
        {"min_tokens": 3, "stop_token_ids": [7], "logit_bias": {7: 30}},
        {"repetition_penalty": 1.7, "logit_bias": FAVOURED},
        {"presence_penalty": -0.8, "logit_bias": FAVOURED},
        {"frequency_penalty": 0.6, "logit_bias": FAVOURED},
        {"temperature": 1.4, "min_p": 0.05, "top_k": 30, "top_p": 0.8, "repetition_penalty": 1.2},
    ],
    ids=lambda options: "+".join(options),
)
def test_an_option_shapes_the_distribution_as_defined(options, isa, open_llm):
    [output] = sample(open_llm(), max_tokens=6, logprobs=-1, logprobs_mode="processed_logprobs", **options)
    for position, row in enumerate(as_array(output.logprobs)):
        expected = expected_logprobs(output.token_ids[:position], SamplingParams(**options))
        np.testing.assert_allclose(row, expected, rtol=0, atol=1e-3)
        assert np.isfinite(expected[output.token_ids[position]])


def test_samples_follow_the_distribution(llm):
    options = {"top_k": 6, "temperature": 0.8}
    tokens = [output.token_ids[0] for output in sample(llm, n=1000, max_tokens=1, **options)]
    counts = np.bincount(tokens, minlength=VOCAB_SIZE)
    expected = len(tokens) * np.exp(expected_logprobs([], SamplingParams(**options)))
    allowed = expected > 0
    assert not counts[~allowed].any()
    assert ((counts - expected)[allowed] ** 2 / expected[allowed]).sum() < 20.5  # chi-squared, p = 0.001


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1e-6},
        {"temperature": 1e-40},
        {"top_k": 1},
        {"top_p": 1e-50},
        {"min_p": 1},
    ],
    ids=str,
)
def test_the_greedy_limit_takes_the_likeliest_token(llm, options):
    [output] = sample(llm, logprobs=-1, **options)
    logprobs = as_array(output.logprobs)
    assert output.token_ids == logprobs.argmax(axis=1).tolist()
    assert np.isfinite(logprobs).all()


def test_a_seed_repeats_and_samples_are_independent(llm):
    def replies(**options):
        return [tuple(output.token_ids) for output in sample(llm, **options)]

    four = replies(n=4)
    assert four == replies(n=4) and len(set(four)) == 4
    assert replies(n=1) == four[:1] != replies(seed=-1)
    assert replies(seed=None) != replies(seed=None)


def test_logprobs_are_raw_unless_asked_otherwise(llm):
    [output] = sample(llm, max_tokens=1, logprobs=-1, temperature=0.3, top_k=2, logit_bias=FAVOURED)
    np.testing.assert_allclose(
        as_array(output.logprobs)[0], expected_logprobs([], SamplingParams()), atol=1e-3
    )


@pytest.mark.parametrize("count", [0, 1, 5, VOCAB_SIZE + 1])
def test_logprobs_hold_the_chosen_token_and_the_top_ones(llm, count):
    top, whole = (
        llm.generate([PROMPT], SamplingParams(seed=0, logprobs=k, prompt_logprobs=k))[0] for k in (count, -1)
    )
    rows, whole_rows = (output.prompt_logprobs[1:] + output.outputs[0].logprobs for output in (top, whole))
    for token, row, values in zip(
        PROMPT[1:] + top.outputs[0].token_ids, rows, as_array(whole_rows), strict=True
    ):
        order = np.argsort(-values, kind="stable").tolist()
        assert list(row) == list(dict.fromkeys([token, *order[:count]])) and len(row) == len(list(row))
        for listed in list(row)[:6]:
            assert (row[listed].logprob, row[listed].rank) == (values[listed], order.index(listed) + 1)
        assert VOCAB_SIZE not in row


def test_an_output_sums_its_logprobs_and_can_be_pickled(llm):
    [output] = sample(llm, logprobs=2)
    chosen = [row[token].logprob for token, row in zip(output.token_ids, output.logprobs, strict=True)]
    assert pickle.loads(pickle.dumps(output)).cumulative_logprob == output.cumulative_logprob == sum(chosen)
    assert sample(llm)[0].logprobs is None


def test_the_generation_config_applies_when_no_parameters_are_given(open_llm, tmp_path):
    edit_json(copy_checkpoint(tmp_path) / "generation_config.json", do_sample=False, max_new_tokens=5)
    llm = open_llm(tmp_path)
    assert llm.generate([PROMPT])[0].outputs == sample(llm, temperature=0, max_tokens=5)
    assert len(sample(llm)[0].token_ids) == 16
