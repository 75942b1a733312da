"""Finding and reading a model's config and weights."""

from sennit.checkpoint.checkpoint import Checkpoint
from sennit.checkpoint.config import Config
from sennit.checkpoint.files import read_json, read_text
from sennit.checkpoint.tensor import TensorSource

__all__ = ["Checkpoint", "Config", "TensorSource", "read_json", "read_text"]
