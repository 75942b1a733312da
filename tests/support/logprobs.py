"""Whole-vocabulary logprobs from Sennit and from transformers, and comparisons of them."""

import numpy as np

from sennit import LLM, SamplingParams
from tests.support.families import COMPARED_TOKENS, VOCAB_SIZE

TOLERANCE = 1e-3


def random_tokens(length, seed=0):
    return np.random.default_rng(seed).integers(VOCAB_SIZE, size=length).tolist()


def as_array(rows):
    """Rows that hold every token's logprob, as [positions, vocabulary]."""
    return np.stack([row._values[1:] for row in rows])


def bits(rows):
    """Logprob rows in a form in which `==` compares their bits."""
    return [row._ids.tobytes() + row._values.tobytes() for row in rows]


def score(llm, tokens):
    """The distribution after each token but the last."""
    [output] = llm.generate([tokens], SamplingParams(max_tokens=0, prompt_logprobs=-1))
    return as_array(output.prompt_logprobs[1:])


def reference_score(model, tokens):
    """The same as `score`, by a transformers model."""
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0, :-1].float().log_softmax(-1).numpy()


def assert_matches_transformers(folder, model, length=COMPARED_TOKENS, **options):
    tokens = random_tokens(length)
    with LLM(folder, **{"dtype": "float32", "threads": 1, **options}) as llm:
        np.testing.assert_allclose(score(llm, tokens), reference_score(model, tokens), rtol=0, atol=TOLERANCE)
