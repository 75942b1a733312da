"""Files that llama.cpp's own converter wrote from random checkpoints, against transformers.

GGUF has no key for some settings that published models never vary. Each case gives those their published value.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import llama_cpp
from sennit import SamplingParams
from sennit.load import drafter as loading
from tests.support.checkpoints import edit_json, edit_weights, random_model, save
from tests.support.drafters import Watch
from tests.support.families import COMPARED_TOKENS, FAMILIES, VOCAB_SIZE
from tests.support.logprobs import TOLERANCE, random_tokens, reference_score, score
from tests.support.wrappers import WRAPPERS, random_wrapper, with_transposed_experts

pytestmark = pytest.mark.slow

_MAMBA = {"position_embedding_type": "nope", "time_step_limit": (0.0, float("inf")), "mamba_d_head": 12}
_NO_MAMBA = {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope", "mamba_d_head": 12}
_GEMMA3 = {"query_pre_attn_scalar": 24, "sliding_window_pattern": 6, "num_hidden_layers": 6}
_LLAMA4 = {"attention_chunk_size": 8192, "floor_scale": 8192}
_PUBLISHED = {
    "gemma2": {"query_pre_attn_scalar": 20, "tie_word_embeddings": True},
    "gemma3": _GEMMA3,
    "lfm2": {"conv_bias": False},
    "nemotron_h": {"mlp_bias": False, "mamba_head_dim": 32},
    "nemotron_h-moe": {"mamba_head_dim": 32},
    "smollm3": {"use_sliding_window": False},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False, "n_ctx": 2048},
    "granite_hybrid": _MAMBA,
    "granite_hybrid-moe": _MAMBA,
    "llama4": _LLAMA4,
    "mistral": {"sliding_window": None},
    "phi2": {"intermediate_size": 640, "qk_layernorm": False},
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "qwen3_next": {"norm_topk_prob": True, "mlp_only_layers": []},
}


def _scaled(**scaling):
    return "llama", {"rope_scaling": {"original_max_position_embeddings": 64, "factor": 4.0, **scaling}}, {}


# A family, changes to its config, and the converter's options.
CASES = {
    **{family: (family, {}, {}) for family in FAMILIES},
    **{name: (name, {}, {}) for name in WRAPPERS},
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}, {}),
    "llama3": _scaled(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0),
    "yarn": _scaled(rope_type="yarn"),
    "yarn-tuned": _scaled(
        rope_type="yarn", beta_fast=4.0, beta_slow=0.5, attention_factor=1.3, truncate=False
    ),
    "phi3-partial": ("phi3", {"hidden_size": 96, "partial_rotary_factor": 0.75}, {}),
    "llama4-usual": ("llama4", {"no_rope_layer_interval": 4, "num_hidden_layers": 4}, {}),
    "granite4-dense": ("granite_hybrid", _NO_MAMBA | {"num_experts_per_tok": 0}, {}),
    "granite4-moe": ("granite_hybrid-moe", _NO_MAMBA, {}),
    "qwen3_5-mtp": ("qwen3_5", {"mtp_num_hidden_layers": 1}, {"mtp": True}),
    **{
        f"{family}-mtp": (family, {"num_nextn_predict_layers": 1}, {"mtp": True})
        for family in ("deepseek_v3", "glm4_moe", "glm4_moe_lite")
    },
    "qwen3_next-mtp": ("qwen3_next", {}, {"mtp": True}),
    "shards": ("qwen3_moe", {}, {"split_max_tensors": 7, "small_first_shard": True}),
    **{
        f"{family}-fused": (family, {}, {"fuse_qkv": True, "fuse_gate_up_exps": family != "kimi_linear"})
        for family in (
            "llama-biased",
            "qwen2",
            "qwen3_5_moe",
            "qwen3_next",
            "kimi_linear",
            "gemma3",
            "gemma4",
        )
    },
}


def _respell(folder, config):
    """The converter knows the hub's configs, which are older than transformers' own."""
    path = folder / "config.json"
    if config.model_type == "granitemoehybrid":
        edit_json(
            path, layer_types=["attention" if "full" in kind else "mamba" for kind in config.layer_types]
        )
    elif config.model_type == "kimi_linear":
        linear = {
            "full_attn_layers": [
                number for number, kind in enumerate(config.layer_types, 1) if "full" in kind
            ],
            "head_dim": config.linear_head_dim,
            "short_conv_kernel_size": config.linear_conv_kernel_dim,
        }
        edit_json(
            path,
            linear_attn_config=linear,
            first_k_dense_replace=1,
            num_shared_experts=config.n_shared_experts,
            moe_router_activation_func="sigmoid",
        )
        dense = ".layers.0.block_sparse_moe.", ".layers.0.mlp."
        edit_weights(folder, lambda tensors: {name.replace(*dense): tensors[name] for name in tensors})
    elif config.model_type == "nemotron_h":
        removed = ["layers_block_type"]
        if "moe" not in config.layer_types:  # with its type, transformers would fill in experts
            removed += ["model_type", "num_experts_per_tok", "n_routed_experts"]
        pattern = config.hybrid_override_pattern
        edit_json(path, *removed, hybrid_override_pattern=pattern, num_hidden_layers=len(pattern))
    elif config.model_type == "qwen3_vl_moe":
        edit_weights(folder, with_transposed_experts)
    elif config.model_type == "glm4_moe_lite":
        edit_json(path, first_k_dense_replace=1)
    elif config.model_type in (
        "gemma3_text",
        "gemma4_text",
        "gemma4",
    ):  # the converter cuts the embedding to the tokenizer's length
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
        vocabulary |= {f"<{index}>": index for index in range(len(vocabulary), VOCAB_SIZE)}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def _with_draft_layer(tensors):
    """A copy of layer 1, under Qwen's names for a hybrid and under DeepSeek's for the others."""
    if any("linear_attn" in name for name in tensors):
        block, prefix, names = (
            "mtp.layers.0.",
            "mtp.",
            ("fc", "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"),
        )
    else:
        block, prefix, names = (
            "model.layers.2.",
            "model.layers.2.",
            ("eh_proj", "shared_head.norm", "enorm", "hnorm"),
        )
    norm, table = tensors["model.norm.weight"], tensors["model.embed_tokens.weight"]
    around = table[: len(norm)].repeat(1, 2), *(norm.roll(shift) for shift in range(3))
    return (
        tensors
        | {
            name.replace("model.layers.1.", block): x.clone()
            for name, x in tensors.items()
            if ".layers.1." in name
        }
        | {f"{prefix}{name}.weight": tensor for name, tensor in zip(names, around, strict=True)}
    )


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    """Each selected case's model and folder. One process converts them all."""
    selected = [
        item.callspec.params["case"] for item in request.session.items if item.module is request.module
    ]
    models, jobs = {}, []
    for case in selected:
        family, changes, options = CASES[case]
        model = (
            random_wrapper(family)
            if family in WRAPPERS
            else random_model(family, **_PUBLISHED.get(family, {}) | changes)
        )
        folder = save(model, tmp_path_factory.mktemp(case))
        _respell(folder, model.config)
        if options.get("mtp"):
            edit_weights(folder, _with_draft_layer)
        models[case] = model, folder
        jobs.append((str(folder), options))
    command = [sys.executable, Path(__file__).with_name("converter.py"), llama_cpp.source()]
    done = subprocess.run(command, input=json.dumps(jobs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1500:]
    return models


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_transformers(case, converted, open_llm, record_property, monkeypatch):
    monkeypatch.setattr(loading, "QUANTIZATION", None)
    model, folder = converted[case]
    llm = open_llm(max(folder.glob("*.gguf")), dtype="float32")
    tokens = random_tokens(COMPARED_TOKENS)
    error = np.abs(score(llm, tokens) - reference_score(model, tokens)).max()
    record_property("largest_error", float(error))
    assert error <= TOLERANCE
    if CASES[case][2].get("mtp"):
        watches = Watch(llm), Watch(open_llm(folder, dtype="float32"))
        for watch in watches:
            watch.llm.generate([tokens[:20]], SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
        ours, expected = (watch.logits for watch in watches)
        assert ours.keys() == expected.keys() and len(ours) > 5
        assert max(np.abs(ours[key] - expected[key]).max() for key in ours) <= 1e-3
