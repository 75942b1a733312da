"""Pages and recurrent states under one budget."""

import json
import random
import re
import subprocess
import sys

import pytest

from sennit import SamplingParams
from sennit.errors import InvalidArgumentError
from sennit.info import describe
from tests.support import engine
from tests.support.families import COMMON, FAMILIES
from tests.support.logprobs import random_tokens

MIB = 1 << 20
# A published model's heads on a tiny body, so that the cache is large and cheap to fill.
CONFIG = COMMON | FAMILIES["qwen3_5"]
CONFIG |= {
    "num_attention_heads": 2,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
TOKEN_BYTES = 2 * 2 * 256 * 4  # K and V, heads, width, fp32
STATE_BYTES = 2 * (6 * 128 * 128 + 3 * 10 * 128) * 4  # layers, matrices and convolution, fp32
OPTIONS = {"load_format": "dummy", "dtype": "float32"}

# In a process of its own, whose peak resident memory is the engine's alone.
LONG_AND_SHORT = r"""
import ctypes, json, mmap, random, re, sys
from sennit import LLM, SamplingParams

def memory(name):
    return 1024 * int(re.search(name + r":\s*(\d+)", open("/proc/self/status").read())[1])

def resident_in(view):
    pages = ctypes.create_string_buffer(-(-view.nbytes // mmap.PAGESIZE))
    assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(view.ctypes.data), ctypes.c_size_t(view.nbytes), pages)
    return mmap.PAGESIZE * sum(page & 1 for page in pages.raw)

def run(count, length):
    prompts = [rng.choices(range(256), k=length) for _ in range(count)]
    llm.generate(prompts, SamplingParams(max_tokens=3, ignore_eos=True))
    pools = sum(resident_in(view) for view in views)
    return {"groups": llm.stats().cache_group_bytes, "committed": llm.stats().cache_bytes, "pools": pools}

folder, budget, rng = sys.argv[1], int(sys.argv[2]), random.Random(0)
# A chance draft would touch step buffers that the warm-up leaves alone.
llm = LLM(folder, load_format="dummy", dtype="float32", threads=1, cache_memory=budget, speculation=False)
views = llm.engine._thread.post(lambda core: [pool.memory.units for pool in core.model.cache.budget.pools]).result()
warmed = run(1, 600)["pools"]  # touches the step's buffers
base = memory("VmRSS") - warmed
phases = [run(count * budget >> 24, length) for count, length in [(3, 1500), (40, 10)] * 2]
print(json.dumps({"resident": memory("VmHWM") - base, "phases": phases}))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


def hold(llm, prompts, look):
    """Returns `look(core)` at the moment when as many of the prompts as fit have been computed."""
    params = SamplingParams(max_tokens=100, ignore_eos=True)
    requests = [engine.make_request(llm, prompt, params) for prompt in prompts]

    def run(core):
        for request in requests:
            core.add(request)
        core.step()
        seen = look(core)
        for request in requests:
            core.abort(request)
        return seen

    return engine.on_engine(llm, run)


def test_pages_have_little_padding_and_states_none(folder, open_llm):
    rng = random.Random(0)
    lengths = [rng.randint(50, 1000) for _ in range(24)]
    llm = open_llm(folder, **OPTIONS, enable_prefix_caching=False, max_num_batched_tokens=sum(lengths))
    used = hold(llm, map(random_tokens, lengths), lambda core: core.stats().cache_group_bytes)
    assert 0 <= 1 - sum(lengths) * TOKEN_BYTES / used["attention"] < 0.05
    assert used["recurrent"] == len(lengths) * STATE_BYTES


# From 256 MiB on, a slab is a huge page.
@pytest.mark.parametrize("budget", [16 * MIB, pytest.param(256 * MIB, marks=pytest.mark.slow)])
def test_memory_moves_between_pools_and_stays_within_the_budget(folder, budget):
    command = [sys.executable, "-c", LONG_AND_SHORT, folder, str(budget)]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    # The process also holds the queued requests and the tree, of which a larger budget gets more.
    assert 0.9 * budget < report["resident"] < 1.02 * budget + MIB
    for phase, larger in zip(report["phases"], ["attention", "recurrent"] * 2, strict=True):
        assert phase["pools"] <= phase["committed"] <= budget
        assert phase["groups"][larger] > budget / 2


@pytest.mark.parametrize("length", [None, 1000])
def test_a_budget_too_small_is_refused_with_the_size_needed(folder, open_llm, length):
    def open_with(budget):
        return open_llm(folder, **OPTIONS, cache_memory=budget, max_model_len=length)

    with pytest.raises(InvalidArgumentError, match="raise cache_memory") as refusal:
        open_with(STATE_BYTES)
    needed = int(re.search(r"needs (\d+) bytes", str(refusal.value))[1])
    with pytest.raises(InvalidArgumentError, match=f"needs {needed} bytes"):
        open_with(needed - 1)
    llm, params = open_with(needed), SamplingParams(max_tokens=None, ignore_eos=True, n=2)
    for _ in range(2):  # the second time, the first one's snapshot is in the way
        [output] = llm.generate([random_tokens(llm.max_model_len - 5)], params)
        assert [len(sample.token_ids) for sample in output.outputs] == [5, 5]


@pytest.mark.parametrize("slack", [0, MIB // 4])
def test_as_many_sequences_run_as_info_says(folder, open_llm, slack):
    budget = 7 * (STATE_BYTES + 64 * TOKEN_BYTES) + slack
    fitting = describe(folder, 64, dtype="float32", cache_memory=budget)["sequences_that_fit"]
    llm = open_llm(folder, **OPTIONS, cache_memory=budget, max_num_batched_tokens=1024)
    prompts = [random_tokens(64, seed) for seed in range(10)]
    assert hold(llm, prompts, lambda core: core.stats().num_running) == fitting == (7 if slack else 6)
