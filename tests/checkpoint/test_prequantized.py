"""Safetensors that other tools quantized."""

import copy
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sennit import LLM
from sennit.checkpoint import Checkpoint, weights
from sennit.checkpoint.tensor import QuantizedSource
from sennit.info import describe
from sennit.quantize import measure_agreement, save_quantized
from tests.checkpoint import quantizers as q
from tests.support.checkpoints import copy_checkpoint, edit_json, edit_weights, random_model, save
from tests.support.errors import refused
from tests.support.logprobs import TOLERANCE, random_tokens, reference_score, score

TOKENS = random_tokens(24)
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_hidden_layers": 1}
KEYS = "model.layers.0.self_attn.k_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
FP8 = {"quant_method": "fp8", "weight_block_size": [48, 80]}
W4 = q.compressed(num_bits=4, group_size=64)
W8 = q.compressed(num_bits=8)
NVFP4 = q.compressed(num_bits=4, type="float", group_size=16)

# The config's section, the writer, and the encoding that the weights are held in.
CASES = {
    "gptq": (GPTQ, q.gptq, "int4"),
    "gptq v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, partial(q.gptq, offset=0), "int4"),
    "gptq 2 bits": (GPTQ | {"bits": 2}, partial(q.gptq, bits=2), "int4"),
    "gptq 3 bits, whole rows": (
        GPTQ | {"bits": 3, "group_size": -1},
        partial(q.gptq, bits=3, group=None),
        "int4",
    ),
    "gptq, layers unlike the config": (GPTQ, partial(q.gptq, bits=8, group=32), "int8 wide"),
    "gptq symmetric 8 bits": (GPTQ | {"bits": 8}, partial(q.gptq, bits=8, symmetric=True), "int8"),
    "gptq, a last group cut short": (GPTQ | {"group_size": 128}, partial(q.gptq, group=128), "int4"),
    "gptq reordered": (GPTQ | {"desc_act": True}, partial(q.gptq, shuffled=True), "float32"),
    "gptq groups of 16": (GPTQ | {"group_size": 16}, partial(q.gptq, group=16), "float32"),
    "awq": (AWQ, q.awq, "int4"),
    "packed": (W4, partial(q.packed, symmetric=True), "int4"),
    "packed, zeros, fp32 scales": (W4, partial(q.packed, dtype=torch.float32), "int4 wide"),
    "packed reordered": (W4, partial(q.packed, shuffled=True), "float32"),
    "packed 6 bits": (
        q.compressed(num_bits=6),
        partial(q.packed, bits=6, group=None, symmetric=True),
        "int8",
    ),
    "packed 8 bits": (W8, partial(q.packed, bits=8, group=None), "int8 wide"),
    "int8": (W8, partial(q.int8, symmetric=True), "int8 wide"),
    "int8 with zeros": (W8, q.int8, "int8 wide"),
    "fp8 blocks": (FP8, partial(q.fp8, blocks=(48, 80)), "float32"),
    "fp8 e5m2": (
        {"quant_method": "fp8"},
        partial(q.fp8, name="weight_scale", dtype=torch.float8_e5m2),
        "float32",
    ),
    "fp8 rows": (q.compressed(type="float"), partial(q.fp8, blocks=(1, 999), name="weight_scale"), "float32"),
    "mxfp4": (q.compressed(num_bits=4, type="float", group_size=32), q.mxfp4, "MXFP4"),
    "nvfp4": (NVFP4, q.nvfp4, "NVFP4"),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        partial(q.nvfp4, modelopt=True),
        "NVFP4",
    ),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = random_model(**SIZES)
    return model, save(model, tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[1], tmp_path / "model")


def held_as(source):
    if not isinstance(source, QuantizedSource):
        return source.dtype.name
    return source.encoding.name + " wide" * source.encoding.wide


def assert_runs_as(model, expected, llm):
    """Integer kernels round their activations to 8 bits."""
    (model := copy.deepcopy(model)).load_state_dict(
        {k: torch.from_numpy(v) for k, v in expected.items()}, False
    )
    ours, theirs = score(llm, TOKENS), reference_score(model, TOKENS)
    if llm.quantization is None:
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE)
    assert (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean() < 5e-3


@pytest.mark.parametrize("case", CASES)
def test_each_layout_gives_its_exact_weights_and_runs(case, original, folder, open_llm):
    section, write, encoding = CASES[case]
    expected = q.quantize_folder(folder, section, write)
    tensors = Checkpoint.open(folder).tensors()
    for name, values in expected.items():
        assert held_as(tensors[name]) == encoding
        np.testing.assert_array_equal(tensors[name].read(), values)
        np.testing.assert_array_equal(tensors[name].read(13, 50), values[13:50])
    llm = open_llm(folder, dtype="float32")
    assert (llm.quantization or "float32") == encoding.split()[0]
    assert_runs_as(original[0], expected, llm)


@pytest.mark.parametrize(
    ("section", "write", "sizes", "encoding"),
    [
        (GPTQ, q.gptq, {}, "int4"),
        (W8, partial(q.int8, symmetric=True), {}, "int8"),
        (NVFP4, q.nvfp4, {"hidden_size": 96, "head_dim": 16, "intermediate_size": 48}, None),
    ],
)
def test_rows_may_end_inside_a_block(section, write, sizes, encoding, tmp_path, open_llm):
    model = random_model(**{"intermediate_size": 104, "head_dim": 12, "num_hidden_layers": 1} | sizes)
    expected = q.quantize_folder(save(model, tmp_path), section, write)
    llm = open_llm(tmp_path, dtype="float32")
    assert llm.quantization == encoding
    assert_runs_as(model, expected, llm)


def test_one_scale_that_fp16_would_round_widens_only_its_neighbours(folder):
    q.quantize_folder(folder, W4, q.packed)
    edit_weights(folder, lambda t: t | {f"{KEYS}.weight_scale": t[f"{KEYS}.weight_scale"] * 2**-20})
    tensors = Checkpoint.open(folder).tensors()
    names = ("self_attn.k_proj", "self_attn.q_proj", "mlp.up_proj")
    assert [held_as(tensors[f"model.layers.0.{name}.weight"]) for name in names] == ["int4 wide"] * 2 + [
        "int4"
    ]


def test_stacked_experts_equal_transformers_own_unpacking(folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks, scales = torch.randint(256, (3, 5, 2, 16)).byte(), torch.randint(118, 130, (3, 5, 2)).byte()
    codes, factors = torch.randn(3, 4, 6).to(torch.float8_e4m3fn), torch.rand(3, 2, 3)
    stored = {"a_blocks": blocks, "a_scales": scales, "b": codes, "b_scale_inv": factors}
    save_file(stored, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    tensors = Checkpoint.open(folder).tensors()
    assert held_as(tensors["a"].select(2)) == "MXFP4"
    np.testing.assert_array_equal(tensors["a"].read(), convert_moe_packed_tensors(blocks, scales).float().mT)
    np.testing.assert_array_equal(
        tensors["b"].read(), codes.float() * torch.kron(factors, torch.ones(1, 2, 2))
    )


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu])
def test_every_8_bit_float_has_pytorchs_value(dtype, tmp_path):
    from sennit.checkpoint.prequantized.numbers import widen

    save_file({"x": (values := torch.arange(256).byte().view(dtype))}, tmp_path / "x.safetensors")
    np.testing.assert_array_equal(
        widen(weights.list_file(tmp_path / "x.safetensors")["x"].read()), values.float()
    )


def test_older_tools_keep_their_settings_in_a_file_of_their_own(folder):
    expected = q.quantize_folder(folder, None, q.gptq)
    with refused("quantized with GPTQ or AWQ"):
        LLM(folder)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64}))
    tensors = Checkpoint.open(folder).tensors()
    np.testing.assert_array_equal(tensors[f"{KEYS}.weight"].read(), expected[f"{KEYS}.weight"])


def test_fp8_is_quantized_if_asked_and_saves_to_the_same_bits(folder, tmp_path, open_llm):
    q.quantize_folder(folder, *CASES["fp8 blocks"][:2])
    save_quantized(folder, tmp_path / "out", "int8", threads=1)
    llm = open_llm(folder, quantization="int8")
    assert llm.quantization == "int8"
    assert score(llm, TOKENS).tobytes() == score(open_llm(tmp_path / "out"), TOKENS).tobytes()


@pytest.mark.parametrize("case", ["awq", "gptq reordered"])
def test_rounded_weights_are_never_rounded_again(case, folder, tmp_path):
    q.quantize_folder(folder, *CASES[case][:2])
    with refused("already quantized to (AWQ|GPTQ) int4"):
        LLM(folder, quantization="int8")
    with refused("already quantized to (AWQ|GPTQ) int4"):
        save_quantized(folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("case", "kind", "file_bits", "memory_bits"),
    [
        ("awq", "AWQ int4", 4 + 20 / 64, 4.75),
        ("packed", "compressed-tensors int4", 4.25, 4.75),
        ("gptq reordered", "GPTQ int4", 4.56, 32),
        ("fp8 blocks", "FP8", 8, 32),
    ],
)
def test_info_shows_what_each_type_grows_to_from_headers_alone(
    case, kind, file_bits, memory_bits, folder, monkeypatch
):
    count = sum(values.size for values in q.quantize_folder(folder, *CASES[case][:2]).values())
    monkeypatch.setattr(weights, "read_elements", lambda *_: pytest.fail("a tensor was read"))
    [row] = [row for row in describe(folder)["stored_types"] if row["type"] == kind]
    assert row["num_parameters"] == count
    assert 8 * row["file_bytes"] / count == pytest.approx(file_bits, rel=0.01)
    assert 8 * row["memory_bytes"] / count == pytest.approx(memory_bits, rel=0.01)


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (GPTQ | {"checkpoint_format": "marlin"}, "format marlin"),
        (GPTQ | {"bits": 5}, "bits 5"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (AWQ | {"version": "gemv"}, "version gemv"),
        (W4 | {"format": "marlin-24"}, "marlin-24"),
        (W4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (W4 | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (W4 | {"quantization_status": "frozen"}, "status frozen"),
        (q.compressed(num_bits=6, type="float"), "float bits 6"),
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (FP8 | {"weight_block_size": [0, 1]}, "two sizes"),
    ],
)
def test_what_cant_be_computed_is_refused_from_the_config(section, cause, folder):
    edit_json(folder / "config.json", quantization_config=section)
    with refused(cause):
        Checkpoint.open(folder)


@pytest.mark.parametrize(
    ("case", "part", "change", "cause"),
    [
        ("gptq", "qzeros", None, "qzeros is missing"),
        ("gptq", "qweight", torch.Tensor.short, "is I16; expected I32"),
        ("gptq", "g_idx", lambda x: x + 1, "names groups 1 to 2"),
        ("gptq", "bias", lambda x: x + 1, "surplus tensor"),
        ("awq", "scales", lambda x: x[:, 1:], r"expected \[any, 64\]"),
        ("packed", "weight_shape", lambda x: x * 2, "fits no config group"),
        ("fp8 blocks", "weight_scale_inv", lambda _: torch.ones(3, 3), "doesn't tile 64 by 128"),
        ("fp8 blocks", "weight_scale_inv", None, "weight_scale is missing"),
        ("nvfp4", "weight_global_scale", lambda x: x * 0, "expected a positive number"),
        ("mxfp4", "weight_scale", lambda x: x | 255, "NaN"),
    ],
)
def test_a_damaged_matrix_is_named(case, part, change, cause, folder):
    def damage(tensors):
        value = tensors.pop(name := f"{KEYS}.{part}")
        return tensors | ({name: change(value).contiguous()} if change else {})

    q.quantize_folder(folder, *CASES[case][:2])
    edit_weights(folder, damage)
    with refused(f"(?=.*k_proj).*{cause}"):
        LLM(folder, threads=1)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_next", "kimi_linear", "phi3"])
def test_experts_hybrids_and_fused_projections_stay_quantized(name, tmp_path, open_llm):
    """The sizes are odd, and each is compared with a folder that has the same weights in floats."""
    quantized, floats = (copy_checkpoint(tmp_path / each, name) for each in ("quantized", "floats"))
    expected = q.quantize_folder(quantized, q.compressed(num_bits=4), partial(q.packed, group=None))
    edit_weights(
        floats, lambda tensors: tensors | {k: torch.from_numpy(v).contiguous() for k, v in expected.items()}
    )
    # Every token goes to every expert, since rounding the activations may tip a close choice among them.
    if count := json.loads((floats / "config.json").read_text()).get("num_experts"):
        for each in (quantized, floats):
            edit_json(each / "config.json", num_experts_per_tok=count, num_experts_per_token=count)
    llm = open_llm(quantized, dtype="float32")
    assert llm.quantization == "int4"
    [result] = measure_agreement(open_llm(floats), [llm], [TOKENS])
    assert 0 < result.mean_kl < 5e-3


def test_gptq_packs_gpt2s_matrices_the_other_way_round(folder):
    parts, expected = q.gptq(np.random.default_rng(0), (96, 64))
    save_file(
        {f"h.0.attn.c_attn.{k}": v.contiguous() for k, v in parts.items()}, folder / "model.safetensors"
    )
    edit_json(folder / "config.json", model_type="gpt2", quantization_config=GPTQ)
    np.testing.assert_array_equal(
        Checkpoint.open(folder).tensors()["h.0.attn.c_attn.weight"].read(), expected.T
    )
