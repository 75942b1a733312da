"""Quantising at load."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sennit import LLM
from sennit.info import describe
from sennit.quantize import measure_agreement, read_sample
from tests.support.checkpoints import TRAINED_MODEL, checkpoint, random_model, save
from tests.support.logprobs import random_tokens, score

TOKENS = random_tokens(40)
PEAK = """
import re, sys
from sennit import LLM
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
LLM(sys.argv[1], quantization="int4", threads=1).close()  # the imports, and a step's scratch
before = peak()
LLM(sys.argv[2], quantization="int4", threads=1)
print(peak() - before)
"""


def test_int8_pages_keep_every_family_close_to_its_floats(family, open_llm):
    p, q = score(open_llm(family), TOKENS), score(open_llm(family, kv_cache_dtype="int8"), TOKENS)
    divergences = (np.exp(p) * (p - q)).sum(axis=1)
    print(np.sort(divergences).round(4))
    # In these two the rounding sends a few tokens to other experts.
    average = np.median if family in ("deepseek_v3", "glm4_moe") else np.mean
    assert 0 < average(divergences) <= 0.005


def test_agreement_is_the_mean_kl_and_the_share_of_equal_top_tokens(open_llm):
    reference, other = open_llm(), open_llm(quantization="int4")
    prompts = [TOKENS, random_tokens(9, seed=1), [3]]
    p, q = (np.vstack([score(llm, each)[4:] for each in prompts[:2]]) for llm in (reference, other))
    same, result = measure_agreement(reference, [reference, other], prompts, first=5)
    assert (same.mean_kl, same.top_token_agreement) == (0, 1)
    assert result.num_tokens == 35 + 4
    assert result.mean_kl == pytest.approx((np.exp(p) * (p - q)).sum(1).mean(), rel=1e-4)
    assert result.top_token_agreement == (p.argmax(1) == q.argmax(1)).mean() < 1


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "kimi_linear"])
def test_replacing_all_weights_equals_a_fresh_engine(family, open_llm, tmp_path):
    model, llm = random_model(family, seed=1), open_llm(family, quantization="int4")
    before = score(llm, TOKENS)
    llm.load_weights(model)
    expected = score(open_llm(save(model, tmp_path), quantization="int4"), TOKENS)
    assert score(llm, TOKENS).tobytes() == expected.tobytes() != before.tobytes()

    name, tensor = next(item for item in model.state_dict().items() if "down_proj" in item[0])
    llm.load_weights({name: tensor})  # it is quantised with the importance that there is
    assert score(llm, TOKENS).tobytes() == expected.tobytes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_takes_little_more_memory_than_the_quantized_weights(tmp_path):
    sizes = {"hidden_size": 768, "intermediate_size": 4096, "num_hidden_layers": 3, "vocab_size": 8192}
    save(random_model(**sizes), tmp_path)
    command = [sys.executable, "-c", PEAK, checkpoint(), tmp_path]
    growth = int(subprocess.run(command, capture_output=True, check=True).stdout)
    quantized, original = (describe(tmp_path, quantization=each)["weight_bytes"] for each in ("int4", None))
    assert growth < quantized + (24 << 20) < original / 3


@pytest.mark.slow
def test_a_trained_model_keeps_its_distribution(open_llm, record_property):
    forms = {
        "kv8": {"kv_cache_dtype": "int8"},
        "int8": {"quantization": "int8"},
        "int4": {"quantization": "int4"},
    }
    limits = {"kv8": 0.005, "int8": 0.004, "int4": 0.7 * 0.21}
    with LLM(TRAINED_MODEL) as reference:
        prose = Path(__file__).parents[1] / "models" / "prose.txt"
        prompts = read_sample(reference.get_tokenizer(), prose, 512)
        others = [open_llm(TRAINED_MODEL, threads=None, **options) for options in forms.values()]
        for name, result in zip(forms, measure_agreement(reference, others, prompts), strict=True):
            record_property(name, result.mean_kl)
            assert 0 < result.mean_kl <= limits[name], name
