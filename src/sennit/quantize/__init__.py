"""Saving a quantized model, and measuring what quantizing cost it."""

from sennit.quantize.quality import Agreement, measure_agreement, read_sample
from sennit.quantize.save import save_quantized

__all__ = ["Agreement", "measure_agreement", "read_sample", "save_quantized"]
