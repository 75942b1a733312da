"""A model's files, from a folder or the hub."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sennit.checkpoint import hub
from sennit.checkpoint.config import Config
from sennit.checkpoint.export import ExportConfig, is_export
from sennit.checkpoint.files import read_json
from sennit.checkpoint.quantized import SavedQuantization, list_quantized
from sennit.checkpoint.tensor import TensorSource
from sennit.checkpoint.weights import list_tensors, refuse_other_formats
from sennit.errors import CheckpointError


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: Config
    generation_config: dict[str, Any]

    @classmethod
    def open(cls, model: str | os.PathLike[str], *, config_only: bool = False) -> "Checkpoint":
        """Open a folder or a hub id. With `config_only`, only config.json is downloaded, or a whole export."""
        if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)):
            raise CheckpointError(f"The model is {model!r}; expected a folder or a hub id.")
        folder = Path(os.path.expanduser(name))
        if os.path.isdir(folder):
            if not is_export(folder):
                _check_folder(folder, config_only)
        elif name.lower().endswith(".gguf") or os.path.isfile(folder):
            refuse_other_formats("The model", [name])
            raise CheckpointError(f"{name} is a file; expected a model's folder. Pass the folder it is in.")
        elif isinstance(model, str) and hub.is_hub_id(name):
            folder = hub.fetch(name, config_only=True)
            if not config_only and not is_export(folder):
                _read_config(name, folder)  # refuse a quantized model before downloading its weights
                folder = hub.fetch(name, config_only=False)
        else:
            raise CheckpointError(f"There is no folder {name!r}. Pass a folder or a hub id (owner/name).")
        if is_export(folder):
            export = ExportConfig(folder.absolute())
            return cls(name, folder.absolute(), export, export.search)
        generation_config = read_json(folder / "generation_config.json", optional=True)
        return cls(name, folder.absolute(), _read_config(name, folder), generation_config)

    def files(self) -> list[Path]:
        """Every file that loading reads."""
        names = hub.model_files(self.folder)
        if isinstance(self.config, ExportConfig):  # a graph may name other files for its weights
            found = (path for pattern in ("*.onnx*", "*.data") for path in self.folder.rglob(pattern))
            names = sorted(
                {*names, *(path.relative_to(self.folder).as_posix() for path in found if path.is_file())}
            )
        return [self.folder / name for name in names]

    def identity(self) -> str:
        """Names the files as they are now, without reading them. A copy has another name, and so has an edit."""
        digest = hashlib.sha256()
        for path in filter(Path.is_file, self.files()):
            status = path.stat()
            digest.update(f"{path.name!a} {status.st_ino} {status.st_size} {status.st_ctime_ns}\n".encode())
        return digest.hexdigest()

    def end_token_settings(self) -> dict[str, Any]:
        """Each `eos_token_id`, by the place that it stands in."""
        return {
            "config.json": self.config.raw.get("eos_token_id"),
            "config.json's text_config": self.config.text_config().raw.get("eos_token_id"),
            "generation_config.json": self.generation_config.get("eos_token_id"),
        }

    def tensors(self) -> dict[str, TensorSource]:
        """Every stored tensor by name, not yet in memory. An ONNX graph names its own."""
        if saved := SavedQuantization.of(self.config):
            return list_quantized(self.folder, saved.quantization)
        return {} if isinstance(self.config, ExportConfig) else list_tensors(self.folder)


def _check_folder(folder: Path, config_only: bool) -> None:
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise CheckpointError(f"Can't list {folder}: {error.strerror}. Check its permissions.") from error
    if not config_only or hub.CONFIG_FILE not in names:
        refuse_other_formats(str(folder), names)
    if hub.CONFIG_FILE not in names:
        raise CheckpointError(f"{folder} has no config.json. Pass the folder that save_pretrained wrote.")


def _read_config(name: str, folder: Path) -> Config:
    config = Config(read_json(folder / hub.CONFIG_FILE))
    if SavedQuantization.of(config):
        return config
    for part in (config, config.text_config()):
        if (quantization := part.section("quantization_config")).raw:
            method = quantization.text("quant_method", "quant_algo", default="an unnamed method")
            raise CheckpointError(
                f"{name} is quantized with {method} (its config has a quantization_config); "
                "expected bfloat16, float16 or float32 weights. Use the original model."
            )
    return config
