"""`sennit info`"""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from sennit.cli.options import Json, MemoryFlags


def info(
    memory: MemoryFlags,
    model: Annotated[
        str | None,
        typer.Argument(
            help="A GGUF file, a folder or a hub id. Only its config and headers are read, unless it is an ONNX export, which is downloaded whole."
        ),
    ] = None,
    sequence_length: Annotated[
        int | None, typer.Option(help="Size the cache for sequences this long. By default, the context.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what this machine offers, and what a model needs."""
    from sennit import machine

    facts: dict[str, Any] = {
        "isa": machine.isa(),
        "available_isas": machine.available_isas(),
        "threads": machine.default_threads(),
    }
    rows = [
        ("Instruction set", f"{facts['isa']} (available: {', '.join(facts['available_isas'])})"),
        ("Threads", str(facts["threads"])),
    ]
    if model is not None:
        from sennit.info import describe

        facts |= {"model": model, **describe(model, sequence_length, **memory.options())}
        rows += _model_rows(facts)
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        for label, value in rows:
            print(f"{label:<18}{value}")


def _model_rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from sennit.program.formats import GGML_TYPES

    yield "Model", f"{facts['model']} ({facts['model_type']})"
    yield "Parameters", f"{facts['num_parameters']:,}"
    is_mixed = sum(stored["type"] in GGML_TYPES for stored in facts["stored_types"]) > 1
    form = facts["quantization"] or facts["dtype"]
    yield "Weights", f"{format_size(facts['weight_bytes'])}{', mostly' * is_mixed} in {form}"
    for stored in facts["stored_types"]:
        sizes = f"{format_size(stored['file_bytes'])} in the file, {format_size(stored['memory_bytes'])} in memory"
        yield (
            "Stored type",
            f"{stored['type']}: {sizes} ({stored['memory_bytes'] / stored['file_bytes'] - 1:+.0%})",
        )
    yield "Context", f"{facts['max_model_len']:,} tokens"
    if not facts["cache_groups"]:  # an encoder
        return
    yield "Cache budget", format_size(facts["cache_budget_bytes"])
    for group in facts["cache_groups"]:
        layers = f"{group['layers']} layer{'s' * (group['layers'] > 1)}"
        if group["sharing_layers"]:
            layers += f", shared with {group['sharing_layers']} more"
        yield "Cache group", f"{group['kind']}, {layers}: {_cache_sizes(group)}"
    if len(facts["cache_groups"]) > 1:
        yield "All groups", _cache_sizes(facts)
    yield "Sequences", f"{facts['sequences_that_fit']:,} of {facts['sequence_length']:,} tokens fit"


def _cache_sizes(facts: dict[str, Any]) -> str:
    per_token = f"{format_size(facts['bytes_per_token'])} a token, " if facts["bytes_per_token"] else ""
    return f"{per_token}{format_size(facts['bytes_per_sequence'])} a sequence"


def format_size(num_bytes: int) -> str:
    for unit, unit_bytes in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if num_bytes >= unit_bytes:
            return f"{num_bytes / unit_bytes:.1f} {unit}"
    return f"{num_bytes} B"
