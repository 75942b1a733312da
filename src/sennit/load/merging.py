"""Merges an adapter into a model's tensors as they are read, a few rows at a time."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from sennit.checkpoint import BFLOAT16, Checkpoint, TensorSource, to_float32
from sennit.checkpoint.adapter import Adapter, Changes, adapter_files
from sennit.checkpoint.export import ExportConfig
from sennit.checkpoint.files import files_identity
from sennit.checkpoint.quantized import SavedQuantization
from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.models.decoder import EMBEDDING, HEAD, Decoder
from sennit.models.encoder import Encoder
from sennit.options import EngineOptions
from sennit.program.formats import Array


def weights_identity(checkpoint: Checkpoint, options: EngineOptions) -> str:
    """Names the model's files and its adapter's, as they are now."""
    adapter = "" if options.adapter is None else files_identity(adapter_files(Path(options.adapter)))
    return checkpoint.identity() + adapter


def require_floats(checkpoint: Checkpoint) -> None:
    """A merged matrix would have to be rounded again, or take several times its file's memory."""
    if isinstance(checkpoint.config, ExportConfig):
        found = "an ONNX export"
    elif saved := SavedQuantization.of(checkpoint.config):
        found = f"quantized to {saved.quantization}"
    elif stored := checkpoint.quantized_type():
        found = f"quantized to {stored}"
    else:
        return
    raise InvalidArgumentError(
        f"an adapter is merged into weights in floats, but the model is {found}; "
        "use the original model, with quantization='int4' or 'int8' to make it small",
        "adapter",
    )


def merge_adapter(
    model: Decoder | Encoder, tensors: Mapping[str, TensorSource], folder: Path, *, widen: bool
) -> dict[str, TensorSource]:
    """The model's canonical tensors with the adapter in them, each in its own type or with `widen` in float32.

    If the adapter changes the embedding or the head, and the two are tied, the model is untied.
    """
    originals = dict(tensors)
    if isinstance(model, Decoder) and model.is_tied and EMBEDDING in tensors:
        model.is_tied = False  # or else it would take a change to the head for one to the embedding
        changes = _canonical(model, folder)
        model.is_tied = not {EMBEDDING, HEAD} & {*changes.bases, *changes.copies, *changes.deltas}
        if not model.is_tied:
            originals[HEAD] = tensors[EMBEDDING]
        if shared := changes.bases.get(EMBEDDING) or changes.bases.get(HEAD):
            changes.bases |= {EMBEDDING: shared, HEAD: shared}
    else:
        changes = _canonical(model, folder)
    merged = dict(originals)
    starts = changes.bases | changes.copies
    if not starts and not changes.deltas:
        raise CheckpointError(f"The adapter {folder} changes nothing that Sennit runs. Leave it out.")
    for name, change in (*starts.items(), *changes.deltas.items()):
        if name not in originals or originals[name].shape != change.shape:
            ours = f"whose shape is {list(originals[name].shape)}" if name in originals else "which it lacks"
            raise CheckpointError(
                f"The adapter {folder} has values of shape {list(change.shape)} for the model's {name!r}, {ours}. "
                "Use the model that it was trained on, with the same vocabulary."
            )
        dtype = np.dtype(np.float32) if widen else originals[name].dtype
        start = starts.get(name, originals[name])
        merged[name] = _merged(name, start, changes.deltas.get(name), changes.lengths.get(name), dtype)
    return merged


def _canonical(model: Decoder | Encoder, folder: Path) -> Changes:
    """A family only cuts, joins and transposes tensors, so it does to a change what it does to the weight."""
    changes = Adapter(folder).changes(model.config.text("model_type", default=""))
    try:
        return Changes(*(model.canonical(getattr(changes, kind.name)) for kind in fields(changes)))
    except CheckpointError as error:
        raise CheckpointError(
            f"The adapter {folder} doesn't fit: {error}. Use the model that it was trained on."
        ) from error


def _merged(
    name: str,
    base: TensorSource,
    delta: TensorSource | None,
    lengths: TensorSource | None,
    dtype: np.dtype[Any],
) -> TensorSource:
    @np.errstate(all="ignore")
    def rows(start: int, stop: int) -> Array:
        values: Array = to_float32(base.read(start, stop))
        if delta is not None:
            values = values + delta.read(start, stop)
        if lengths is not None:
            norms = np.sqrt(np.square(values, dtype=np.float64).sum(axis=1, keepdims=True))
            values *= lengths.read(start, stop) / norms
        if dtype != BFLOAT16:
            values = values.astype(dtype, copy=False)
        if not np.isfinite(values).all():
            raise CheckpointError(
                f"With the adapter, weight {name!r} holds NaN or infinity. Check the adapter and its lora_alpha."
            )
        return _to_bfloat16(values) if dtype == BFLOAT16 else values

    return TensorSource.of_rows(base.shape, dtype, rows)


def _to_bfloat16(values: Array) -> Array:
    """Finite float32s, to the nearest and ties to even."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(BFLOAT16)
