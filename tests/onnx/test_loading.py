import onnx
import pytest
from onnx import helper

from sennit import LLM
from sennit.onnx import InferenceSession
from tests.onnx.exports import edited, export
from tests.onnx.nodes import attention_graph, make_call
from tests.support.errors import refused


def first(graph, op):
    return next(node for node in graph.node if node.op_type == op)


def external(**entries):
    def change(graph):
        for entry in graph.initializer[-1].external_data:
            entry.value = str(entries.get(entry.key, entry.value))

    return change


def test_everything_unsupported_is_listed_in_one_error(tmp_path):
    def spoil(graph):
        first(graph, "Sigmoid").op_type = "Softplus"
        first(graph, "MatMul").op_type = "Gemm"
        attention = first(graph, "GroupQueryAttention")
        attention.attribute.extend([helper.make_attribute("causal", 0), helper.make_attribute("novel", 1)])
        attention.input[10] = "attention_mask"

    edited(export(), tmp_path, spoil)
    for load in (lambda: InferenceSession(tmp_path / "model.onnx"), lambda: LLM(tmp_path)):
        with refused("Gemm, Softplus, .*Attention with causal=0, .* with input 10, .* with novel=1"):
            load()


def test_a_single_node_lists_what_it_cannot_do():
    feeds, attributes = make_call([3], 1, 4)
    feeds["k_scale"] = feeds["query"]
    with refused("input 12, .*k_quant_type='PER_TENSOR', .*qk_output=1"):
        InferenceSession(attention_graph(feeds, attributes | {"qk_output": 1, "k_quant_type": "PER_TENSOR"}))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (external(location="../model.onnx.data"), "inside the model's folder"),
        (external(location="absent.data"), "is missing"),
        (external(offset=1 << 40), "at offset"),
        (external(offset=-4), "at offset"),
        (external(offset="far"), "not an ONNX model"),
        (external(length=4), "claims 4"),
        (lambda graph: graph.initializer[-1].dims.append(1 << 62), "needs"),
        (lambda graph: first(graph, "MatMul").input.pop(), "is missing"),
        (lambda graph: first(graph, "MatMul").input.reverse(), "MatMul node"),
        (lambda graph: graph.node.remove(first(graph, "Sigmoid")), "nothing before it"),
        (lambda graph: first(graph, "GroupQueryAttention").ClearField("attribute"), "is missing"),
    ],
)
def test_a_damaged_graph_is_refused(change, cause, tmp_path):
    with refused(cause):
        InferenceSession(edited(export(), tmp_path, change) / "model.onnx")


def test_external_data_stays_in_the_folder_but_for_the_hub_caches_links(tmp_path):
    outside = export() / "model.onnx.data"
    with refused("inside the model's folder"):
        InferenceSession(edited(export(), tmp_path / "absolute", external(location=outside)) / "model.onnx")
    repository = tmp_path / "models--owner--name"
    folder = edited(export(), repository / "snapshots" / "revision" / "cpu")
    data = folder / "model.onnx.data"
    link = data
    for store in (repository / "blobs", tmp_path / "blobs" / "ab"):  # its own, then the one that all share
        store.mkdir(parents=True)
        link.symlink_to(link := link.rename(store / "digest"))
        InferenceSession(folder / "model.onnx")
    data.unlink()
    data.symlink_to(outside)
    with refused("a link out of"):
        InferenceSession(folder / "model.onnx")


def test_bytes_must_hold_their_own_weights():
    path = export("llama", "int4", "op_types_to_quantize=MatMul/Gather") / "model.onnx"
    with refused("pass the model's path"):
        InferenceSession(path.read_bytes())
    InferenceSession(onnx.load(path).SerializeToString())


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_other_files_are_refused(content):
    with refused("not an ONNX model"):
        InferenceSession(content)


def test_a_graph_outside_the_folder_is_refused(tmp_path):
    config = edited(export(), tmp_path) / "genai_config.json"
    config.write_text(config.read_text().replace("model.onnx", "../model.onnx"))
    with refused("inside the model's folder"):
        LLM(tmp_path)


def test_only_a_head_may_follow_the_choice_of_the_last_token(tmp_path):
    def mix(graph):
        picked = first(graph, "Unsqueeze").output[0]
        graph.node.append(
            helper.make_node("Add", [picked, first(graph, "GroupQueryAttention").output[0]], ["sum"])
        )
        graph.output.append(helper.make_tensor_value_info("sum", 1, None))

    with refused("needs every token after it has picked the last"):
        InferenceSession(edited(export("llama", "int4", "prune_lm_head=true"), tmp_path, mix) / "model.onnx")


def test_a_single_node_without_its_lengths_is_refused_at_load():
    feeds, attributes = make_call([3], 1, 4)
    del feeds["seqlens_k"]
    with refused("lacks seqlens_k"):
        InferenceSession(attention_graph(feeds, attributes))
