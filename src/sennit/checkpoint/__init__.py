"""Finding and reading a model's config and weights."""

from sennit.checkpoint.checkpoint import Checkpoint
from sennit.checkpoint.config import Config
from sennit.checkpoint.files import read_json, read_text
from sennit.checkpoint.tensor import TensorSource, to_float32
from sennit.program.formats import BFLOAT16

__all__ = ["BFLOAT16", "Checkpoint", "Config", "TensorSource", "read_json", "read_text", "to_float32"]
