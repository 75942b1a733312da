"""Saved folders: what they hold, and what is refused."""

import errno
import json
import os
import re
import shutil
import zlib

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from sennit import LLM
from sennit.checkpoint import Checkpoint
from sennit.checkpoint.listing import model_files
from sennit.info import describe
from sennit.load import saving
from sennit.load.loader import design
from sennit.options import EngineOptions
from sennit.quantize import save_quantized
from tests.checkpoint import test_hub
from tests.support import checkpoints
from tests.support.checkpoints import checkpoint, copy_checkpoint, edit_json, edit_weights, random_model
from tests.support.engine import on_engine
from tests.support.errors import refused
from tests.support.logprobs import random_tokens, score

hub = test_hub.hub  # a fixture

TOKENS = random_tokens(40)
SHARD, MANIFEST = "quantized-00001.safetensors", "quantized.json"
KEYS = "model.layers.0.self_attn.k_proj.weight"
# Routers, the small gates (not attention's wide one), convolutions, and the latent's expansion.
SENSITIVE = re.compile(
    r"(?<!q_proj)\.gate\.|expert_gate\.|\.router\.|in_proj[._](a|b|dt)\.|\.([fg]_[ab]|b|g|kv_b)_proj\.|conv1d"
)


def logprob_bits(llm):
    return score(llm, TOKENS).tobytes()


@pytest.fixture(scope="module")
def original_saved(tmp_path_factory):
    save_quantized(checkpoint(), folder := tmp_path_factory.mktemp("saved"), threads=1)
    return folder


@pytest.fixture
def saved(original_saved, tmp_path):
    return shutil.copytree(original_saved, tmp_path / "saved")


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_saved_folder_gives_the_bits_of_quantizing_at_load(family, quantization, open_llm, tmp_path):
    save_quantized(checkpoint(family), tmp_path, quantization, threads=1)
    llm = open_llm(tmp_path)
    assert llm.quantization == quantization
    assert logprob_bits(llm) == logprob_bits(open_llm(family, quantization=quantization))
    options = {"cache_memory": "1GiB"}
    assert describe(tmp_path, **options) == describe(checkpoint(family), quantization=quantization, **options)

    shapes = {name: source.shape for name, source in Checkpoint.open(tmp_path).tensors().items()}
    large = {name for name, shape in shapes.items() if len(shape) == 2 and not SENSITIVE.search(name)}
    assert json.loads((tmp_path / MANIFEST).read_text())["matrices"].keys() == large


@pytest.mark.parametrize("quantization", [pytest.param("int8", marks=pytest.mark.slow), "int4"])
def test_a_quantized_model_is_the_float_model_of_its_rounded_weights(
    family, quantization, open_llm, tmp_path
):
    save_quantized(checkpoint(family), tmp_path, quantization, threads=1)
    original, rounded = Checkpoint.open(checkpoint(family)), Checkpoint.open(tmp_path).tensors()
    for name, source in design(original.config, original.tensors(), EngineOptions()).tensors.items():
        error = np.linalg.norm(rounded[name].read() - source.read()) / np.linalg.norm(source.read())
        assert error < {"int8": 0.01, "int4": 0.12}[quantization], name

    floats = open_llm(family)
    on_engine(floats, lambda core: core.model.weights.load(rounded))
    p, q = score(floats, TOKENS), score(open_llm(tmp_path), TOKENS)
    # Only the activations' rounding is left. The median, since it gives a few tokens other experts.
    assert 0 < np.median((np.exp(p) * (p - q)).sum(axis=1)) < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_shards_are_bounded_and_floats_stay_as_stored(dtype, open_llm, tmp_path, monkeypatch):
    original, out = checkpoints.save(random_model("kimi_linear").to(dtype), tmp_path / "a"), tmp_path / "b/c"
    edit_json(original / "config.json", dtype="float32")  # the tensors decide, not this
    monkeypatch.setattr(saving, "SHARD_BYTES", 20_000)
    num_bytes = save_quantized(original, out, threads=2)
    sizes = [path.stat().st_size for path in out.glob("*.safetensors")]
    assert len(sizes) > 3 and max(sizes) < 60_000 and sum(sizes) == num_bytes
    assert sorted(model_files(out)) == sorted(os.listdir(out))
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1

    before, after = (Checkpoint.open(each).tensors()["model.norm.weight"] for each in (original, out))
    assert (after.dtype, after.read().tobytes()) == (before.dtype, before.read().tobytes())
    llm, fresh = open_llm(out), open_llm(original, quantization="int4")
    assert (llm.dtype, logprob_bits(llm)) == (fresh.dtype, logprob_bits(fresh))
    messages = [{"role": "user", "content": "Hello"}]
    assert llm.get_tokenizer().encode_chat(messages) == fresh.get_tokenizer().encode_chat(messages)


def test_any_instruction_set_loads_a_folder_without_calibrating(saved, isa, open_llm, monkeypatch):
    monkeypatch.setattr("sennit.load.loader.measure_importance", lambda *_: pytest.fail("it calibrated"))
    logprobs = score(open_llm(saved, quantization="int4"), TOKENS)
    monkeypatch.setenv("SENNIT_ISA", "portable")
    np.testing.assert_allclose(logprobs, score(open_llm(saved), TOKENS), atol=0.1)


def test_a_saved_model_takes_new_weights(saved, open_llm):
    model, llm, fresh = random_model(seed=1), open_llm(saved), open_llm(quantization="int4")
    for each in (llm, fresh):
        each.load_weights(model)
    assert logprob_bits(llm) == logprob_bits(fresh)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_version_1_stays_readable(quantization, open_llm, tmp_path):
    """The format is spelled out here. A change to it needs a new version, and this test must still pass."""
    rng, stored, matrices = np.random.default_rng(0), {}, {}
    floats, folder = copy_checkpoint(tmp_path / "floats"), copy_checkpoint(tmp_path / "saved")
    weights = load_file(floats / "model.safetensors")
    for name, values in weights.items():
        if values.ndim == 1:
            stored[name] = values
            continue
        matrices[name] = rows, inputs = values.shape
        shape = rows, -(-inputs // 32)
        stored[f"{name}.scales"] = scales = np.float16(rng.uniform(0.001, 0.003, shape))
        if quantization == "int8":
            stored[f"{name}.codes"] = codes = rng.integers(256, size=(rows, 32 * shape[1]), dtype=np.uint8)
            levels = codes - 128.0
        else:
            codes = rng.integers(16, size=(rows, 32 * shape[1]), dtype=np.uint8)
            stored[f"{name}.codes"] = codes[:, 0::2] + 16 * codes[:, 1::2]
            stored[f"{name}.zeros"] = zeros = rng.integers(40, 80, size=shape, dtype=np.uint8)
            levels = codes - zeros.repeat(32, axis=1) / 8
        weights[name] = np.ascontiguousarray((levels * scales.repeat(32, axis=1))[:, :inputs], np.float32)
    save_file(weights, floats / "model.safetensors")

    (folder / "model.safetensors").unlink()
    save_file(stored, folder / SHARD)
    data = (folder / SHARD).read_bytes()
    files = {SHARD: {"bytes": len(data), "crc32": zlib.crc32(data)}}
    (folder / MANIFEST).write_text(json.dumps({"files": files, "matrices": matrices}))
    section = {
        "quant_method": "sennit",
        "format_version": 1,
        "quantization": quantization,
        "dtype": "float32",
    }
    edit_json(folder / "config.json", quantization_config=section)

    for name, source in Checkpoint.open(folder).tensors().items():
        np.testing.assert_array_equal(source.narrow(1, None).read(2, 9), weights[name][3:10])
    # They differ by the rounding of activations to bytes.
    assert np.abs(score(open_llm(folder), TOKENS) - score(open_llm(floats), TOKENS)).mean() < 0.03


def test_a_saved_folder_downloads_from_the_hub(saved, hub):
    hub.files = {path.name: path.read_bytes() for path in saved.iterdir()} | {"README.md": b"A model"}
    assert KEYS in hub.open_model()
    assert sorted(hub.downloads) == sorted(os.listdir(saved))


def test_transformers_does_not_take_it_for_a_plain_checkpoint(saved):
    with pytest.raises(OSError, match=r"model\.safetensors"):
        AutoModelForCausalLM.from_pretrained(saved)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def rewrite_without(folder, *names):
    """As another tool would, with a correct checksum."""
    save_file({name: x for name, x in load_file(folder / SHARD).items() if name not in names}, folder / SHARD)
    data = (folder / SHARD).read_bytes()
    edit_json(folder / MANIFEST, files={SHARD: {"bytes": len(data), "crc32": zlib.crc32(data)}})


def edit_section(folder, **changes):
    section = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=section | changes)


DAMAGE = {
    r"damaged: quantized-00001.safetensors has 9999 bytes": lambda folder: os.truncate(folder / SHARD, 9999),
    r"damaged: .*00001.safetensors doesn't match its checksum": lambda folder: flip(folder / SHARD, -500),
    r"doesn't match its checksum": lambda folder: flip(folder / SHARD, 30),
    r"damaged: quantized-00001.safetensors is missing": lambda folder: (folder / SHARD).unlink(),
    r"damaged: quantized.json is missing": lambda folder: (folder / MANIFEST).unlink(),
    r"quantized.json is not valid JSON": lambda folder: os.truncate(folder / MANIFEST, 99),
    r"doesn't list its files": lambda folder: edit_json(folder / MANIFEST, "files"),
    r"doesn't list its files and": lambda folder: edit_json(folder / MANIFEST, matrices={KEYS: [24]}),
    r"quantized.json doesn't list": lambda folder: edit_json(
        folder / MANIFEST, files={f"../saved/{SHARD}": {"bytes": 1, "crc32": 1}}
    ),
    r"k_proj.weight.zeros is missing": lambda folder: rewrite_without(folder, f"{KEYS}.zeros"),
    r"missing 'model.norm.weight'": lambda folder: rewrite_without(folder, "model.norm.weight"),
    r"format version 2, .* up to 1. Upgrade": lambda folder: edit_section(folder, format_version=2),
    r"has 'int3'": lambda folder: edit_section(folder, quantization="int3"),
    r"codes is uint8 .* for int8": lambda folder: edit_section(folder, quantization="int8"),
    r"the config calls for": lambda folder: edit_json(folder / "config.json", intermediate_size=110),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_or_newer_folder_is_refused(saved, cause):
    DAMAGE[cause](saved)
    with refused(cause):
        LLM(saved)


def test_another_quantization_is_refused(saved, tmp_path):
    with refused("quantization is 'int8', but the model is saved in int4"):
        LLM(saved, quantization="int8")
    with refused("already quantized to int4"):
        save_quantized(saved, tmp_path / "again")


def declare(method):
    return lambda folder: edit_json(folder / "config.json", quantization_config={"quant_method": method})


def change_keys(change):
    return lambda folder: edit_weights(folder, lambda tensors: tensors | change(tensors[KEYS]))


FOREIGN = {
    **{method: declare(method) for method in ("bitsandbytes", "hqq")},
    "GPTQ or AWQ": change_keys(lambda keys: {KEYS.replace("weight", "qweight"): keys.int()}),
    "FP8": change_keys(lambda keys: {KEYS: keys.to(torch.float8_e4m3fn)}),
}


@pytest.mark.parametrize("method", FOREIGN)
def test_other_methods_are_refused_by_name(method, tmp_path):
    FOREIGN[method](folder := copy_checkpoint(tmp_path / "model"))
    with refused(f"(quantized with|has) {method}"):
        LLM(folder, quantization="int8")
    with refused(f"(quantized with|has) {method}"):
        save_quantized(folder, tmp_path / "new" / "out")
    assert os.listdir(tmp_path) == ["model"]


def test_nan_weights_are_not_saved(tmp_path):
    change_keys(lambda keys: {KEYS: keys * np.nan})(folder := copy_checkpoint(tmp_path / "model"))
    with refused("k_proj.weight' holds NaN"):
        save_quantized(folder, tmp_path / "out")


def test_nothing_is_overwritten(tmp_path, monkeypatch):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, notes):
        with refused("isn't an empty folder"):
            save_quantized(checkpoint(), out)
    with refused("Can't write"):
        save_quantized(checkpoint(), notes / "out")

    # A file that appears while the model is being saved.
    (out := tmp_path / "out").mkdir()
    monkeypatch.setattr(saving, "checksum", lambda _: (out / "config.json").write_text("mine too"))
    with refused("Nothing was saved"):
        save_quantized(checkpoint(), out)
    assert {path.name: path.read_text() for path in tmp_path.rglob("*") if path != out} == {
        "notes.txt": "mine",
        "config.json": "mine too",
    }


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_nothing(error, tmp_path, monkeypatch):
    def fail(path):
        assert path.is_file() and not (tmp_path / "out").exists()
        raise error

    monkeypatch.setattr(saving, "checksum", fail)
    with refused("No space left") if isinstance(error, OSError) else pytest.raises(KeyboardInterrupt):
        save_quantized(checkpoint(), tmp_path / "out")
    assert not os.listdir(tmp_path)
