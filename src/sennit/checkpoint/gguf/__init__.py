"""Reading GGUF files: the container, and what llama.cpp's converter did to a model's config and tensors."""

from sennit.checkpoint.gguf.header import is_gguf
from sennit.checkpoint.gguf.metadata import Metadata
from sennit.checkpoint.gguf.reader import GgufReader

__all__ = ["GgufReader", "Metadata", "is_gguf"]
