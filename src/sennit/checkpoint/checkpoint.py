"""From a model's name to the reader for its files."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sennit.checkpoint import hub
from sennit.checkpoint.config import Config
from sennit.checkpoint.files import files_identity
from sennit.checkpoint.folders import ExportReader, SafetensorsReader, SavedReader, list_folder, open_folder
from sennit.checkpoint.reader import Reader, TensorEntry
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
        name, path = _find(model, revision)
        return cls(
            _open_path(
                name, path or hub.fetch(name, revision, config_only=config_only), config_only=config_only
            )
        )

    @classmethod
    def open_headers(
        cls, model: str | os.PathLike[str], scratch: Path, *, revision: str | None = None
    ) -> "Checkpoint":
        """Enough for `config` and `entries`. Of a hub model's weights, only the headers are put in `scratch`."""
        name, path = _find(model, revision)
        path = path or hub.fetch(name, revision, config_only=True, scratch=scratch)
        return cls(_open_path(name, path, config_only=True))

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

    def entries(self) -> dict[str, TensorEntry]:
        """How each tensor is stored, from headers alone. Empty where the config says all that there is to say."""
        match self.reader:
            case SafetensorsReader(method=None) | SavedReader() | ExportReader():
                return {}
            case SafetensorsReader():
                return self.reader.entries(headers_only=True)
        return {name: TensorEntry.of(source) for name, source in self.tensors().items()}

    def quantized_type(self) -> str | None:
        """The commonest type of those that another tool has rounded to, if any. FP8 doesn't count."""
        sizes: Counter[str] = Counter()
        for entry in self.entries().values():
            if entry.is_quantized:
                sizes[entry.type] += entry.num_bytes
        return next((name for name, _ in sizes.most_common(1)), None)

    def identity(self) -> str:
        return files_identity(self.files())


def _find(model: str | os.PathLike[str], revision: str | None) -> tuple[str, Path | None]:
    """The model's name, and its path unless it is on the hub."""
    if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)):
        raise CheckpointError(f"The model is {model!r}; expected a GGUF file, a folder or a hub id.")
    if not os.path.exists(path := os.path.expanduser(name)):
        if isinstance(model, str) and hub.is_on_hub(name):
            return name, None
        raise CheckpointError(
            f"There is no folder or file {name!r}. Pass a GGUF file, a folder or a hub id (owner/name)."
        )
    if revision is not None:
        raise InvalidArgumentError(
            f"revision is {revision!r}, but {name} is on this machine and not on the hub; leave it out",
            "revision",
        )
    return name, Path(path)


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
    from sennit.checkpoint.gguf import GgufReader, is_gguf

    if path.suffix.lower() != ".gguf" and not is_gguf(path):
        raise CheckpointError(f"{name} is a file, but not a GGUF file. Pass the folder it is in.")
    return GgufReader(name, path.absolute())
