"""Whole models on another architecture. cross.sh runs these, after references.py."""

import os

import numpy as np
import pytest

from sennit import machine
from tests.native.references import CASES, TOKENS, folder_of
from tests.support.logprobs import TOLERANCE, score


def logprob_errors(open_llm, folder, dtype):
    return np.abs(score(open_llm(folder, dtype=dtype), TOKENS) - np.load(folder / "logprobs.npy"))


def test_the_cpu_gets_its_fastest_instruction_set(monkeypatch):
    monkeypatch.delenv("SENNIT_ISA", raising=False)
    expected = os.environ["SENNIT_EXPECTED_ISAS"].split()
    assert machine.available_isas() == expected
    assert machine.isa() == expected[-1]


@pytest.mark.parametrize(("name", "stored"), CASES)
def test_float32_matches_transformers_on_the_host(isa, open_llm, name, stored):
    assert logprob_errors(open_llm, folder_of(name, stored), "float32").max() < TOLERANCE


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_floats_stay_near_transformers_on_the_host(isa, open_llm, dtype):
    assert 0 < np.median(logprob_errors(open_llm, folder_of("llama", dtype), dtype)) < 0.05
