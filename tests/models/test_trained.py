"""Trained weights, teacher-forced on English prose, against transformers in fp32."""

from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from sennit.checkpoint import Checkpoint
from sennit.text import Tokenizer
from tests.support.checkpoints import TRAINED_MODEL
from tests.support.logprobs import TOLERANCE, reference_score, score

NUM_TOKENS = 512


@pytest.fixture(scope="module")
def tokens():
    prose = Path(__file__).with_name("prose.txt").read_text()
    ids = Tokenizer.load(Checkpoint.open(TRAINED_MODEL).folder).encode(prose)
    assert len(ids) > NUM_TOKENS
    return ids[: NUM_TOKENS + 1]


@pytest.fixture(scope="module")
def expected(tokens):
    folder = Checkpoint.open(TRAINED_MODEL).folder
    return reference_score(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokens)


def test_float32_logprobs_match(open_llm, tokens, expected, record_property):
    error = np.abs(score(open_llm(TRAINED_MODEL, dtype="float32", threads=None), tokens) - expected).max()
    record_property("largest_error", float(error))
    assert error <= TOLERANCE


def test_bfloat16_keeps_the_distribution(open_llm, tokens, expected, record_property):
    actual = score(open_llm(TRAINED_MODEL, dtype="bfloat16", threads=None), tokens)
    divergence = (np.exp(expected) * (expected - actual)).sum(axis=1, dtype=np.float64).mean()
    record_property("mean_kl", float(divergence))
    assert divergence <= 0.0005
