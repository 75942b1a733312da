"""The forms that arguments may take, and the one-line errors for the rest."""

import math
import re

import numpy as np
import pytest

from sennit import LLM, SamplingParams
from tests.support.checkpoints import copy_checkpoint, edit_json
from tests.support.errors import refused
from tests.support.families import VOCAB_SIZE
from tests.support.tokenizer import BOS

IDS = [BOS, *b"Hi"]
ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.mark.parametrize(
    "prompt", ["Hi", IDS, tuple(IDS), np.array(IDS), {"prompt": "Hi"}, {"prompt_token_ids": IDS}], ids=repr
)
def test_a_prompt_may_take_several_forms_alone_or_in_a_list(llm, prompt):
    for prompts in (prompt, [prompt], iter([prompt])):
        assert [output.prompt_token_ids for output in llm.generate(prompts, ONE_TOKEN)] == [IDS]


def test_each_prompt_may_have_its_own_parameters(llm):
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (3, 1)]
    assert [len(output.outputs[0].token_ids) for output in llm.generate([IDS, IDS], params)] == [3, 1]
    with refused("one for each of 3 prompts"):
        llm.generate([IDS] * 3, params)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ([1, VOCAB_SIZE], f"token id {VOCAB_SIZE}, outside the vocabulary"),
        ([1, -1], "token id -1"),
        ([1, 2**70], "outside the vocabulary"),
        ([1, 2.5], "token id 2.5"),
        ([1, True], "token id True"),
        ([1] * 2049, "2049 tokens.*context.*2048"),
        ([1] * 2048, "no room for a reply"),
        ("x" * 10**6, "1000000 characters"),
        ("\ud800", "surrogate|Unicode|UTF-8"),
        (None, "text or a list of token ids"),
        (b"Hi", "text or a list of token ids"),
        ({"text": "Hi"}, "prompt_token_ids"),
        ({"prompt": "Hi", "cache_salt": 5}, "cache_salt"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_is_refused_before_any_of_its_batch_runs(llm, prompt, cause):
    before = llm.stats().num_prompt_tokens
    with refused(cause):
        llm.generate(["Hi", prompt], ONE_TOKEN)
    with refused(cause):
        llm.stream(prompt, ONE_TOKEN)
    assert llm.stats().num_prompt_tokens == before


def test_a_prompt_beyond_the_budget_is_refused_and_one_within_it_runs(open_llm):
    llm = open_llm(cache_memory="256KiB")
    with refused(f"262144 bytes holds {llm.max_model_len} tokens.*cache_memory"):
        llm.generate([[1] * (llm.max_model_len + 1)], ONE_TOKEN)
    for _ in range(2):  # a hit needs a spare page to copy into, and there is none
        assert llm.generate([[1] * (llm.max_model_len - 1)], ONE_TOKEN)[0].finished


def test_a_budget_too_small_for_one_sequence_names_one_that_will_do(family, open_llm):
    with pytest.raises(ValueError, match="raise cache_memory") as caught:
        open_llm(family, cache_memory=1000, max_model_len=200)
    needed = int(re.search(r"needs (\d+) bytes", str(caught.value))[1])
    llm = open_llm(family, cache_memory=needed, max_model_len=200)
    [output] = llm.generate([[1] * 170], SamplingParams(max_tokens=None, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 30


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "n": [0, 1.5, True, 10**6],
        "max_tokens": [-1, "16"],
        "min_tokens": [-1, 17],
        "temperature": [math.nan, math.inf, -0.1, "hot", None],
        "top_p": [0, 1.1, math.nan],
        "top_k": [-2, 0.5, 2**40],
        "min_p": [-0.1, 1.1, math.nan],
        "seed": [1.5, 2**64],
        "presence_penalty": [2.1, math.nan],
        "frequency_penalty": [-2.1, math.nan],
        "repetition_penalty": [0, math.nan, math.inf],
        "logit_bias": [[1], {1: math.nan}, {1: math.inf}, {-1: 1}, {VOCAB_SIZE: 1}, {"one": 1}],
        "stop": ["", [""], [5], 5],
        "stop_token_ids": [5, [-1], [VOCAB_SIZE], "ab"],
        "ignore_eos": ["yes"],
        "logprobs": [-2, 10**6],
        "prompt_logprobs": [-2, True],
        "logprobs_mode": ["raw_logits"],
        "best_of": [2],
    }.items(),
)
def test_a_bad_sampling_option_is_named(llm, name, values):
    for value in values:
        with refused(name):
            llm.generate("Hi", SamplingParams(**{name: value}))


def test_parameters_changed_after_they_were_made_are_checked_again(llm):
    params = SamplingParams()
    params.temperature = math.nan
    with refused("temperature is nan"):
        llm.generate("Hi", params)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("dtype", "int3", "dtype"),
        ("quantization", "awq", "quantization"),
        ("threads", 0, "threads"),
        ("cache_memory", "plenty", "cache_memory"),
        ("cache_memory", 0.9, "cache_memory"),
        ("max_model_len", 2049, "context is 2048"),
        ("max_num_seqs", 0, "max_num_seqs"),
        ("max_num_batched_tokens", 0, "max_num_batched_tokens"),
        ("enable_prefix_caching", "no", "enable_prefix_caching"),
        ("gpu_memory_utilization", 0.9, "use cache_memory"),
        ("tensor_parallel_size", 2, "use threads"),
    ],
)
def test_a_bad_engine_option_is_named(open_llm, name, value, cause):
    with refused(cause):
        open_llm(**{name: value})


def test_an_instruction_set_that_the_cpu_lacks_is_refused(open_llm, monkeypatch):
    monkeypatch.setenv("SENNIT_ISA", "mmx")
    with refused("SENNIT_ISA is 'mmx'.*portable"):
        open_llm()


def test_without_a_tokenizer_only_token_ids_work(tmp_path):
    for path in copy_checkpoint(tmp_path).glob("tokenizer*"):
        path.unlink()
    with LLM(tmp_path, threads=1) as llm:
        [output] = llm.generate([IDS], ONE_TOKEN)[0].outputs
        assert (len(output.token_ids), output.text) == (1, "")
        for call in (
            lambda: llm.generate("Hi"),
            lambda: llm.chat([{"role": "user", "content": "Hi"}]),
            lambda: llm.generate([IDS], SamplingParams(stop="x")),
        ):
            with refused("needs a tokenizer"):
                call()


@pytest.mark.parametrize("text", ["Is it warm?", "Use get_weather."])
def test_tools_that_the_template_drops_are_refused(llm, open_llm, tmp_path, text):
    folder = copy_checkpoint(tmp_path)
    template = "{# <tool_call> #}{{ tools if messages | length == 1 }}{{ messages }}"
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    plain, chat = open_llm(folder), [{"role": "user", "content": text}] * 2
    tools = [{"type": "function", "function": {"name": "get_weather"}}]
    for call in (plain.chat, plain.stream):
        with refused("left the tool 'get_weather' out"):
            call(chat, tools=tools)
    assert '"name": "get_weather"' in llm.chat(chat, SamplingParams(max_tokens=1), tools=tools)[0].prompt
