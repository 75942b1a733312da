"""Layers that share a cache store it once, and run only on the rows whose logits are wanted."""

import json

import pytest
from typer.testing import CliRunner

from sennit import HiddenStatesParams, SamplingParams
from sennit.cli import app
from sennit.info import describe
from tests.models.published import PUBLISHED
from tests.support.checkpoints import copy_checkpoint, edit_json, edit_weights, reference
from tests.support.errors import refused
from tests.support.logprobs import assert_matches_transformers, bits, random_tokens


def test_a_shared_cache_is_stored_once(open_llm, tmp_path):
    edit_json(copy_checkpoint(tmp_path, "gemma4") / "config.json", num_kv_shared_layers=0)
    shared, apart = open_llm("gemma4"), open_llm(tmp_path, load_format="dummy")
    for llm in (shared, apart):
        llm.generate([random_tokens(20)], SamplingParams(max_tokens=1))
    for kind in ("attention", "window"):
        assert 2 * shared.stats().cache_group_bytes[kind] == apart.stats().cache_group_bytes[kind] > 0


def test_info_counts_the_layers_that_store_and_those_that_share(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["gemma-4-E2B"]))
    facts = describe(tmp_path, 4096, cache_memory="2GiB")
    groups = {group["kind"]: (group["layers"], group["sharing_layers"]) for group in facts["cache_groups"]}
    assert groups == {"window": (12, 16), "attention": (3, 4)}
    assert facts["bytes_per_token"] == 3 * 2 * 512 * 2
    assert (
        "attention, 3 layers, shared with 4 more" in CliRunner().invoke(app, ["info", str(tmp_path)]).output
    )


def test_skipping_rows_changes_no_bit(open_llm):
    """A request for hidden states makes every layer run on every row of its steps."""
    prompts = [random_tokens(length, seed=length) for length in (90, 1, 33, 7)]
    options = {"max_tokens": 5, "logprobs": -1, "seed": 1, "ignore_eos": True}
    tapped = SamplingParams(**options, hidden_states=HiddenStatesParams(layers=["norm"]))
    skipping, whole = (
        open_llm("gemma4", max_num_batched_tokens=50).generate(prompts, params)
        for params in (SamplingParams(**options), tapped)
    )
    assert [bits(each.outputs[0].logprobs) for each in skipping] == [
        bits(each.outputs[0].logprobs) for each in whole
    ]


def test_unused_keys_and_values_of_sharing_layers_are_passed_over(tmp_path):
    def with_unused(tensors):
        names = [
            name for name in tensors if ".layers.1.self_attn.k_" in name or ".layers.1.self_attn.v_" in name
        ]
        return tensors | {name.replace(".1.", ".3."): tensors[name].clone() for name in names}

    edit_weights(copy_checkpoint(tmp_path, "gemma4"), with_unused)
    edit_json(tmp_path / "config.json", "per_layer_config", global_head_dim=40)  # as on the hub
    assert_matches_transformers(tmp_path, reference("gemma4"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"num_kv_shared_layers": 3},
            "num_kv_shared_layers is 3; expected each of those layers to have an earlier",
        ),
        ({"num_kv_shared_layers": 9}, "num_kv_shared_layers is 9"),
        ({"per_layer_config": {"1": {"sliding_window": 5}}}, "per_layer_config has '1'"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ({"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input is 300"),
    ],
)
def test_what_is_not_computed_is_refused(tmp_path, open_llm, settings, cause):
    edit_json(copy_checkpoint(tmp_path, "gemma4") / "config.json", **settings)
    with refused(cause):
        open_llm(tmp_path)
