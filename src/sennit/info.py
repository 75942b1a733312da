"""What a model would need, from its config alone. An ONNX export's config is its graph."""

import os
from bisect import bisect_right
from typing import Any

from sennit.cache.pool import Budget
from sennit.cache.specs import CacheGroup
from sennit.checkpoint import Checkpoint
from sennit.errors import InvalidArgumentError
from sennit.load.loader import design
from sennit.options import EngineOptions
from sennit.program.limits import PAGE_TOKENS


def _describe_group(group: CacheGroup, length: int, step_tokens: int) -> dict[str, Any]:
    num_bytes = group.bytes_for(length, step_tokens)
    grows = group.bytes_for(length + PAGE_TOKENS, step_tokens) > num_bytes
    return {
        "kind": group.spec.kind,
        "layers": group.num_layers,
        "bytes_per_token": group.spec.layer_bytes * group.num_layers // PAGE_TOKENS if grows else 0,
        "bytes_per_sequence": num_bytes,
    }


def _count_fitting(sizes: list[int], budget: Budget) -> int:
    """How many sequences fit, given one's size in each pool. A pool takes whole slabs."""
    counts = range(1, budget.limit_bytes // sum(sizes) + 1)
    return bisect_right(
        counts, budget.free_bytes, key=lambda count: sum(budget.round_up(count * size) for size in sizes)
    )


def describe(
    model: str | os.PathLike[str], sequence_length: int | None = None, **options: Any
) -> dict[str, Any]:
    """Sizes are in bytes. Those per token and per sequence hold at `sequence_length`, or the full context."""
    config = Checkpoint.open(model, config_only=True).config
    blueprint = design(config, {}, EngineOptions.parse(**options))
    context = blueprint.options.max_model_len or blueprint.model.max_positions
    length = context if sequence_length is None else sequence_length
    if not 1 <= length <= context:
        raise InvalidArgumentError(f"sequence_length is {length}; expected 1 to {context}, the context")
    budget = Budget(blueprint.budget_bytes())
    step_tokens = blueprint.options.max_num_batched_tokens
    groups = [
        _describe_group(group, length, step_tokens) for group in blueprint.layout.required_tracks.values()
    ]
    sizes = [group["bytes_per_sequence"] for group in groups]
    return {
        "model_type": config.model_type,
        "dtype": blueprint.weights.precision.weights.name,
        "quantization": blueprint.weights.quantization,
        "max_model_len": context,
        "num_parameters": blueprint.weights.num_parameters,
        "weight_bytes": blueprint.weights.num_bytes,
        "cache_budget_bytes": budget.limit_bytes,
        "cache_groups": groups,
        "bytes_per_token": sum(group["bytes_per_token"] for group in groups),
        "bytes_per_sequence": sum(sizes),
        "sequence_length": length,
        "sequences_that_fit": _count_fitting(sizes, budget),
    }
