"""What the prefix cache saves. That it changes no result is the exactness test's concern."""

import pytest

from sennit import SamplingParams
from tests.support.logprobs import random_tokens

SHORT = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)


def num_cached(llm, prompt):
    return llm.generate([prompt], SHORT)[0].num_cached_tokens


@pytest.mark.parametrize("num_shared", [1, 15, 16, 17, 100])
def test_a_dense_model_reuses_a_prefix_to_the_token(open_llm, num_shared):
    llm, shared = open_llm(), random_tokens(num_shared)
    assert [num_cached(llm, shared + [token] * 20) for token in range(3)] == [0, num_shared, num_shared]


def test_a_repeat_computes_only_its_last_token(family, open_llm):
    llm = open_llm(family)
    assert [num_cached(llm, random_tokens(70)) for _ in range(2)] == [0, 69]


def test_a_continuation_reuses_the_reply(family, open_llm):
    llm, prompt = open_llm(family), random_tokens(70)
    reply = llm.generate([prompt], SHORT)[0].outputs[0].token_ids
    assert num_cached(llm, prompt + reply + [1, 2, 3]) == len(prompt + reply) - 1


def test_a_salt_keeps_tenants_apart(open_llm):
    llm = open_llm()
    prompts = [{"prompt_token_ids": random_tokens(40), "cache_salt": salt} for salt in ("a", "b", None, "a")]
    assert [num_cached(llm, prompt) for prompt in prompts] == [0, 0, 0, 39]


def test_without_prefix_caching_nothing_is_kept(open_llm):
    llm = open_llm(enable_prefix_caching=False)
    assert [num_cached(llm, random_tokens(40)) for _ in range(2)] == [0, 0]
    assert not any(llm.stats().cache_group_bytes.values())


def test_a_prefix_in_use_outlasts_those_that_are_not(open_llm):
    llm = open_llm(cache_memory=open_llm().token_cost(400).sequence_bytes)
    popular, *others = ([first, *random_tokens(79)] for first in range(9))
    num_cached(llm, popular)
    for other in others:
        num_cached(llm, other)
        assert num_cached(llm, popular) == 79
    assert num_cached(llm, others[0]) == 0
