"""From a model's name to the reader for its files."""

import hashlib
import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sennit.checkpoint import hub
from sennit.checkpoint.config import Config
from sennit.checkpoint.folders import list_folder, open_folder
from sennit.checkpoint.reader import Reader
from sennit.checkpoint.tensor import TensorSource
from sennit.checkpoint.variants import gguf_models, has_only_gguf, listed
from sennit.errors import CheckpointError, InvalidArgumentError


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, wherever they came from and whatever their kind. `Reader` describes its members."""

    reader: Reader

    @classmethod
    def open(
        cls, model: str | os.PathLike[str], *, revision: str | None = None, config_only: bool = False
    ) -> "Checkpoint":
        """Open a file, a folder, or a hub id or address. `config_only` downloads no safetensors."""
        if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)):
            raise CheckpointError(f"The model is {model!r}; expected a GGUF file, a folder or a hub id.")
        path = Path(os.path.expanduser(name))
        if os.path.exists(path):
            if revision is not None:
                raise InvalidArgumentError(
                    f"revision is {revision!r}, but {name} is on this machine and not on the hub; leave it out",
                    "revision",
                )
        elif isinstance(model, str) and hub.is_on_hub(name):
            path = hub.fetch(name, revision, config_only=config_only)
        else:
            raise CheckpointError(
                f"There is no folder or file {name!r}. Pass a GGUF file, a folder or a hub id (owner/name)."
            )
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
        raise CheckpointError(
            f"{path} holds {len(models)} GGUF models ({listed(models)}). Pass the path of one."
        )
    return _open_gguf(name, path / models[0])


def _open_gguf(name: str, path: Path) -> Reader:
    gguf = importlib.import_module("sennit.checkpoint.gguf")

    if path.suffix.lower() != ".gguf" and not gguf.is_gguf(path):
        raise CheckpointError(f"{name} is a file, but not a GGUF file. Pass the folder it is in.")
    reader: Reader = gguf.GgufReader(name, path.absolute())
    return reader
