"""What loading needs from a model's files, whatever their kind."""

from pathlib import Path
from typing import Any, Protocol

from sennit.checkpoint.config import Config
from sennit.checkpoint.tensor import TensorSource


class Reader(Protocol):
    """Opening one reads only settings and headers. Names and layouts are transformers', whatever the file's."""

    @property
    def name(self) -> str:
        """The model as the user named it."""

    @property
    def folder(self) -> Path:
        """An absolute path, under which all of `files` lie."""

    @property
    def config(self) -> Config: ...

    @property
    def generation_config(self) -> dict[str, Any]:
        """Sampling defaults, under the names of generation_config.json."""

    @property
    def tokenizer_source(self) -> Any:
        """What `Tokenizer.load` takes."""

    def files(self) -> list[Path]:
        """Every file that loading reads."""

    def end_token_settings(self) -> dict[str, Any]:
        """Each `eos_token_id`, by the place that it stands in."""

    def tensors(self) -> dict[str, TensorSource]:
        """Every stored tensor by name, not yet in memory."""
