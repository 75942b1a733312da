"""Writes the checkpoints that emulated.py loads, with transformers' logprobs. Torch runs only on the host."""

import os
import shutil
from pathlib import Path

import numpy as np

from tests.support.checkpoints import random_model, save
from tests.support.families import COMPARED_TOKENS, FAMILIES
from tests.support.logprobs import random_tokens, reference_score

# Each family, and each type whose bytes a big-endian machine has to swap.
CASES = [(family, "float32") for family in FAMILIES] + [("llama", "bfloat16"), ("llama", "float16")]
TOKENS = random_tokens(COMPARED_TOKENS)


def folder_of(family, stored):
    return Path(os.environ["SENNIT_REFERENCES"], f"{family}-{stored}")


def write(family, stored):
    import torch

    folder, model = folder_of(family, stored), random_model(family)
    shutil.rmtree(folder, ignore_errors=True)
    for parameter in model.parameters():  # not `model.to`, which would round the rotary frequencies too
        parameter.data = parameter.data.to(getattr(torch, stored))
    save(model, folder)
    np.save(folder / "logprobs.npy", reference_score(model.float(), TOKENS))


if __name__ == "__main__":
    for case in CASES:
        write(*case)
