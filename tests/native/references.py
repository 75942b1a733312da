"""Writes the checkpoints that models.py loads, with their logprobs. Torch runs only on the host."""

import os
from pathlib import Path

import numpy as np

from sennit import LLM
from sennit.quantize import save_quantized
from tests.support.checkpoints import random_model, save
from tests.support.families import COMPARED_TOKENS, FAMILIES
from tests.support.logprobs import random_tokens, reference_score, score

# Each family, and each type whose bytes a big-endian machine has to swap.
CASES = [(family, "float32") for family in FAMILIES] + [("llama", "bfloat16"), ("llama", "float16")]
QUANTIZATIONS = ["int8", "int4"]
TOKENS = random_tokens(COMPARED_TOKENS)


def folder_of(family, stored):
    return Path(os.environ["SENNIT_REFERENCES"], f"{family}-{stored}")


def write(family, stored):
    import torch

    folder, model = folder_of(family, stored), random_model(family)
    for parameter in model.parameters():  # not `model.to`, which would round the rotary frequencies too
        parameter.data = parameter.data.to(getattr(torch, stored))
    save(model, folder)
    np.save(folder / "logprobs.npy", reference_score(model.float(), TOKENS))


def write_quantized(quantization):
    folder = folder_of("llama", quantization)
    save_quantized(folder_of("llama", "float32"), folder, quantization, threads=1)
    with LLM(folder, dtype="float32", threads=1) as llm:
        np.save(folder / "logprobs.npy", score(llm, TOKENS))


if __name__ == "__main__":
    for case in CASES:
        write(*case)
    for quantization in QUANTIZATIONS:
        write_quantized(quantization)
