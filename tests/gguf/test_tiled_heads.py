"""The converter reorders Qwen3.5's value heads, so that head j reads key head j mod the number of key heads."""

import gguf
import numpy as np
import pytest

from tests.gguf.files import write
from tests.gguf.test_tensors import common_keys, renamed
from tests.support.checkpoints import random_model, save
from tests.support.logprobs import assert_matches_transformers


def tiled(tensor, key_heads, heads, axis=0):
    """From the value heads of each key head in a run, to the first of every run, then the second, and so on."""
    rows = np.moveaxis(tensor, axis, 0)
    reordered = rows.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)
    return np.moveaxis(reordered, 0, axis)


@pytest.mark.parametrize(("key_heads", "heads"), [(2, 6), (3, 6)])
def test_tiled_value_heads_match_transformers(tmp_path, key_heads, heads):
    model = random_model("qwen3_5", linear_num_key_heads=key_heads, linear_num_value_heads=heads)
    config, tensors = model.config, renamed(save(model, tmp_path), gguf.MODEL_ARCH.QWEN35)
    first_value_row = 2 * key_heads * config.linear_key_head_dim
    for name, tensor in tensors.items():
        stem = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
        if stem in ("attn_qkv", "ssm_conv1d"):
            queries_and_keys, values = np.split(tensor, [first_value_row])
            tensors[name] = np.concatenate([queries_and_keys, tiled(values, key_heads, heads)])
        elif stem in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            tensors[name] = tiled(tensor, key_heads, heads)
        elif stem == "ssm_out":
            tensors[name] = tiled(tensor, key_heads, heads, axis=1)
        elif stem.endswith("_norm") and stem != "ssm_norm":
            tensors[name] = tensor + 1
    keys = common_keys(config) | {
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.head_dim // 4,
        "full_attention_interval": 2,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * config.linear_value_head_dim,
    }
    path = write(tmp_path / "a.gguf", "qwen35", keys, tensors)
    assert_matches_transformers(path, model, length=40)
    assert_matches_transformers(path, model, length=20, max_num_batched_tokens=1, max_num_seqs=1)
