import numpy as np
import pytest
from onnx import helper, numpy_helper

from sennit import SamplingParams
from sennit.info import describe
from sennit.onnx import InferenceSession
from tests.onnx.exports import MODELS, SHORT_CONTEXT, edited, export, logits_of, peer_logits, source
from tests.support.engine import ScriptedDrafts
from tests.support.errors import refused
from tests.support.logprobs import bits, random_tokens, score

TOKENS = random_tokens(SHORT_CONTEXT - 4)


def logprobs_of(logits):
    return (logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True))[:-1]


@pytest.mark.parametrize("model", MODELS)
def test_an_export_scores_as_in_onnxruntime(model, open_llm):
    expected = logprobs_of(peer_logits(export(model), TOKENS))
    llm = open_llm(export(model), max_num_batched_tokens=25)
    np.testing.assert_allclose(score(llm, TOKENS), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("model", ["llama-tied", "gemma3"])
def test_an_int4_export_scores_as_in_a_session(model, open_llm):
    folder = export(model, "int4")
    logits = logits_of(InferenceSession(folder / "model.onnx", threads=1), folder, TOKENS)
    np.testing.assert_allclose(score(open_llm(folder), TOKENS), logprobs_of(logits), rtol=0, atol=1e-5)


def test_sinks_and_interleaved_rotation_reach_both_kinds_of_cache(open_llm, tmp_path):
    def vary(graph):
        first, second = (node for node in graph.node if node.op_type == "GroupQueryAttention")
        graph.initializer.append(numpy_helper.from_array(np.float32([0.5, -1, 2, 3]), "sinks"))
        first.input[11] = "sinks"
        next(item for item in first.attribute if item.name == "rotary_interleaved").i = 1
        second.attribute.append(helper.make_attribute("smooth_softmax", 1))

    folder = edited(export(), tmp_path, vary)
    expected, session = peer_logits(folder, TOKENS), InferenceSession(folder / "model.onnx", threads=1)
    np.testing.assert_allclose(logits_of(session, folder, TOKENS), expected, rtol=0, atol=1e-4)
    np.testing.assert_allclose(score(open_llm(folder), TOKENS), logprobs_of(expected), rtol=0, atol=1e-4)


def test_max_model_len_picks_the_rotary_table(open_llm):
    folder, tokens = export("phi3-long"), random_tokens(100)
    assert open_llm(folder).max_model_len == SHORT_CONTEXT
    expected = logprobs_of(peer_logits(folder, tokens))
    np.testing.assert_allclose(
        score(open_llm(folder, max_model_len=200), tokens), expected, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("model", ["qwen3", "gemma2"])
def test_batching_and_prefix_reuse_leave_the_bits_alone(model, open_llm):
    folder, params = export(model, "int4"), SamplingParams(max_tokens=8, temperature=0, logprobs=-1)
    prompts = [random_tokens(100), random_tokens(100), random_tokens(7, seed=1)]
    plain, busy = (
        open_llm(folder, enable_prefix_caching=False),
        open_llm(folder, threads=2, max_num_batched_tokens=13),
    )
    alone = [plain.generate([prompt], params)[0] for prompt in prompts]
    together = busy.generate(prompts, params)
    assert together[1].num_cached_tokens
    assert [bits(out.outputs[0].logprobs) for out in together] == [
        bits(out.outputs[0].logprobs) for out in alone
    ]


@pytest.mark.parametrize("model", ["llama", "gemma2", "phi2"])
def test_hidden_states_are_those_of_the_original_model(model, open_llm):
    folders, layers = (export(model), source(model)), [0, 1, 2, "norm"]
    ours, original = (open_llm(folder).hidden_states([TOKENS], layers)[0] for folder in folders)
    np.testing.assert_allclose(ours, original, rtol=0, atol=1e-3)


def test_chat_uses_the_exports_tokenizer_and_search_settings(open_llm):
    llm, messages = open_llm(export()), [{"role": "user", "content": "Hello"}]
    params = llm.default_sampling_params(max_tokens=6)
    assert params.temperature == 0
    ours, original = (x.chat(messages, params)[0].outputs[0] for x in (llm, open_llm(source("llama"))))
    assert (ours.token_ids, ours.text) == (original.token_ids, original.text)


@pytest.mark.parametrize(
    "settings",
    [
        ("qwen2", "fp32"),
        ("qwen2", "int4"),
        ("phi2", "int4"),
        ("qwen2", "int4", "fuse_mlp_gate_up=true", "prune_lm_head=true"),
    ],
)
def test_the_plan_is_as_fused_as_a_native_one(settings, open_llm):
    ours, native = (open_llm(folder) for folder in (export(*settings), source(settings[0])))
    labels = [
        llm.engine._thread.post(lambda core: core.model.executors["main"]._lowered.labels).result()
        for llm in (ours, native)
    ]
    assert sorted(x for x in labels[0] if x != "rotary") == sorted(x for x in labels[1] if x != "rotary")
    assert labels[0].count("rotary") <= labels[1].count("rotary") + 2  # looking up the table, once a step


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_info_counts_a_tied_head_once(precision):
    ours, native = describe(export("llama-tied", precision)), describe(source("llama-tied"))
    assert ours["num_parameters"] == pytest.approx(native["num_parameters"], rel=0.02)
    assert (ours["model_type"], ours["bytes_per_token"]) == ("llama", native["bytes_per_token"])
    assert ours["quantization"] == {"fp32": None, "int4": "int4"}[precision]


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "int8", "max_model_len": 70}])
def test_number_formats_apply_to_an_fp32_export(options, open_llm):
    full, small = open_llm(export()), open_llm(export(), **options)
    assert small.stats().weight_bytes < full.stats().weight_bytes
    assert np.abs(score(small, TOKENS) - score(full, TOKENS)).mean() < 0.1


def test_an_int4_export_takes_only_its_own_quantization(open_llm):
    folder = export("llama", "int4")
    plain, small = open_llm(folder), open_llm(folder, quantization="int4")  # the embedding was left as floats
    assert plain.quantization == small.quantization == "int4"
    assert small.stats().weight_bytes < plain.stats().weight_bytes
    full, rounded, both = (score(llm, TOKENS) for llm in (open_llm(export()), plain, small))
    assert (
        np.abs(both - rounded).mean() < np.abs(rounded - full).mean()
    )  # one matrix costs less than the rest
    with refused("is 'int8', but the model is exported in int4"):
        open_llm(folder, quantization="int8")


def test_an_export_takes_an_int8_cache(open_llm):
    full, small = open_llm(export("qwen3")), open_llm(export("qwen3"), kv_cache_dtype="int8")
    assert small.token_cost(64).sequence_bytes < full.token_cost(64).sequence_bytes / 2
    assert 0 < np.abs(score(small, TOKENS) - score(full, TOKENS)).mean() < 0.05


def test_a_pruned_head_still_scores_every_token(open_llm):
    pruned, whole = (open_llm(export("llama", "int4", *x)) for x in (["prune_lm_head=true"], []))
    np.testing.assert_array_equal(score(pruned, TOKENS), score(whole, TOKENS))


@pytest.mark.parametrize("settings", [("gemma2", "int4"), ("llama", "int4", "prune_lm_head=true"), ("phi2",)])
def test_speculation_leaves_the_bits_alone(settings, open_llm):
    folder, prompts = export(*settings), [random_tokens(50), random_tokens(7, seed=1)]
    params = SamplingParams(max_tokens=40, seed=0, logprobs=-1, ignore_eos=True)
    plain = open_llm(folder, speculation=False).generate(prompts, params)
    drafts = ScriptedDrafts(plain)
    llm = drafts.attach(open_llm(folder, speculation=drafts))
    drafted = llm.generate(prompts, params)
    assert 0 < llm.stats().num_accepted_tokens < llm.stats().num_drafted_tokens
    for ours, expected in zip(drafted, plain, strict=True):
        assert ours.outputs[0].token_ids == expected.outputs[0].token_ids
        assert bits(ours.outputs[0].logprobs) == bits(expected.outputs[0].logprobs)


def test_weights_cannot_be_replaced(open_llm):
    with refused("can't be replaced"):
        open_llm(export()).load_weights({"model.norm.weight": np.ones(64, np.float32)})


def test_a_graph_that_counts_tokens_differently_is_refused(open_llm, tmp_path):
    def subtract_two(graph):
        graph.initializer.append(numpy_helper.from_array(np.array([2]), "two"))
        next(node for node in graph.node if node.op_type == "Sub").input[1] = "two"

    with refused("don't follow from 'attention_mask'"):
        open_llm(edited(export(), tmp_path, subtract_two))
