"""What a model would need, from its config and headers alone. An ONNX export's config is its graph."""

import math
import os
import tempfile
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sennit.cache.pool import Budget
from sennit.cache.specs import CacheGroup
from sennit.checkpoint import Checkpoint
from sennit.checkpoint.gguf import Metadata
from sennit.checkpoint.reader import TensorEntry
from sennit.errors import InvalidArgumentError
from sennit.load.blueprint import Blueprint
from sennit.load.loader import design
from sennit.load.opening import refuse_rounding_again
from sennit.options import EngineOptions
from sennit.program.limits import PAGE_TOKENS
from sennit.text import Tokenizer

_FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


def _describe_group(group: CacheGroup, length: int, step_tokens: int) -> dict[str, Any]:
    num_bytes = group.bytes_for(length, step_tokens)
    grows = group.bytes_for(length + PAGE_TOKENS, step_tokens) > num_bytes
    return {
        "kind": group.spec.kind,
        "layers": group.num_layers,
        "sharing_layers": group.num_sharing_layers,
        "bytes_per_token": group.spec.layer_bytes * group.num_layers // PAGE_TOKENS if grows else 0,
        "bytes_per_sequence": num_bytes,
    }


def _describe_types(entries: Mapping[str, TensorEntry], blueprint: Blueprint) -> list[dict[str, Any]]:
    """Each type of the file's, largest first. Tensors that generation doesn't use are left out."""
    weights, totals = blueprint.weights, defaultdict[str, Counter[str]](Counter)
    held_bytes = {name: size / count for name, (count, size) in weights.encodings().items()} | _FLOAT_BYTES
    for stored_name, entry in entries.items():
        total = totals[entry.type]
        for name, source in blueprint.model.canonical({stored_name: entry.source}).items():
            count = math.prod(source.shape)
            held = weights.block_encoding(name) or weights.float_encoding([name])
            is_matrix = len(source.shape) == 2 and held.name in held_bytes
            total["num_parameters"] += count
            total["file_bytes"] += entry.num_bytes * count // math.prod(entry.source.shape)
            total["memory_bytes"] += round(count * held_bytes[held.name if is_matrix else "float32"])
    ranked = sorted(totals.items(), key=lambda item: -item[1]["file_bytes"])
    return [{"type": name, **total} for name, total in ranked if total]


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
    parsed = EngineOptions.parse(**options | {"adapter": None})  # merging needs the tensors
    with tempfile.TemporaryDirectory(prefix="sennit-headers-") as scratch:
        checkpoint = Checkpoint.open_headers(model, Path(scratch), revision=parsed.revision)
        refuse_rounding_again(checkpoint, parsed)
        if isinstance(checkpoint.tokenizer_source, Metadata):  # it is in the header, and may be refused
            Tokenizer.load(checkpoint.tokenizer_source)
        config, entries = checkpoint.config, checkpoint.entries()
        if config.text_config().flag("tie_word_embeddings", default=False):
            entries.pop("lm_head.weight", None)  # a copy, which loading would read to compare
        blueprint = design(config, {name: entry.source for name, entry in entries.items()}, parsed)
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
        "stored_types": _describe_types(entries, blueprint),
        "cache_budget_bytes": budget.limit_bytes,
        "cache_groups": groups,
        "bytes_per_token": sum(group["bytes_per_token"] for group in groups),
        "bytes_per_sequence": sum(sizes),
        "sequence_length": length,
        "sequences_that_fit": _count_fitting(sizes, budget) if sizes else None,
    }
