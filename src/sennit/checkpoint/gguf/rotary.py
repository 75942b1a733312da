"""A GGUF file's rotary settings, as transformers' `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any

from sennit.checkpoint.gguf.metadata import Metadata
from sennit.checkpoint.gguf.storage import StoredTensor
from sennit.checkpoint.tensor import to_float32
from sennit.errors import CheckpointError

# Tensors that hold a divisor for each frequency, and the settings that they become.
ROTARY_TENSORS = {
    "rope_freqs.weight": "frequency_divisors",
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}


def read_rotary(keys: Metadata, tensors: Mapping[str, StoredTensor], head_dim: int) -> dict[str, Any]:
    width = keys.integer("rope.dimension_count", head_dim)
    # Text has the same position on every axis, so the sections of a multimodal rotary don't matter.
    keys.skip("rope.dimension_sections", "rope.section_order", "rope.scaling.finetuned")
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", 10_000.0)}
    if width != head_dim:
        fraction = width / head_dim  # the family multiplies and rounds down
        is_exact = int(head_dim * fraction) == width
        rope["partial_rotary_factor"] = fraction if is_exact else math.nextafter(fraction, math.inf)
    for name, setting in ROTARY_TENSORS.items():
        if name in tensors:
            if tensors[name].shape != (width // 2,):
                raise CheckpointError(
                    f"In {keys.name}, {name} has shape {list(tensors[name].shape)}; expected [{width // 2}]."
                )
            rope[setting] = to_float32(tensors[name].source().read()).tolist()

    keys.require("rope.scaling.type", "none", "linear", "yarn", "longrope")
    kind = keys.text("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0)) or 1.0
    if factor < 0:
        raise keys.refuse("rope.scaling.factor", "a positive number")
    original = keys.integer("rope.scaling.original_context_length", keys.integer("context_length"))
    if "long_factor" in rope or kind == "longrope":
        keys.require("rope.scaling.factor", 0, 1)
        return rope | {
            "rope_type": "longrope",
            "original_max_position_embeddings": original,
            "attention_factor": keys.number("rope.scaling.attn_factor", None),
        }
    if kind == "yarn":
        return rope | _yarn(keys, factor) | {"original_max_position_embeddings": original}
    keys.require("rope.scaling.attn_factor", 1)
    return rope | ({"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else {})


def with_log_multiplier(keys: Metadata, rope: dict[str, Any], *, unit: float) -> dict[str, Any]:
    """The key is `unit` times `mscale_all_dim`. No file has `mscale`, which published models set to the same."""
    weight = keys.number("rope.scaling.yarn_log_multiplier", 0) / unit
    if not weight or rope["rope_type"] != "yarn":
        return rope
    keys.require("rope.scaling.yarn_attn_factor", 1)
    keys.require("rope.scaling.attn_factor", 1)
    return rope | {"attention_factor": 1.0, "mscale": weight, "mscale_all_dim": weight}


def _yarn(keys: Metadata, factor: float) -> dict[str, Any]:
    keys.require("rope.scaling.yarn_ext_factor", 1, -1)
    usual = 1 + 0.1 * math.log(max(factor, 1))
    # The converter writes two settings to one key: `attention_factor`, which replaces the usual factor and is
    # at least 1, and `attn_factor`, which multiplies it and is there to lower it.
    given = keys.number("rope.scaling.yarn_attn_factor", usual)
    magnitude = given if given >= 1 else given * usual
    return {
        "rope_type": "yarn",
        "factor": factor,
        "attention_factor": magnitude * keys.number("rope.scaling.attn_factor", 1),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": keys.flag("rope.scaling.yarn_truncate", default=True),
    }
