import copy
import tracemalloc

import pytest
import torch

from sennit import SamplingParams
from sennit.rollout import SamplingConfig
from sennit.weights.packer import Packer
from tests.support import engine
from tests.support.checkpoints import random_model, reference
from tests.support.errors import refused
from tests.support.logprobs import bits, random_tokens
from tests.support.rollouts import first_call, open_rollout

PROMPTS = [random_tokens(length, seed=length) for length in (40, 3)]


def sample(rollout):
    return first_call(rollout, PROMPTS, SamplingConfig(8, n_samples_per_prompt=2))


@pytest.mark.parametrize("family", ["llama-biased", "gpt2", "llama4", "qwen3_next", "kimi_linear"])
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "bfloat16"}, {"quantization": "int8", "kv_cache_dtype": "int8"}],
    ids=["auto", "bfloat16", "int8"],
)
def test_a_sync_gives_the_bits_of_a_fresh_engine_with_the_same_plan(family, options):
    model = copy.deepcopy(reference(family))
    rollout = open_rollout(model, **options)
    old, plan = sample(rollout), rollout._model.executors["main"]
    for parameter in model.parameters():
        parameter.data = parameter.data * 1.1  # in other memory, as DeepSpeed's flat buffers leave it
    assert sample(rollout) == old
    rollout.sync_weights(7)
    assert old != sample(rollout) == sample(open_rollout(model, **options))
    assert (rollout.step, rollout._model.executors["main"]) == (7, plan)


def test_auto_follows_the_module_and_bfloat16_rounds_at_each_sync():
    model = random_model()
    rollout = open_rollout(model, dtype="bfloat16")
    model.load_state_dict(random_model(seed=1).state_dict())
    for name, parameter in model.named_parameters():
        if "norm" in name:  # Sennit keeps these in fp32
            parameter.data = parameter.data.bfloat16().float()
    rollout.sync_weights(1)
    assert open_rollout(model).dtype == "float32"
    rounded = open_rollout(model.bfloat16())
    assert rounded.dtype == "bfloat16"
    assert sample(rollout) == sample(rounded)


def poison(model):
    model.lm_head.weight.data[-1, -1] = torch.nan


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (poison, "'lm_head.weight' holds NaN"),
        (lambda model: model.resize_token_embeddings(320, mean_resizing=False), r"has shape \[320, 72\]"),
        (lambda model: model.add_module("value_head", torch.nn.Linear(2, 1)), "surplus .*value_head"),
        (lambda model: model.model.layers.pop(1), "missing 'model.layers.1"),
        (lambda model: model.lm_head.double(), "'lm_head.weight' has dtype float64"),
        (lambda model: model.lm_head.to("meta"), "'lm_head.weight' is on meta"),
    ],
)
def test_a_bad_update_is_refused_whole(spoil, cause):
    model = copy.deepcopy(reference())
    rollout = open_rollout(model)
    expected = sample(rollout)
    model.model.embed_tokens.weight.data.mul_(2)
    spoil(model)
    with refused(cause):
        rollout.sync_weights(1)
    assert (sample(rollout), rollout.step) == (expected, None)


def test_nan_weights_are_refused_at_the_start_too():
    poison(model := copy.deepcopy(reference()))
    with refused("'lm_head.weight' holds NaN.*expected finite weights"):
        open_rollout(model)


def test_an_interrupted_sync_is_finished_before_the_next_rollout(monkeypatch):
    model = copy.deepcopy(reference())
    rollout, pack = open_rollout(model), Packer.pack
    model.load_state_dict(random_model(seed=1).state_dict())

    def interrupted(*arguments):
        pack(*arguments)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Packer, "pack", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rollout.sync_weights(1)
    assert sample(rollout) == sample(open_rollout(model))


def test_a_sync_neither_copies_the_weights_nor_compares_tied_ones(monkeypatch):
    model = random_model(vocab_size=30_000, tie_word_embeddings=True)
    rollout = open_rollout(model)
    monkeypatch.delattr("sennit.models.decoder._are_equal")
    tracemalloc.start()
    rollout.sync_weights(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.lm_head.weight.nbytes / 10


def test_a_compiled_module_is_read_through_its_wrapper():
    wrapper = torch.compile(copy.deepcopy(reference()), backend="eager")
    assert sample(open_rollout(wrapper)) == sample(open_rollout(reference()))


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("num_steps", [1, 6], ids=["prefilling", "decoding"])
def test_no_entry_of_an_llms_old_weights_is_hit_after_an_update_mid_request(family, num_steps, open_llm):
    model, prompt = random_model(family, seed=1), random_tokens(100)
    params = SamplingParams(max_tokens=10, temperature=0, ignore_eos=True, logprobs=-1)
    llm, fresh = open_llm(family, speculation=False), open_llm(family, load_format="dummy")
    fresh.load_weights(model)
    llm.generate([prompt[:50]], params)
    request = engine.make_request(llm, prompt, params)

    def update(core):
        core.add(request)
        for _ in range(num_steps):
            core.step(20)
        assert core.scheduler.num_cached_tokens and core.scheduler.running
        core.load_weights(model)
        return len(request.output.outputs[0].token_ids)

    num_old = engine.on_engine(llm, update)
    [output] = request.future.result().outputs
    assert bool(num_old) == (num_steps > 1)
    [expected] = fresh.generate([prompt + output.token_ids[:num_old]], params)[0].outputs
    assert bits(output.logprobs[num_old:]) == bits(expected.logprobs)[: 10 - num_old]
    for tokens in (prompt[:50], prompt + output.token_ids):
        warm, cold = (each.generate([tokens], params)[0].outputs[0] for each in (llm, fresh))
        assert bits(warm.logprobs) == bits(cold.logprobs)


def test_a_module_with_shared_parts_gives_the_bits_of_one_with_copies():
    shared, copied = random_model(), random_model()
    first, second = shared.model.layers
    second.mlp = first.mlp
    copied.load_state_dict(shared.state_dict())
    assert sample(open_rollout(shared)) == sample(open_rollout(copied))


def test_training_mode_dropout_and_checkpointing_change_nothing():
    model = random_model(attention_dropout=0.5)
    expected = sample(rollout := open_rollout(model))
    model.train().activation_checkpointing_enable()
    rollout.sync_weights(1)
    assert sample(rollout) == sample(open_rollout(model)) == expected
    assert model.training
