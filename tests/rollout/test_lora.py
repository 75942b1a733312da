import copy

import peft
import pytest
import torch

from sennit.rollout import SamplingConfig
from tests.support.checkpoints import reference
from tests.support.errors import refused
from tests.support.logprobs import random_tokens, score
from tests.support.rollouts import assert_logprobs_match, first_call, open_rollout

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = random_tokens(20)


def lora(**settings):
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear", **settings})


def train(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.1 * torch.randn_like(parameter))
    return model


def adapted(family="llama", config=None, dtype=torch.float32):
    base = copy.deepcopy(reference(family)).to(dtype)
    torch.manual_seed(0)
    return train(peft.get_peft_model(base, config or lora())).eval()


def sample(rollout):
    return first_call(rollout, [PROMPT], SamplingConfig(10))[0]


def assert_follows(rollout, model):
    rollout.sync_weights()
    completion = sample(rollout)
    assert_logprobs_match(model, PROMPT, completion.token_ids, completion.logprobs)
    return completion


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"q_proj": 5}, "modules_to_save": ["norm", "lm_head"]},
        ),
        ("llama-biased", {"target_modules": ["embed_tokens", "v_proj"], "bias": "all"}),
        ("llama-biased", {"target_modules": ["lm_head"]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "q_proj"]}),
        (
            "qwen3_moe",
            {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        ),
    ],
)
def test_adapters_are_merged_and_the_trainer_is_left_as_it_was(family, settings):
    model = adapted(family, lora(**settings))
    rollout = open_rollout(model)
    old = sample(rollout)
    before = copy.deepcopy(train(model).state_dict())
    assert old != assert_follows(rollout, model) == sample(open_rollout(model))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_only_active_adapters_count_and_each_counts_once():
    model = adapted(config=lora(modules_to_save=["lm_head"]))
    rollout = open_rollout(model)
    first = sample(rollout)
    with model.disable_adapter():
        assert first != assert_follows(rollout, model) == sample(open_rollout(reference()))
    model.add_adapter("second", lora(target_modules=["q_proj"], init_lora_weights=False))
    assert assert_follows(rollout, model) == first
    model.base_model.set_adapter(["default", "second"])
    both = assert_follows(rollout, model)
    model.merge_adapter()
    assert first != both == assert_follows(rollout, model)


def test_a_bfloat16_base_is_rounded_once_under_auto_and_not_at_all_under_float32():
    model = adapted(dtype=torch.bfloat16)
    rollout, wide = open_rollout(model), open_rollout(model, dtype="float32")
    built = sample(rollout)
    rollout.sync_weights()
    assert (rollout.dtype, sample(rollout)) == ("bfloat16", built)
    assert sample(wide) == sample(open_rollout(model.float()))


def test_an_llm_takes_a_peft_model_and_gives_the_bits_of_pefts_own_merge(open_llm):
    model, llm, merged = adapted(), open_llm(), open_llm()
    llm.load_weights(model)
    with refused("pass the PEFT model itself"):
        llm.load_weights(model.state_dict())
    merged.load_weights(model.merge_and_unload().state_dict())
    assert (
        score(open_llm(), PROMPT).tobytes() != score(llm, PROMPT).tobytes() == score(merged, PROMPT).tobytes()
    )


def test_nan_in_an_adapter_is_refused_whole():
    model = adapted()
    rollout = open_rollout(model)
    expected = sample(rollout)
    train(model).base_model.model.model.layers[1].mlp.down_proj.lora_B.default.weight.data[0, 0] = torch.nan
    with refused("'model.layers.1.mlp.down_proj.weight' holds NaN"):
        rollout.sync_weights(1)
    assert sample(rollout) == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lora(use_dora=True), "Dora"),
        (lora(lora_bias=True), "lora_bias"),
        (lora(trainable_token_indices=[1]), "TrainableTokens"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "ia3"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PromptTuning"),
    ],
)
def test_other_adapters_are_refused_and_never_ignored(config, cause):
    with refused(f"{cause}.*expected plain LoRA"):
        open_rollout(adapted(config=config))
