from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper

from sennit.onnx import InferenceSession
from tests.onnx.exports import MODELS, call, edited, empty_caches, export, logits_of, peer_logits, rms
from tests.onnx.nodes import add_rotary, attention_graph, make_call, onnxruntime, peer_session
from tests.support.errors import refused
from tests.support.logprobs import random_tokens

TOKENS = random_tokens(90)
PIECES = (20, 21, 55, 88, 89)  # across the windows, and the end of longrope's short table
QUANTIZED = [
    *((model, "int4") for model in MODELS),
    ("llama", "int4", "op_types_to_quantize=MatMul/Gather"),
    ("llama", "int4", "op_types_to_quantize=MatMul/Gather", "is_symmetric=false"),
    ("llama-tied", "int4", "shared_embeddings=true", "algo_config=k_quant_last"),
    ("llama-tied", "int4", "block_size=64", "fuse_qkv=false"),
    ("qwen3", "int4", "fuse_mlp_gate_up=true"),
    ("qwen2", "int4", "block_size=16"),
    ("qwen2", "int8"),
]


def open_session(folder, **options):
    return InferenceSession(folder / "model.onnx", threads=1, **options)


@pytest.mark.parametrize("model", MODELS)
def test_fp32_logits_match_onnxruntime_in_both_cache_forms(model):
    folder = export(model)
    growing = logits_of(open_session(folder), folder, TOKENS, PIECES)
    np.testing.assert_allclose(growing, peer_logits(folder, TOKENS, PIECES), rtol=0, atol=1e-4)
    chunked = open_session(folder, max_num_batched_tokens=7)
    np.testing.assert_array_equal(logits_of(chunked, folder, TOKENS, PIECES, 100, in_place=True), growing)


def keep_activations_in_fp32(graph):
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1


@pytest.mark.parametrize("settings", QUANTIZED, ids=" ".join)
def test_quantized_exports_are_as_accurate_as_in_onnxruntime(settings, tmp_path):
    folder = export(*settings)
    exact = peer_logits(edited(folder, tmp_path, keep_activations_in_fp32), TOKENS)
    np.testing.assert_allclose(logits_of(open_session(tmp_path), folder, TOKENS), exact, rtol=0, atol=1e-4)
    # Both engines round activations to 8 bits, and on so small a model chance decides which is closer.
    ours, theirs = logits_of(open_session(folder), folder, TOKENS), peer_logits(folder, TOKENS)
    assert rms(ours - exact) < 1.25 * rms(theirs - exact)


@pytest.mark.parametrize("model", ["qwen3", "gemma2"])
def test_a_right_padded_batch_and_its_ragged_decode_match_onnxruntime(model):
    folder, lengths = export(model, "fp32", "windowed_kv_cache=false"), np.array([[50], [2], [33]])
    ids, results = np.reshape(random_tokens(3 * 52), (3, -1)), []
    for session in (open_session(folder, max_num_batched_tokens=40), peer_session(folder / "model.onnx")):
        caches, mask = empty_caches(session, folder, 3), (np.arange(50) < lengths).astype(np.int64)
        logits = [call(session, caches, ids[:, :50], mask)[mask == 1]]
        for column in (50, 51):
            mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
            logits.append(call(session, caches, ids[:, column, None], mask)[:, 0])
        results.append([np.vstack(logits), *(cache[2, :, :35] for cache in caches.values())])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def test_in_place_writes_only_the_new_rows_of_the_arrays_that_were_fed():
    session = open_session(export())
    fed = {name: cache + np.nan for name, cache in empty_caches(session, export(), capacity=16).items()}
    caches = dict(fed)
    assert np.isfinite(call(session, caches, [TOKENS[:5]], [[1] * 5], in_place=True)).all()
    for name, cache in fed.items():
        assert caches[name] is cache
        assert np.isfinite(cache[:, :, :5]).all() and np.isnan(cache[:, :, 5:]).all()


def test_inputs_and_outputs_are_those_of_onnxruntime():
    folder = export("qwen3", "fp32", "include_hidden_states=true")
    sessions = open_session(folder), peer_session(folder / "model.onnx")
    ours, theirs = ([(x.name, x.type, x.shape) for x in s.get_inputs() + s.get_outputs()] for s in sessions)
    assert ours == theirs
    feeds = {"input_ids": np.array([TOKENS]), "attention_mask": np.ones((1, len(TOKENS)), np.int64)}
    results = [session.run(None, feeds | empty_caches(session, folder)) for session in sessions]
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4, strict=True)


def test_values_with_several_readers_survive_fusion_and_reuse(tmp_path):
    def entangle(graph):
        """Read the residual stream, the unrotated QKV and a gate again, after everything else."""
        first = {op: next(n for n in graph.node if n.op_type == op) for op in ("MatMul", "Sigmoid")}
        stream = next(n for n in graph.node if n.op_type.startswith("Skip"))
        gate, qkv = first["Sigmoid"].input[0], first["MatMul"].output[0]
        for op, inputs, output in [
            ("Add", [stream.input[0], stream.output[3]], "sum"),
            ("Add", ["sum", "sum"], "twice"),
            ("Mul", ["twice", stream.output[0]], "product"),
            ("Relu", [gate], "rectified"),
            ("Identity", [qkv], "unrotated"),
        ]:
            graph.node.append(helper.make_node(op, inputs, [output]))
            graph.output.append(helper.make_tensor_value_info(output, 1, None))

    folder = edited(export(), tmp_path, entangle)
    feeds = {"input_ids": np.array([TOKENS]), "attention_mask": np.ones((1, len(TOKENS)), np.int64)}
    sessions = open_session(folder), peer_session(folder / "model.onnx")
    results = [session.run(None, feeds | empty_caches(session, folder)) for session in sessions]
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def test_threads_can_share_a_session():
    session, prompts = open_session(export()), [random_tokens(40, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as executor:
        together = list(executor.map(lambda tokens: logits_of(session, export(), tokens), prompts))
    np.testing.assert_array_equal(together, [logits_of(session, export(), tokens) for tokens in prompts])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_single_attention_node_runs_from_bytes(in_place):
    feeds, attributes = make_call([4, 8], 1, 16)
    add_rotary(feeds, attributes, 16, 8)
    feeds["seqlens_k"] = feeds["seqlens_k"][:, None]
    model = attention_graph(feeds, attributes | {"softcap": 2.0, "causal": 1})
    expected = peer_session(model).run(None, feeds)
    output, keys, _ = InferenceSession(model, providers=["CPUExecutionProvider"]).run(
        None, feeds, in_place=in_place
    )
    np.testing.assert_allclose(output, expected[0], atol=1e-5)
    np.testing.assert_allclose(keys[1, :, :8], expected[1][1, :, :8], atol=1e-5)
    assert (keys is feeds["past_key"]) == in_place


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"input_ids": np.array([[1, 301]])}, "holds 301"),
        ({"input_ids": np.array([[1, -1]])}, "holds -1"),
        ({"input_ids": np.int32([[1, 2]])}, "expected int64"),
        ({"input_ids": [[1, 2]]}, "a NumPy array"),
        ({"input_ids": np.zeros((1, 0), np.int64)}, "at least one"),
        ({"input_ids": None}, "'input_ids' is missing"),
        ({"position_ids": np.array([[0, 1]])}, "get_inputs"),
        ({"attention_mask": np.array([[0, 0]])}, "can't be negative"),
        ({"attention_mask": np.ones((2, 2), np.int64)}, "seqlens_k has shape"),
        ({"attention_mask": np.ones((1, 9), np.int64)}, "can't grow in place; give it room for at least 9"),
        ({"attention_mask": np.ones((1, 3000), np.int64)}, "at least 3000 rows"),
        (
            {"past_key_values.1.value": np.zeros((1, 3, 8, 16), np.float32)},
            "past_key_values.1.value has shape",
        ),
        (
            {"past_key_values.1.value": np.zeros((1, 2, 8, 8), np.float32)},
            "past_key_values.1.value has shape",
        ),
        (
            dict.fromkeys(("past_key_values.1.key", "past_key_values.1.value"), np.zeros((1, 2, 8, 16), "f")),
            "overlap",
        ),
    ],
)
def test_bad_feeds_are_refused_before_anything_is_written(changes, cause):
    session = open_session(export())
    caches = empty_caches(session, export(), capacity=8)
    feeds = {"input_ids": np.array([[1, 2]]), "attention_mask": np.array([[1, 1]]), **caches, **changes}
    with refused(cause):
        session.run(None, {name: value for name, value in feeds.items() if value is not None}, in_place=True)
    assert not any(cache.any() for cache in caches.values())


@pytest.mark.parametrize("settings", [("gemma2", "fp32", "include_hidden_states=true"), ("phi2", "fp32")])
def test_a_pruned_head_yields_the_last_token_as_in_onnxruntime(settings):
    # onnxruntime leaves junk in the unfilled rows of a window's cache.
    folder = export(*settings, "prune_lm_head=true", "windowed_kv_cache=false")
    sessions = open_session(folder, max_num_batched_tokens=7), peer_session(folder / "model.onnx")
    feeds = {"input_ids": np.reshape(TOKENS[:15], (3, 5)), "attention_mask": np.ones((3, 5), np.int64)}
    results = [session.run(None, feeds | empty_caches(session, folder, 3)) for session in sessions]
    assert (3, 1, 301) in [result.shape for result in results[0]]
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4, strict=True)


def test_a_pruned_head_passes_over_padding():
    folder, lengths = export("llama", "int4", "prune_lm_head=true"), np.array([9, 2, 1, 4])
    ids, mask = np.reshape(TOKENS[:36], (4, 9)), (np.arange(9) < lengths[:, None]).astype(np.int64)
    sessions = open_session(folder, max_num_batched_tokens=4), open_session(export("llama", "int4"))
    pruned, whole = (call(session, empty_caches(session, folder, 4), ids, mask) for session in sessions)
    np.testing.assert_array_equal(pruned[:, 0], whole[np.arange(4), lengths - 1])


def test_outputs_come_in_the_order_asked_for_with_onnxruntimes_arguments():
    options = onnxruntime.SessionOptions(), ["CPUExecutionProvider"], [{}]
    session, names = (
        InferenceSession(export() / "model.onnx", *options, threads=1),
        ["present.1.key", "logits"],
    )
    feeds = {"input_ids": np.array([[1, 2]]), "attention_mask": np.array([[1, 1]])}
    feeds |= empty_caches(session, export())
    everything = dict(zip((x.name for x in session.get_outputs()), session.run([], feeds), strict=True))
    for some in (names, names[:1]):
        np.testing.assert_equal(
            session.run(some, feeds, onnxruntime.RunOptions()), [everything[x] for x in some]
        )
    with refused("a list of names"):
        session.run("logits", feeds)


def test_a_hand_made_graph_may_have_literal_constants_and_sizes_of_minus_one():
    feeds, attributes = make_call([4, 8], 1, 16)
    model, total = onnx.load_from_string(attention_graph(feeds, attributes)), "total_sequence_length"
    graph = model.graph
    graph.input[0].CopyFrom(helper.make_tensor_value_info("query", 1, [-1, -1, 64]))
    del graph.input[-1], feeds[total]
    graph.node.insert(0, helper.make_node("Cast", ["eight"], [total], to=onnx.TensorProto.INT32))
    graph.node.insert(0, helper.make_node("Constant", [], ["eight"], value_int=8))
    ours, theirs = (load(model.SerializeToString()) for load in (InferenceSession, peer_session))
    assert ours.get_inputs()[0].shape == theirs.get_inputs()[0].shape == [None, None, 64]
    np.testing.assert_allclose(ours.run(None, feeds)[0], theirs.run(None, feeds)[0], atol=1e-5)
