"""The hybrids' checkpoints, in each form that they are published in."""

import json
import math
import re

import numpy as np
import pytest

from sennit import SamplingParams
from sennit.checkpoint import BFLOAT16, Config, TensorSource
from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.info import describe
from sennit.load.loader import design
from sennit.options import EngineOptions
from tests.models.published import shape_config
from tests.support.checkpoints import copy_checkpoint, edit_json, edit_weights, random_model, reference, save
from tests.support.families import FAMILIES, RECURRENT
from tests.support.logprobs import assert_matches_transformers, random_tokens, score

HYBRIDS = [name for name, config in FAMILIES.items() if "linear_attention" in config.get("layer_types", ())]
TOKENS = random_tokens(40)


# Where a key is left out, transformers' default is the published model's value.
PUBLISHED = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": shape_config("qwen3_5-0.8b"),
        "vision_config": {"depth": 1},
    },
    "Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe", "vision_config": {"depth": 1}},
    "Qwen3-Next-80B-A3B": {"model_type": "qwen3_next"},
    "Kimi-Linear-48B-A3B": {
        "model_type": "kimi_linear",
        "linear_attn_config": {
            "full_attn_layers": [4, 8, 12, 16, 20, 24, 27],
            "kda_layers": [layer for layer in range(1, 27) if layer % 4],
            "num_heads": 32,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
        },
    },
    "granite-4.0-h-350m": shape_config("granite-4.0-h-350m"),
    "granite-4.0-h-tiny": shape_config("granite-4.0-h-350m")
    | {
        "hidden_size": 1536,
        "num_hidden_layers": 40,
        "layer_types": ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)],
        "mamba_d_head": 64,
        "intermediate_size": 512,
        "shared_intermediate_size": 1024,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
    },
}


def hub_tensors(model):
    """A model's tensors as its makers' own code names them, spelled out here without transformers' help."""
    kind, tensors = model.config.model_type, {}
    for name, tensor in model.state_dict().items():
        prefix, _, last = name.rpartition(".")
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        if kind == "granitemoehybrid":
            name = name.replace("experts.gate_up_proj", "input_linear.weight")
            name = name.replace("experts.down_proj", "output_linear.weight")
            tensors[name.replace("router.weight", "router.layer.weight")] = tensor
        elif prefix.endswith(".experts"):
            parts = last.split("_")[:-1]
            for index, expert in enumerate(tensor):
                for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                    spelled = (
                        {"gate": "w1", "down": "w2", "up": "w3"}[part] if kind == "kimi_linear" else None
                    )
                    tensors[f"{prefix}.{index}.{spelled or f'{part}_proj'}.weight"] = rows
        elif kind == "kimi_linear" and prefix.endswith(".conv1d"):
            for part, rows in zip("qkv", tensor.chunk(3), strict=True):
                tensors[name.replace("conv1d", f"{part}_conv1d")] = rows
        else:
            tensors[name.replace(".forget_gate.", ".")] = tensor
    if kind != "kimi_linear":
        return tensors
    experts = re.compile(r"\.mlp\.(?=(experts|shared_experts|gate)\.)")
    return {experts.sub(".block_sparse_moe.", name): tensor for name, tensor in tensors.items()}


def respell_config(path, config):
    """The keys of the hub's configs, which are older than transformers' own."""
    layers = config.layer_types
    if config.model_type == "granitemoehybrid":
        edit_json(path, layer_types=["attention" if "full" in layer else "mamba" for layer in layers])
    elif config.model_type == "kimi_linear":
        linear = {
            "kda_layers": [number for number, layer in enumerate(layers, 1) if "linear" in layer],
            "full_attn_layers": [number for number, layer in enumerate(layers, 1) if "full" in layer],
            "num_heads": config.linear_num_heads,
            "head_dim": config.linear_head_dim,
            "short_conv_kernel_size": config.linear_conv_kernel_dim,
        }
        removed = [key for key in json.loads(path.read_text()) if re.search("^linear_|layer_types", key)]
        edit_json(path, *set(removed) - {"linear_attn_config"}, linear_attn_config=linear)
        edit_json(path, first_k_dense_replace=1, mla_use_nope=True, head_dim=72)
    else:
        rope = config.rope_parameters
        flat = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
        edit_json(path, "layer_types", "rope_parameters", full_attention_interval=2, **flat)


def replace_weights(folder, tensors):
    edit_weights(folder, lambda _: {name: tensor.clone() for name, tensor in tensors.items()})


@pytest.mark.parametrize("family", HYBRIDS)
def test_every_spelling_gives_the_same_bits(family, open_llm, tmp_path):
    model, expected = reference(family), score(open_llm(family), TOKENS).tobytes()
    in_memory, hub = (copy_checkpoint(tmp_path / name, family) for name in ("in-memory", "hub"))
    replace_weights(in_memory, model.state_dict())
    assert score(open_llm(in_memory), TOKENS).tobytes() == expected
    replace_weights(hub, hub_tensors(model))
    respell_config(hub / "config.json", model.config)
    assert score(open_llm(hub), TOKENS).tobytes() == expected

    for tensors in (model.state_dict(), hub_tensors(model)):
        live = open_llm(family, load_format="dummy")
        assert score(live, TOKENS).tobytes() != expected
        live.load_weights(tensors)
        assert score(live, TOKENS).tobytes() == expected


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_multimodal_wrapper_gives_the_bits_of_its_text_model(family, open_llm, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = reference(family)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 72}
    config = AutoConfig.for_model(
        family,
        text_config=text.config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    wrapper = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    wrapper.model.language_model.load_state_dict(text.model.state_dict())
    wrapper.lm_head.load_state_dict(text.lm_head.state_dict())
    draft = {name: torch.ones(3, 3) for name in ("mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight")}
    assert any(name.startswith("model.visual.") for name in wrapper.state_dict())
    edit_weights(save(wrapper, tmp_path), lambda tensors: tensors | draft)

    llm, expected = open_llm(tmp_path), score(open_llm(family), TOKENS).tobytes()
    assert score(llm, TOKENS).tobytes() == expected
    llm.load_weights(wrapper.state_dict())
    assert score(llm, TOKENS).tobytes() == expected


@pytest.mark.parametrize("upper", [math.inf, {"__float__": "Infinity"}], ids=["bare", "tagged"])
def test_an_infinite_time_step_limit_is_read_in_both_forms(upper, tmp_path):
    model = random_model("granite_hybrid", time_step_limit=(0.5, math.inf))
    edit_json(save(model, tmp_path) / "config.json", time_step_limit=[0.5, upper])
    assert_matches_transformers(tmp_path, model)


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear", "granite_hybrid"])
@pytest.mark.parametrize(("a_log", "dt_bias"), [(12, 60), (100, 60), (80, -200), (-120, 5)])
def test_extreme_decay_stays_finite(family, a_log, dt_bias, isa, open_llm):
    llm, values = open_llm(family), {"A_log": a_log, "dt_bias": dt_bias}
    update = {
        name: np.full(tensor.shape, values[last], np.float32)
        for name, tensor in reference(family).state_dict().items()
        if (last := name.rpartition(".")[2]) in values
    }
    assert len(update) == 4
    llm.load_weights(update)
    assert np.isfinite(score(llm, random_tokens(300))).all()


def test_a_chunk_table_is_built_once_a_step_and_only_for_hybrids(family, open_llm):
    llm = open_llm(family, max_num_batched_tokens=50)
    prompts = [random_tokens(length, seed=length) for length in (1, 120, 7)]  # decode beside prefill
    llm.generate(prompts, SamplingParams(max_tokens=6, ignore_eos=True))
    stats = llm.stats()
    assert stats.num_steps > 6
    assert stats.num_chunk_tables == (stats.num_steps if family in RECURRENT else 0)


def unread(tensors):
    def fetch(first, count):
        raise AssertionError("the data was read")

    return {name: TensorSource(tuple(tensor.shape), BFLOAT16, fetch) for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_declares_exactly_its_tensors(name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = AutoConfig.for_model(**json.loads(json.dumps(PUBLISHED[name]), object_hook=untag))
    auto = AutoModelForImageTextToText if "vision_config" in PUBLISHED[name] else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(config)
    tensors = hub_tensors(model)
    blueprint = design(
        Config(json.loads(config.to_json_string(False))), unread(tensors), EngineOptions.parse()
    )
    blueprint.weights.check(blueprint.tensors)
    used = [tensor.numel() for name, tensor in tensors.items() if ".visual." not in name]
    assert blueprint.weights.num_parameters == sum(used)
    assert 2 * sum(used) <= blueprint.weights.num_bytes < 2.02 * sum(used)
    del blueprint.tensors[last := next(reversed(blueprint.weights.shapes))]
    with pytest.raises(CheckpointError, match=last):
        blueprint.weights.check(blueprint.tensors)


def untag(value):
    return float(value["__float__"]) if "__float__" in value else value


@pytest.mark.parametrize(
    ("name", "kind", "token_values", "state_values"),
    [
        ("qwen3_5-0.8b", "attention", 6 * 2 * 2 * 256, 18 * (16 * 128 * 128 + 3 * 6144)),
        ("kimi-linear-small", "latent", 3 * (512 + 64), 9 * (16 * 128 * 128 + 3 * 6144)),
        ("granite-4.0-h-350m", "attention", 4 * 2 * 4 * 64, 28 * (48 * 32 * 128 + 3 * 1792)),
    ],
)
def test_info_sizes_each_group_from_the_config_alone(name, kind, token_values, state_values, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(shape_config(name)))
    facts = describe(tmp_path, 4096, cache_memory="2GiB")
    groups = {group["kind"]: group for group in facts["cache_groups"]}
    assert set(groups) == {kind, "recurrent"}
    assert groups["recurrent"]["bytes_per_token"] == 0
    assert groups["recurrent"]["bytes_per_sequence"] == 4 * state_values
    assert facts["bytes_per_token"] == groups[kind]["bytes_per_token"] == 2 * token_values
    assert facts["sequences_that_fit"] == 2**31 // (4096 * 2 * token_values + 4 * state_values)
    with pytest.raises(InvalidArgumentError, match="sequence_length is 0"):
        describe(tmp_path, 0)
