"""Tensors come back as transformers has them. The hybrids here are in the layouts of older converters."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from sennit.checkpoint.tensor import QuantizedSource
from sennit.program.formats import GGML_TYPES
from tests.gguf.files import HEADS, HIDDEN, WIDTH, Raw, llama_tensors, read, write
from tests.kernels.ggml import dequantize, random_blocks
from tests.support.checkpoints import checkpoint, random_model, reference, save
from tests.support.errors import refused
from tests.support.logprobs import assert_matches_transformers, random_tokens, reference_score, score

# Widths that Q8_0's blocks fit.
_WIDE = {"hidden_size": 64, "moe_intermediate_size": 32, "intermediate_size": 96}
WIDE_QWEN = _WIDE | {"linear_value_head_dim": 16, "shared_expert_intermediate_size": 32, "head_dim": 32}
WIDE_KIMI = _WIDE | {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 32, "linear_head_dim": 32}


def paired(rows, heads):
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def common_keys(config):
    return {
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }


def renamed(folder, architecture):
    """A checkpoint's tensors under the gguf package's names, with the experts stacked."""
    names, tensors, experts = gguf.get_tensor_name_map(architecture, 8), {}, {}
    dense_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 8)
    for name, tensor in sorted(load_file(folder / "model.safetensors").items()):
        if ".experts." in name:
            layer, part = name.split(".")[2], name.split(".")[-2].removesuffix("_proj")
            part = {"w1": "gate", "w2": "down", "w3": "up"}.get(part, part)
            experts.setdefault(f"blk.{layer}.ffn_{part}_exps.weight", []).append(tensor)
            continue
        name = name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
        name = name.replace("0.block_sparse_moe", "0.mlp")
        name = names.get_name(name, (".weight", ".bias")) or dense_names.get_name(name, (".weight",))
        tensors[name] = -np.exp(tensor) if name.endswith("ssm_a") else tensor.squeeze()
    return tensors | {name: np.stack(matrices) for name, matrices in experts.items()}


def qwen3_next(folder, **changes):
    """With `ssm_in` still interleaved, and no list of the recurrent layers."""
    model = random_model("qwen3_next", **changes)
    config, tensors = model.config, renamed(save(model, folder), gguf.MODEL_ARCH.QWEN3NEXT)
    for name in tensors:
        if name.endswith("norm.weight") and "ssm" not in name:
            tensors[name] = tensors[name] + 1
    keys = common_keys(config) | {
        "attention.key_length": config.head_dim,
        "rope.dimension_count": config.head_dim // 4,
        "full_attention_interval": 2,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_weights_norm": config.norm_topk_prob,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
    }
    return model, "qwen3next", keys, tensors


def kimi_linear(folder, **changes):
    """With `attn_kv_b` in one piece."""
    model = random_model("kimi_linear", **changes)
    config = model.config
    keys = common_keys(config) | {
        "attention.head_count_kv": [0, 1, 0],
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "rope.dimension_count": config.qk_rope_head_dim,
        "kda.head_dim": config.linear_head_dim,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "leading_dense_block_count": 1,
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_count": 1,
        "expert_weights_scale": config.routed_scaling_factor,
    }
    return model, "kimi-linear", keys, renamed(save(model, folder), gguf.MODEL_ARCH.KIMI_LINEAR)


def test_a_llama_gives_the_bits_of_its_folder(tmp_path, open_llm):
    config, tensors = reference("llama").config, renamed(checkpoint("llama"), gguf.MODEL_ARCH.LLAMA)
    for name in tensors:
        if heads := {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}.get(
            name.split(".")[-2]
        ):
            tensors[name] = paired(tensors[name], heads)
    ours, folders = (
        open_llm(write(tmp_path / "a", keys=common_keys(config), tensors=tensors)),
        open_llm("llama"),
    )
    tokens = random_tokens(40)
    assert score(ours, tokens).tobytes() == score(folders, tokens).tobytes()
    chat = [{"role": "user", "content": "héllo </s>"}]
    assert ours.get_tokenizer().encode_chat(chat) == folders.get_tokenizer().encode_chat(chat)


@pytest.mark.parametrize("build", [qwen3_next, kimi_linear])
def test_an_older_hybrid_matches_transformers(tmp_path, build):
    model, *parts = build(tmp_path)
    assert_matches_transformers(write(tmp_path / "a.gguf", *parts), model)


@pytest.mark.parametrize(("build", "changes"), [(qwen3_next, WIDE_QWEN), (kimi_linear, WIDE_KIMI)])
def test_a_quantized_hybrid_stays_near_transformers(tmp_path, open_llm, build, changes):
    model, architecture, keys, tensors = build(tmp_path, **changes)
    if (expansion := tensors.pop("blk.1.attn_kv_b.weight", None)) is not None:
        for_keys, for_values = np.split(expansion.reshape(3, 64, 32), 2, axis=1)
        tensors |= {"blk.1.attn_k_b.weight": for_keys.swapaxes(1, 2), "blk.1.attn_v_b.weight": for_values}
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and "gate_inp" not in name:
            tensors[name] = Raw(gguf.quantize(tensor, gguf.GGMLQuantizationType.Q8_0), "Q8_0")
    path, tokens = write(tmp_path / "a.gguf", architecture, keys, tensors), random_tokens(60)
    assert isinstance(read(path).tensors()["model.layers.2.mlp.experts.*.up_proj.weight"], QuantizedSource)
    errors = score(open_llm(path), tokens) - reference_score(model, tokens)
    assert (
        0 < np.median(np.abs(errors)) < 0.1
    )  # the median, since rounding may send a token to another expert


@pytest.mark.parametrize(
    "name", [name for name in GGML_TYPES if name in gguf.GGMLQuantizationType.__members__]
)
def test_reordered_rows_keep_their_blocks(tmp_path, name):
    blocks = random_blocks(np.random.default_rng(0), name, 256, 256)
    tensors = llama_tensors(hidden=256) | {"blk.0.attn_q.weight": Raw(paired(blocks, HEADS), name)}
    path = write(tmp_path / "a", keys={"embedding_length": 256}, tensors=tensors)
    source = read(path).tensors()["model.layers.0.self_attn.q_proj.weight"]
    assert source.encoding.name == name
    np.testing.assert_array_equal(source.narrow(5, 200).read_blocks().codes, blocks[5:200])
    np.testing.assert_array_equal(source.read(), dequantize(blocks, name))


@pytest.mark.parametrize("name", ["NVFP4", "Q8_0"])
def test_each_expert_gets_its_scale(tmp_path, name):
    blocks, scales = (
        random_blocks(np.random.default_rng(0), name, 3 * WIDTH, HIDDEN),
        np.float32([0.5, 4, 0.125]),
    )
    tensors = llama_tensors() | {
        "blk.0.ffn_up_exps.weight": Raw(blocks.reshape(3, WIDTH, -1), name),
        "blk.0.ffn_up_exps.scale": scales,
        "blk.0.ffn_up_exps.input_scale": scales,
    }
    sources = read(write(tmp_path / "a", "qwen3", tensors=tensors)).tensors()
    source = sources["model.layers.0.mlp.experts.*.up_proj.weight"]
    assert isinstance(source, QuantizedSource) == (name == "NVFP4")
    assert not any("scale" in name for name in sources)
    expected = dequantize(blocks, name).reshape(3, WIDTH, HIDDEN) * scales[:, None, None]
    np.testing.assert_array_equal(source.read(), expected)
    np.testing.assert_array_equal(source.select(1).read(7, 9), expected[1, 7:9])


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("blk.0.attn_sinks.weight", (4,), "'blk.0.attn_sinks.weight' has no place in a llama model"),
        ("blk.1.attn_norm.weight", (64,), "'blk.1.attn_norm.weight' has no place"),
        ("cls.output.weight", (2, 64), "surplus tensor 'model.classifier.weight'"),
        ("blk.0.attn_q_norm.weight", (16,), "surplus tensor"),
        ("blk.0.attn_q.bias", (64,), "surplus tensor"),
        ("blk.0.attn_qkv.weight", (128, 64), "and so does another tensor"),
        ("blk.0.attn_qkv.weight", (64, 64), "too few for its parts"),
        ("blk.0.attn_q.weight", (60, 64), "aren't whole heads"),
        ("blk.0.attn_v.scale", (2,), "expected one for each matrix"),
        ("blk.0.ffn_up.weight", (95, 64), r"has shape \[95, 64\]"),
        ("blk.0.ffn_up.weight", None, "missing 'model.layers.0.mlp.up_proj.weight'"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(tmp_path, open_llm, name, shape, cause):
    tensors = llama_tensors() | {name: np.ones(shape or 1, np.float32)}
    if shape is None:
        del tensors[name]
    with refused(cause):
        open_llm(write(tmp_path / "a", tensors=tensors))


def test_a_growing_state_is_refused(tmp_path, open_llm):
    _, architecture, keys, tensors = qwen3_next(tmp_path)
    tensors["blk.0.ssm_a"][1] = 0.5
    with refused("'blk.0.ssm_a' holds a rate of decay that isn't negative"):
        open_llm(write(tmp_path / "a.gguf", architecture, keys, tensors))
