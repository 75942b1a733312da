"""Safetensors that another tool quantized: GPTQ, AWQ, compressed-tensors, ModelOpt, FP8 and MXFP4."""

from sennit.checkpoint.prequantized.decoding import decode
from sennit.checkpoint.prequantized.method import Method

__all__ = ["Method", "decode"]
