import numpy as np
import pytest

from tests.support.checkpoints import checkpoint, reference
from tests.support.families import COMPARED_TOKENS, FAMILIES
from tests.support.logprobs import assert_matches_transformers, random_tokens, reference_score, score


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_matches_transformers(family, isa):
    assert_matches_transformers(checkpoint(family), reference(family))


def test_bfloat16_stays_near_transformers(family, isa, open_llm):
    tokens = random_tokens(COMPARED_TOKENS)
    errors = score(open_llm(family, dtype="bfloat16"), tokens) - reference_score(reference(family), tokens)
    # The median, since rounding may send a token to another expert.
    assert 0 < np.median(np.abs(errors)) < 0.05
