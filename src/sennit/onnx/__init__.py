"""ONNX decoders, lowered to Sennit's programs."""

import importlib.util

from sennit.errors import CheckpointError

if importlib.util.find_spec("onnx") is None:
    raise CheckpointError("ONNX models need the onnx package; install it with pip install 'sennit[onnx]'")

from sennit.onnx.graph import NodeArg
from sennit.onnx.session import InferenceSession

__all__ = ["InferenceSession", "NodeArg"]
