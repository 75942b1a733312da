"""Stored tensors that hold several declared ones. Each helper checks the shape before it cuts."""

import itertools
import re
from collections.abc import Iterator, Mapping

from sennit.checkpoint import TensorSource
from sennit.errors import CheckpointError

Named = Iterator[tuple[str, TensorSource]]
# Mixtral's names for the matrices of an MLP, which others have adopted.
NUMBERED_PROJECTIONS = {".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}
_LAYER = re.compile(r"model\.layers\.([0-9]{1,9})\.")


def split_rows(
    name: str, source: TensorSource, widths: Mapping[str, int], repeats: int = 1
) -> dict[str, TensorSource]:
    """The parts of a tensor whose rows are runs of these widths, `repeats` times over."""
    period = sum(widths.values())
    if source.shape[:1] != (period * repeats,):
        raise CheckpointError(
            f"weight {name!r} has shape {list(source.shape)}; the config calls for {period * repeats} rows"
        )
    return {
        part: TensorSource.join(
            [source.narrow(row, row + width) for row in range(start, period * repeats, period)]
        )
        for (part, width), start in zip(
            widths.items(), itertools.accumulate(widths.values(), initial=0), strict=False
        )
    }


def split_gated(prefix: str, name: str, source: TensorSource) -> Named:
    """The two halves of a tensor that holds the gate's rows and then the up projection's."""
    half = source.shape[0] // 2 if source.shape else 0
    yield from split_rows(
        name, source, {f"{prefix}gate_proj.weight": half, f"{prefix}up_proj.weight": half}
    ).items()


def split_time_steps(name: str, source: TensorSource, heads: int) -> Named:
    """The last rows of Mamba2's `in_proj`, one for each head, become a tensor that stays in floats."""
    rest = max(source.shape[0] - heads, 0) if source.shape else 0
    yield from split_rows(name, source, {name: rest, name.replace("in_proj", "in_proj.dt"): heads}).items()


def layer_of(name: str) -> int | None:
    match = _LAYER.match(name)
    return int(match[1]) if match else None


def unstack_experts(name: str, source: TensorSource, *, transposed: bool = False) -> Named:
    """A tensor per expert, where one holds them all. Any other tensor passes through.

    transformers' stacks may be `transposed`. Those with `*` in place of an expert's number never are.
    """
    prefix, _, kind = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")
    suffix, num_axes = ("bias", 2) if name.endswith(".bias") else ("weight", 3)
    if prefix.endswith(".experts.*"):
        prefix, transposed = prefix.removesuffix(".*"), False
    elif not prefix.endswith(".experts") or kind not in ("gate_up_proj", "up_proj", "down_proj"):
        yield name, source
        return
    if len(source.shape) != num_axes:
        raise CheckpointError(
            f"weight {name!r} has shape {list(source.shape)}; expected {num_axes} axes, the first for the experts"
        )
    for index in range(source.shape[0]):
        expert = source.select(index).transposed() if transposed else source.select(index)
        if kind == "gate_up_proj":
            yield from split_gated(f"{prefix}.{index}.", name, expert)
        else:
            yield f"{prefix}.{index}.{kind}.{suffix}", expert
