"""Window layers hold only what a token can see. Their prefix reuse is in test_hybrid_reuse.py."""

import json
import re
import subprocess
import sys

import pytest

from sennit import SamplingParams
from sennit.errors import InvalidArgumentError
from tests.support import engine
from tests.support.families import COMMON, FAMILIES
from tests.support.logprobs import bits, random_tokens

MIB = 1 << 20
GREEDY = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, logprobs=-1)

# In a process of its own, whose resident memory is the engine's alone.
PEAKS = r"""
import json, re, sys
from sennit import LLM, SamplingParams

llm = LLM(sys.argv[1], load_format="dummy", dtype="float32", threads=2, cache_memory=1 << 27)
llm.generate([[token % 251 for token in range(int(sys.argv[2]))]], SamplingParams(max_tokens=4, ignore_eos=True))
peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])
print(json.dumps({"cache": llm.stats().cache_bytes, "outside": peak - llm.stats().cache_bytes}))
"""


@pytest.fixture(params=["mistral", "gemma3", "llama4"])
def family(request):
    """Windows alone, and each kind of window beside full attention."""
    return request.param


def test_pages_that_leave_the_window_are_freed(family, open_llm):
    llm = open_llm(family, enable_prefix_caching=False)
    request = engine.make_request(llm, random_tokens(1000), GREEDY)

    def run(core):
        core.add(request)
        counts = []
        while core.has_work:
            core.step(50)
            counts.append([pool.num_live for pool in engine.required_pools(core)])
        engine.assert_nothing_is_held(core)
        return [max(column) for column in zip(*counts, strict=True)]

    window, *full = engine.on_engine(llm, run)
    assert 2 <= window <= 3  # 40 to 45 tokens touch at most three pages
    assert full == ([] if family == "mistral" else [33])


@pytest.mark.parametrize("step_tokens", [17, 512])
def test_a_budget_that_just_fits_one_long_sequence_finishes_it(family, open_llm, step_tokens):
    options = {"max_model_len": 2000, "max_num_batched_tokens": step_tokens}
    with pytest.raises(InvalidArgumentError, match="raise cache_memory") as refusal:
        open_llm(family, cache_memory=1, **options)
    needed = int(re.search(r"needs (\d+) bytes", str(refusal.value))[1])
    llm, prompt = open_llm(family, cache_memory=needed, **options), random_tokens(1960)
    [expected] = open_llm(family).generate([prompt], GREEDY)
    for _ in range(2):  # the second time, the first one's snapshots are in the way
        for output in llm.generate([prompt, prompt], GREEDY):
            assert bits(output.outputs[0].logprobs) == bits(expected.outputs[0].logprobs)
    assert llm.stats().cache_bytes <= needed


def test_a_window_that_the_context_never_outgrows_is_full_attention(family, open_llm):
    llm, prompt = open_llm(family, max_model_len=40), random_tokens(30)
    outputs = [llm.generate([[*prompt, last, last]], GREEDY)[0] for last in (1, 2)]
    assert outputs[1].num_cached_tokens == 30
    assert list(llm.stats().cache_group_bytes) == ["attention", "hidden"]


@pytest.mark.slow
def test_only_bookkeeping_grows_with_the_context_outside_the_cache(tmp_path, record_property):
    config = COMMON | FAMILIES["gemma3"] | {"max_position_embeddings": 41000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    short, long = (
        json.loads(subprocess.check_output([sys.executable, "-c", PEAKS, tmp_path, str(length)]))
        for length in (4000, 40_000)
    )
    record_property("bytes", [short, long])
    assert long["cache"] > short["cache"] + 10 * MIB
    # Only the lists of token ids and the prefix tree grow. One fp32 row of activations would be 288 bytes.
    assert abs(long["outside"] - short["outside"]) < 100 * 36_000
