"""The readers of models that are folders: safetensors, Sennit's quantized format, and ONNX exports."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sennit.checkpoint.config import Config
from sennit.checkpoint.export import ExportConfig, is_export
from sennit.checkpoint.files import read_json
from sennit.checkpoint.listing import CONFIG_FILE, model_files
from sennit.checkpoint.pooling import with_pooling
from sennit.checkpoint.prequantized import Method, decode
from sennit.checkpoint.quantized import SavedQuantization, list_quantized
from sennit.checkpoint.reader import Reader, TensorEntry
from sennit.checkpoint.tensor import TensorSource
from sennit.checkpoint.weights import list_tensors, refuse_other_formats
from sennit.errors import CheckpointError


@dataclass(frozen=True)
class _FolderReader:
    name: str
    folder: Path
    config: Config
    generation_config: dict[str, Any]

    @property
    def tokenizer_source(self) -> Path:
        return self.folder

    def files(self) -> list[Path]:
        return [self.folder / name for name in model_files(self.folder)]

    def end_token_settings(self) -> dict[str, Any]:
        return {
            "config.json": self.config.raw.get("eos_token_id"),
            "config.json's text_config": self.config.text_config().raw.get("eos_token_id"),
            "generation_config.json": self.generation_config.get("eos_token_id"),
        }


@dataclass(frozen=True)
class SafetensorsReader(_FolderReader):
    """A folder in transformers' format, in floats or as another tool quantized it."""

    method: Method | None

    def tensors(self) -> dict[str, TensorSource]:
        return {name: entry.source for name, entry in self.entries().items()}

    def entries(self, *, headers_only: bool = False) -> dict[str, TensorEntry]:
        return decode(list_tensors(self.folder), self.method, self.config, headers_only=headers_only)


@dataclass(frozen=True)
class SavedReader(_FolderReader):
    """A folder that `sennit quantize` wrote. Its tensors have the names that the layers declare."""

    saved: SavedQuantization

    def tensors(self) -> dict[str, TensorSource]:
        return list_quantized(self.folder, self.saved.quantization)


class ExportReader(_FolderReader):
    """A folder that onnxruntime-genai's builder wrote. The graph names its own tensors."""

    def files(self) -> list[Path]:
        # A graph may name other files for its weights.
        found = (path for pattern in ("*.onnx*", "*.data") for path in self.folder.rglob(pattern))
        return sorted({*super().files(), *filter(Path.is_file, found)}, key=Path.as_posix)

    def tensors(self) -> dict[str, TensorSource]:
        return {}


def open_folder(name: str, folder: Path, *, config_only: bool) -> Reader:
    folder = folder.absolute()
    if is_export(folder):
        export = ExportConfig(folder)
        return ExportReader(name, folder, export, export.search)
    names = list_folder(folder)
    if not config_only or CONFIG_FILE not in names:
        refuse_other_formats(str(folder), names)
    if CONFIG_FILE not in names:
        raise CheckpointError(f"{folder} has no config.json. Pass the folder that save_pretrained wrote.")
    config = Config(with_pooling(read_json(folder / CONFIG_FILE), folder))
    generation_config = read_json(folder / "generation_config.json", optional=True)
    if saved := SavedQuantization.of(config):
        return SavedReader(name, folder, config, generation_config, saved)
    return SafetensorsReader(name, folder, config, generation_config, Method.of(name, folder, config))


def list_folder(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise CheckpointError(f"Can't list {folder}: {error.strerror}. Check its permissions.") from error
