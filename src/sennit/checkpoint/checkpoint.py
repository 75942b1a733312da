"""From a model's name to the reader for its files."""

import hashlib
import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sennit.checkpoint import hub
from sennit.checkpoint.config import Config
from sennit.checkpoint.export import is_export
from sennit.checkpoint.folders import list_folder, open_folder
from sennit.checkpoint.reader import Reader
from sennit.checkpoint.tensor import TensorSource
from sennit.checkpoint.variants import gguf_models, has_only_gguf
from sennit.errors import CheckpointError


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, wherever they came from and whatever their kind. `Reader` describes its members."""

    reader: Reader

    @classmethod
    def open(cls, model: str | os.PathLike[str], *, config_only: bool = False) -> "Checkpoint":
        """Open a file, a folder or a hub id. With `config_only`, only config.json is downloaded, or a whole export."""
        if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)):
            raise CheckpointError(f"The model is {model!r}; expected a GGUF file, a folder or a hub id.")
        path = Path(os.path.expanduser(name))
        if not os.path.exists(path):
            if not isinstance(model, str) or not hub.is_hub_id(name) or name.lower().endswith(".gguf"):
                raise CheckpointError(
                    f"There is no folder or file {name!r}. Pass a GGUF file, a folder or a hub id (owner/name)."
                )
            path = hub.fetch(name, config_only=True)
            if not config_only and not is_export(path):
                open_folder(name, path, config_only=True)  # refuse a model before downloading its weights
                path = hub.fetch(name, config_only=False)
        return cls(_open_path(name, path, config_only=config_only))

    @property
    def name(self) -> str:
        return self.reader.name

    @property
    def folder(self) -> Path:
        return self.reader.folder

    @property
    def config(self) -> Config:
        return self.reader.config

    @property
    def generation_config(self) -> dict[str, Any]:
        return self.reader.generation_config

    @property
    def tokenizer_source(self) -> Any:
        return self.reader.tokenizer_source

    def files(self) -> list[Path]:
        return self.reader.files()

    def end_token_settings(self) -> dict[str, Any]:
        return self.reader.end_token_settings()

    def tensors(self) -> dict[str, TensorSource]:
        return self.reader.tensors()

    def identity(self) -> str:
        """Names the files as they are now, without reading them. A copy has another name, and so has an edit."""
        digest = hashlib.sha256()
        for path in filter(Path.is_file, self.files()):
            status = path.stat()
            digest.update(f"{path.name!a} {status.st_ino} {status.st_size} {status.st_ctime_ns}\n".encode())
        return digest.hexdigest()


def _open_path(name: str, path: Path, *, config_only: bool) -> Reader:
    if not os.path.isdir(path):
        return _open_gguf(name, path)
    if not has_only_gguf(names := list_folder(path)):
        return open_folder(name, path, config_only=config_only)
    # With no model among them, the reader can say what the first file is.
    models = gguf_models(names) or sorted(name for name in names if name.lower().endswith(".gguf"))[:1]
    if len(models) > 1:
        listed = ", ".join(models[:8]) + ", ..." * (len(models) > 8)
        raise CheckpointError(f"{path} holds {len(models)} GGUF models ({listed}). Pass the path of one.")
    return _open_gguf(name, path / models[0])


def _open_gguf(name: str, path: Path) -> Reader:
    gguf = importlib.import_module("sennit.checkpoint.gguf")

    if path.suffix.lower() != ".gguf" and not gguf.is_gguf(path):
        raise CheckpointError(f"{name} is a file, but not a GGUF file. Pass the folder it is in.")
    reader: Reader = gguf.GgufReader(name, path.absolute())
    return reader
