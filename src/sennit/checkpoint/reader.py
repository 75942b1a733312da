"""What loading needs from a model's files, whatever their kind."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from sennit.checkpoint.config import Config
from sennit.checkpoint.tensor import QuantizedSource, TensorSource
from sennit.checkpoint.weights import type_name
from sennit.program.formats import GGML_TYPES


@dataclass(frozen=True)
class TensorEntry:
    """A tensor, and how its file holds it."""

    source: TensorSource
    type: str
    num_bytes: int
    is_quantized: bool = False  # in 8-bit integers or fewer bits, and so never to be rounded again

    @classmethod
    def of(cls, source: TensorSource) -> Self:
        """One that is handed on as it is stored."""
        if isinstance(source, QuantizedSource) and (kind := GGML_TYPES.get(source.encoding.name)):
            num_bytes = math.prod(source.shape) // kind.block_inputs * kind.block_bytes
            return cls(source, source.encoding.name, num_bytes, is_quantized=True)
        return cls(source, type_name(source.dtype), math.prod(source.shape) * source.dtype.itemsize)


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
