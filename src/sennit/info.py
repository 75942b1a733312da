"""What a model would need, from its config alone."""

import os
from typing import Any

from sennit._native import PAGE_TOKENS
from sennit.cache.specs import CacheGroup
from sennit.checkpoint import Checkpoint
from sennit.engine.loader import design
from sennit.engine.options import EngineOptions


def _describe_group(group: CacheGroup, length: int) -> dict[str, Any]:
    grows = group.bytes_for(2 * PAGE_TOKENS) > group.bytes_for(1)
    return {
        "kind": group.spec.kind,
        "layers": group.num_layers,
        "bytes_per_token": group.spec.layer_bytes * group.num_layers // PAGE_TOKENS if grows else 0,
        "bytes_per_sequence": group.bytes_for(length),
    }


def describe(model: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Sizes are in bytes. Those per sequence are for `max_model_len` tokens."""
    config = Checkpoint.open(model, config_only=True).config
    blueprint = design(config, {}, EngineOptions.parse(**options))
    length = blueprint.options.max_model_len or blueprint.model.max_positions
    budget_bytes = blueprint.budget_bytes()
    groups = [_describe_group(group, length) for group in blueprint.layout.groups]
    bytes_per_sequence = sum(group["bytes_per_sequence"] for group in groups)
    return {
        "model_type": config.model_type,
        "dtype": blueprint.weights.precision.weights.name,
        "max_model_len": length,
        "num_parameters": blueprint.weights.num_parameters,
        "weight_bytes": blueprint.weights.num_bytes,
        "cache_budget_bytes": budget_bytes,
        "cache_groups": groups,
        "bytes_per_token": sum(group["bytes_per_token"] for group in groups),
        "bytes_per_sequence": bytes_per_sequence,
        "sequence_length": length,
        "sequences_that_fit": budget_bytes // bytes_per_sequence,
    }
