"""Checkpoints that both engines read: hub models, and the configs of shapes/ with random weights."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from benchmarks.llama_cpp import CACHE, LlamaCpp, convert, note
from sennit.quantize import save_quantized

SHAPES = {path.stem: path for path in sorted((Path(__file__).parent / "shapes").glob("*.json"))}
TOKENIZER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the converter needs some tokenizer
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]


def prepare(model: str) -> tuple[Path, Path]:
    """The checkpoint folder and GGUF file of a hub id or a shape's name."""
    folder = prepare_folder(model)
    return folder, convert(folder, model.replace("/", "--"))


def prepare_folder(model: str) -> Path:
    if model not in SHAPES:
        return _download(model, ["*.json", "model*.safetensors", "merges.txt", "tokenizer.model"])
    folder = CACHE / "shapes" / model
    if not folder.is_dir():
        _write_random_checkpoint(SHAPES[model], folder)
    return folder


def random_twin(folder: Path) -> Path:
    """A checkpoint with another's config and random weights."""
    twin = CACHE / "shapes" / f"random-{folder.name}"
    if not twin.is_dir():
        _write_random_checkpoint(folder / "config.json", twin)
    return twin


def prepare_file(name: str, peer: LlamaCpp) -> tuple[str, Path]:
    """A label for MODEL:TYPE, and its GGUF file."""
    model, _, kind = name.partition(":")
    gguf = prepare(model)[1]
    path = gguf if kind in ("", "bf16") else peer.quantized(gguf, kind)
    return f"{model.split('/')[-1]}, {kind or 'bf16'}", path


def prepare_quantized(model: str, quantization: str) -> Path:
    """The folder that `sennit quantize` saves, made on first use."""
    folder = CACHE / "quantized" / f"{model.replace('/', '--')}-{quantization}"
    if not folder.is_dir():
        note(f"Writing {folder.name}")
        save_quantized(prepare(model)[0], folder, quantization)
    return folder


def _download(model: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except LocalEntryNotFoundError as error:
        raise SystemExit(f"{model} is not cached and the hub can't be reached") from error


def _write_random_checkpoint(shape: Path, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    note(f"Writing {shape.stem} with random weights")
    partial = folder.with_name(f"{folder.name}.partial")
    torch.manual_seed(0)
    config, settings = json.loads(shape.read_text()), AutoConfig.from_pretrained(shape)
    if config["model_type"] == "gpt_oss":
        settings.intermediate_size = 1  # its experts are made below, in a quarter of the memory
    model = AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
    model.save_pretrained(partial)
    # transformers renames layer types as it saves, and the converter wants the hub's spelling.
    shutil.copyfile(shape, partial / "config.json")
    if config["model_type"] == "gpt_oss":
        _write_mxfp4_experts(partial / "model.safetensors", config)
    if config["model_type"] == "kimi_linear":
        _rename_dense_layers(partial / "model.safetensors", config["first_k_dense_replace"])
    tokenizer = _download(TOKENIZER_MODEL, TOKENIZER_FILES)
    for name in TOKENIZER_FILES:
        shutil.copyfile(tokenizer / name, partial / name)
    partial.rename(folder)


def _write_mxfp4_experts(path: Path, config: dict[str, Any]) -> None:
    """Random blocks, under the names that gpt-oss is published with."""
    import torch
    from safetensors.torch import load_file

    tensors, generator = load_file(path), np.random.default_rng(0)
    count, hidden, width = (config[key] for key in ("num_local_experts", "hidden_size", "intermediate_size"))
    for layer in range(config["num_hidden_layers"]):
        for kind, outputs, inputs in (("gate_up", 2 * width, hidden), ("down", hidden, width)):
            name, blocks = f"model.layers.{layer}.mlp.experts.{kind}_proj", (count, outputs, inputs // 32)
            del tensors[name]
            tensors[f"{name}_blocks"] = torch.from_numpy(
                generator.integers(256, size=(*blocks, 16), dtype=np.uint8)
            )
            tensors[f"{name}_scales"] = torch.full(
                blocks, 120, dtype=torch.uint8
            )  # 2 ** -7, for weights near 0.02
            tensors[f"{name}_bias"] = torch.zeros(count, outputs, dtype=torch.bfloat16)
    _replace_weights(path, tensors)


def _rename_dense_layers(path: Path, num_dense_layers: int) -> None:
    """transformers saves Kimi Linear's dense layers under `block_sparse_moe`; the converter wants `mlp`."""
    from safetensors.torch import load_file

    dense = tuple(f"model.layers.{index}." for index in range(num_dense_layers))
    tensors = {
        name.replace("block_sparse_moe", "mlp") if name.startswith(dense) else name: tensor
        for name, tensor in load_file(path).items()
    }
    _replace_weights(path, tensors)


def _replace_weights(path: Path, tensors: dict[str, Any]) -> None:
    from safetensors.torch import save_file

    changed = path.with_suffix(".changed")  # the tensors still map the old file
    save_file(tensors, changed, metadata={"format": "pt"})
    changed.replace(path)
