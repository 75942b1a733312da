"""Which drafters load, which are refused, and what a damaged one costs."""

import gc
import json
import shutil
import weakref

import pytest
import torch

from sennit import LLM, SamplingParams
from sennit.quantize import save_quantized
from tests.gguf import files
from tests.support import drafters, engine
from tests.support.checkpoints import (
    TRAINED_MODEL,
    checkpoint,
    copy_checkpoint,
    edit_json,
    edit_weights,
    random_model,
    save,
)
from tests.support.drafters import Watch
from tests.support.engine import assert_same_start
from tests.support.errors import refused
from tests.support.logprobs import random_tokens

PROMPT = random_tokens(27)
PARAMS = SamplingParams(max_tokens=22, seed=1, ignore_eos=True, logprobs=-1)


def drafter_of(llm):
    return engine.on_engine(llm, lambda core: core.model.drafter)


def test_a_drafter_is_quantized_with_its_output_head(open_llm):
    for pair in (drafters.small_model("llama", "llama-biased"), drafters.mtp("qwen3_5"), drafters.eagle3()):
        llm, plain = pair.open(open_llm), pair.open(open_llm, speculation=False)
        assert set(drafter_of(llm).weights.encodings()) == {"int4"} and llm.quantization is None
        assert llm.stats().weight_bytes == plain.stats().weight_bytes + drafter_of(llm).weights.num_bytes
        assert drafter_of(plain) is None and "draft input" not in plain.stats().cache_group_bytes


def test_an_mtp_head_shares_a_quantized_models_output_head(open_llm):
    llm = Watch(drafters.mtp("qwen3_5").open(open_llm, quantization="int8")).llm
    llm.generate([PROMPT], PARAMS)
    assert llm.stats().num_drafted_tokens and not any(
        "output" in name for name in drafter_of(llm).weights.shapes
    )


def test_a_saved_quantized_drafter_stays_as_it_is(open_llm, tmp_path):
    save_quantized(checkpoint(), tmp_path / "int8", "int8", threads=1)
    llm = Watch(open_llm(draft_model=tmp_path / "int8")).llm
    llm.generate([PROMPT], PARAMS)
    assert drafter_of(llm).weights.quantization == "int8" and llm.stats().num_accepted_tokens > 5


def test_a_gguf_file_drafts(open_llm, tmp_path):
    expected = open_llm(speculation=False).generate([PROMPT], PARAMS)
    watch = Watch(open_llm(draft_model=files.write(tmp_path / "small.gguf")), expected)
    assert_same_start(watch.llm.generate([PROMPT], PARAMS)[0], expected[0])
    assert watch.accepted_lengths == {0, 1, 2, 3}


def test_drafts_end_with_the_drafters_context(open_llm, tmp_path):
    watch = Watch(open_llm(draft_model=save(random_model("gpt2", max_position_embeddings=36), tmp_path)))
    watch.llm.generate([PROMPT], PARAMS)
    assert max(len(tokens + draft) for tokens, draft in watch.guesses) == 35


@pytest.mark.parametrize("value", [3, "", b"folder", True])
def test_draft_model_is_a_name(value, open_llm):
    with refused("draft_model"):
        open_llm(draft_model=value)


def test_a_drafter_that_is_missing_is_named(open_llm, tmp_path):
    with refused("the draft model .*absent can't be used: There is no folder"):
        open_llm(draft_model=tmp_path / "absent")


def test_another_vocabulary_is_refused(open_llm, tmp_path):
    with refused("vocabulary is 320, and the model's is 301"):
        open_llm(draft_model=save(random_model(vocab_size=320), tmp_path))
    path = copy_checkpoint(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(tokenizer))
    with refused("token 97 .* is b'b', and the model's .* is b'a'"):
        open_llm(draft_model=tmp_path)


@pytest.mark.parametrize(
    ("layer_changes", "changes", "cause"),
    [
        ({"hidden_size": 96}, {}, "hidden size is 96, and the model's is 72"),
        ({}, {"target_hidden_size": 96}, "hidden size is 96, and the model's is 72"),
        ({"vocab_size": 320}, {}, "vocabulary is 320, and the model's is 301"),
        ({"model_type": "gpt2"}, {}, "'gpt2'; expected llama or qwen3"),
        ({}, {"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}, r"\[0, 1, 3\]; expected .* 0 to 2"),
        ({}, {"eagle_aux_hidden_state_layer_ids": [0, 1]}, "'fc.weight' has shape"),
        ({}, {"draft_vocab_size": 50}, "d2t is missing"),
        ({}, {"norm_before_fc": True}, "missing 'input_norm.weight'"),
        ({}, {"speculators_model_type": "dflash"}, "'dflash'; Sennit supports 'eagle3'"),
    ],
)
def test_a_head_for_another_model_is_refused(layer_changes, changes, cause, open_llm, tmp_path):
    config = shutil.copytree(drafters.eagle3().drafter, tmp_path / "head") / "config.json"
    layers = json.loads(config.read_text())["transformer_layer_config"] | layer_changes
    edit_json(config, transformer_layer_config=layers, **changes)
    with refused(cause):
        open_llm(draft_model=config.parent)


def test_an_assistant_for_another_model_is_refused(open_llm, tmp_path):
    own = drafters.assistant().drafter
    with refused("assists Gemma 4, and the model is 'llama'"):
        open_llm(draft_model=own)
    with refused("key heads in layer 2 is 2, and the model's is 1"):
        open_llm("gemma4-moe", draft_model=own)
    edit_json(shutil.copytree(own, tmp_path / "wide") / "config.json", backbone_hidden_size=96)
    with refused("backbone_hidden_size is 96, and the model's is 72"):
        open_llm("gemma4", draft_model=tmp_path / "wide")


def test_an_mtp_head_that_cannot_be_used_is_left_out(open_llm, tmp_path, caplog):
    whole = drafters.mtp("qwen3_5").model
    damaged = shutil.copytree(whole, tmp_path / "damaged")
    edit_weights(damaged, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(3, 3)})
    assert drafter_of(open_llm(damaged)) is None
    budget = engine.budget_for(open_llm(whole, speculation=False), 1024)
    assert drafter_of(open_llm(whole, cache_memory=budget + 8192, max_model_len=1024)) is None
    for warning, cause in zip(caplog.messages, ("has shape [3, 3]", "raise cache_memory"), strict=True):
        assert "MTP head can't be used" in warning and cause in warning


@pytest.mark.parametrize("kind", ["small model", "mtp", "eagle3", "assistant"])
def test_a_drafter_that_gives_nan_costs_only_its_drafts(kind, open_llm, tmp_path):
    pairs = {"small model": drafters.small_model("qwen3_5", "llama"), "mtp": drafters.mtp("qwen3_5")}
    pair = pairs.get(kind) or (drafters.assistant() if kind == "assistant" else drafters.eagle3("qwen3_5"))
    folder = shutil.copytree(pair.drafter or pair.model, tmp_path / "nan")

    def poison(tensors):
        for name in (name for name in tensors if pair.drafter or name.startswith("mtp.")):
            tensors[name].view(-1)[0] = torch.nan
        return tensors

    edit_weights(folder, poison)
    poisoned = pair._replace(drafter=folder) if pair.drafter else pair._replace(model=folder)
    llm = Watch(poisoned.open(open_llm)).llm
    drafter = engine.on_engine(llm, lambda core: core._speculator.guesser.drafter)
    [expected] = pair.open(open_llm, speculation=False).generate([PROMPT], PARAMS)
    assert_same_start(llm.generate([PROMPT], PARAMS)[0], expected)
    assert drafter.native_seconds and not llm.stats().num_drafted_tokens
    assert kind == "assistant" or llm.stats().cache_group_bytes["draft"]


def test_a_head_drafts_the_same_from_a_prefix_on_disk(open_llm, tmp_path):
    prompt, runs = random_tokens(100), []
    for pair in (drafters.eagle3(), drafters.eagle3(), drafters.eagle3("llama", "fc_norm")):
        watch = Watch(pair.open(open_llm, prefix_cache_dir=tmp_path / "cache"))
        [output] = watch.llm.generate([prompt], PARAMS)
        watch.llm.close()
        runs.append((output.num_cached_tokens > 0, watch.guesses))
    assert [is_hit for is_hit, _ in runs] == [False, True, False] and runs[0][1] == runs[1][1] != {}


def test_closing_frees_the_drafter_without_a_collection():
    gc.disable()
    try:
        with drafters.small_model("llama", "qwen3").open(LLM, threads=1) as llm:
            engine.drafting_freely(llm).generate([PROMPT], PARAMS)
            pool = engine.on_engine(llm, lambda core: weakref.ref(core.model.cache.pools[-1]))
        assert pool() is None
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_trained_drafter_is_mostly_right(temperature, open_llm):
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    params = SamplingParams(max_tokens=64, temperature=temperature, seed=0, logprobs=1)
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    [expected] = open_llm(model, speculation=False).chat(messages, params)
    llm = Watch(open_llm(model, draft_model=TRAINED_MODEL), length=1).llm
    assert_same_start(llm.chat(messages, params)[0], expected)
    assert llm.stats().num_accepted_tokens > 0.5 * llm.stats().num_drafted_tokens
