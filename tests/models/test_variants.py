"""Published variants that differ from their family in one key or one prefix."""

import pytest
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import copy_checkpoint, edit_json, edit_weights, random_model, reference, save
from tests.support.errors import refused
from tests.support.logprobs import assert_matches_transformers


@pytest.mark.parametrize("model_type", ["mistral", "ministral"])
def test_ministral_has_windows_only_in_the_listed_layers(tmp_path, model_type):
    copy_checkpoint(tmp_path, "mistral")
    edit_json(
        tmp_path / "config.json", model_type=model_type, layer_types=["full_attention", "sliding_attention"]
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert model.config.model_type == "ministral"
    assert_matches_transformers(tmp_path, model)


@pytest.mark.parametrize("kind", ["sigmoid", "swish"])
def test_the_recurrent_layers_gate_is_the_configured_one(tmp_path, kind):
    """transformers has the key only in Qwen3.5's successor, so that model's gated norm is put in."""
    from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextRMSNormGated

    model = random_model("qwen3_5")
    for layer in (0, 2):
        mixer = model.model.layers[layer].linear_attn
        norm = Qwen4ExpTextRMSNormGated(mixer.head_v_dim, eps=model.config.rms_norm_eps, activation=kind)
        norm.weight, mixer.norm = mixer.norm.weight, norm
    edit_json(save(model, tmp_path) / "config.json", output_gate_type=kind)
    assert_matches_transformers(tmp_path, model)


def test_an_unknown_gate_is_refused(tmp_path, open_llm):
    edit_json(copy_checkpoint(tmp_path, "qwen3_5") / "config.json", output_gate_type="tanh")
    with refused("output_gate_type is 'tanh'"):
        open_llm(tmp_path)


@pytest.mark.parametrize(
    "prefix", ["model.language_model.", "model.language_model.language_model.language_model."]
)
def test_vision_tensors_are_passed_over_under_any_wrapper(tmp_path, prefix):
    def wrap(tensors):
        wrapped = {name.replace("model.", prefix, 1): tensor for name, tensor in tensors.items()}
        return wrapped | {
            "model.language_model.visual.pos_embed.weight": tensors["model.norm.weight"].clone()
        }

    edit_weights(copy_checkpoint(tmp_path, "qwen3_5"), wrap)
    assert_matches_transformers(tmp_path, reference("qwen3_5"))
