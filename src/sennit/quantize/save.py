"""Saves a model in Sennit's quantized format."""

import os
import shutil
import tempfile
from pathlib import Path

from sennit import validation as check
from sennit.checkpoint import Checkpoint, listing, read_json
from sennit.checkpoint.folders import ExportReader, SafetensorsReader, SavedReader
from sennit.checkpoint.quantized import SavedQuantization
from sennit.errors import CheckpointError
from sennit.load.loader import prepare
from sennit.load.progress import show_progress
from sennit.load.saving import staged, write_json, write_quantized
from sennit.options import EngineOptions


def save_quantized(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    quantization: str = "int4",
    *,
    threads: int | None = None,
    revision: str | None = None,
) -> int:
    """Write the model to `out`, a new or empty folder, whole or not at all. Returns the weights' bytes."""
    check.choice("quantization", quantization, ["int8", "int4"])
    options = EngineOptions(quantization=quantization, threads=threads, revision=revision)
    with staged(out) as folder:
        checkpoint = open_original(model, revision)
        blueprint = prepare(checkpoint.config, checkpoint.tensors(), options)
        blueprint.weights.check_values(blueprint.tensors, "nothing was saved")

        for name in listing.settings_files(checkpoint.folder):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(checkpoint.folder / name, folder / name)
        section = SavedQuantization(quantization, blueprint.weights.precision.weights.name).as_section()
        config = folder / listing.CONFIG_FILE
        write_json(config, read_json(config) | {"quantization_config": section})
        with show_progress("Quantizing") as on_progress:
            return write_quantized(blueprint, folder, on_progress)


def open_original(model: str | os.PathLike[str], revision: str | None) -> Checkpoint:
    """A model that can be saved: safetensors in floats, FP8 included. Others are refused before they are downloaded."""
    with tempfile.TemporaryDirectory(prefix="sennit-headers-") as scratch:
        _check_original(Checkpoint.open_headers(model, Path(scratch), revision=revision))
    return Checkpoint.open(model, revision=revision)


def _check_original(checkpoint: Checkpoint) -> None:
    reader = checkpoint.reader
    if (
        stored := reader.saved.quantization
        if isinstance(reader, SavedReader)
        else checkpoint.quantized_type()
    ):
        found = f"already quantized to {stored}; expected float weights. Run it as it is, or use the original model"
    elif isinstance(reader, ExportReader):
        found = "an ONNX export; expected float weights. Use the original model"
    elif not isinstance(reader, SafetensorsReader):
        found = "a GGUF file; expected safetensors. Run it with --quantization, or use the original model"
    else:
        return
    raise CheckpointError(f"{checkpoint.name} is {found}.")
