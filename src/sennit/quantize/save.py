"""Writes the folder that sennit.checkpoint.quantized reads."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from sennit import validation as check
from sennit.checkpoint import BFLOAT16, Checkpoint, TensorSource, listing, read_json
from sennit.checkpoint.export import ExportConfig
from sennit.checkpoint.files import one_line
from sennit.checkpoint.quantized import MANIFEST_FILE, SavedQuantization, checksum
from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.load.loader import prepare
from sennit.options import EngineOptions
from sennit.program.formats import Array, Blocks

# A shard is in memory until it is written. It ends with the tensor that takes it past this size.
SHARD_BYTES = 128 << 20


def save_quantized(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    quantization: str = "int4",
    *,
    threads: int | None = None,
) -> int:
    """Write the model to `out`, a new or empty folder, whole or not at all. Returns the weights' bytes."""
    check.choice("quantization", quantization, ["int8", "int4"])
    options = EngineOptions(quantization=quantization, threads=threads)
    with _staged(out) as folder:
        checkpoint = _open_original(model)
        blueprint = prepare(checkpoint.config, checkpoint.tensors(), options)
        weights, tensors = blueprint.weights, blueprint.tensors
        weights.check_values(tensors, "nothing was saved")

        for name in listing.settings_files(checkpoint.folder):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(checkpoint.folder / name, folder / name)
        section = SavedQuantization(quantization, weights.precision.weights.name).as_section()
        config = folder / listing.CONFIG_FILE
        _write_json(config, read_json(config) | {"quantization_config": section})

        writer = _Writer(folder, has_zeros=quantization == "int4")
        for name, slices in weights.quantize(tensors):
            writer.add(name, tensors[name], slices)
        return writer.finish()


def _open_original(model: str | os.PathLike[str]) -> Checkpoint:
    checkpoint = Checkpoint.open(model)
    saved = SavedQuantization.of(checkpoint.config)
    if saved or isinstance(checkpoint.config, ExportConfig):
        found = f"already quantized to {saved.quantization}" if saved else "an ONNX export"
        raise CheckpointError(
            f"{checkpoint.name} is {found}; expected float weights. Use the original model."
        )
    return checkpoint


class _Writer:
    def __init__(self, folder: Path, *, has_zeros: bool) -> None:
        self._folder, self._has_zeros = folder, has_zeros
        self._files: dict[str, dict[str, int]] = {}
        self._matrices: dict[str, tuple[int, ...]] = {}
        self._shard: dict[str, Array] = {}

    def add(self, name: str, source: TensorSource, slices: list[Blocks]) -> None:
        """Empties `slices`, to free them."""
        if slices:
            self._matrices[name] = source.shape
            self._shard[f"{name}.codes"] = np.concatenate([part.codes for part in slices])
            self._shard[f"{name}.scales"] = np.concatenate([part.scales for part in slices], dtype=np.float16)
            if self._has_zeros:
                self._shard[f"{name}.zeros"] = np.concatenate([part.zeros for part in slices])
            slices.clear()
        else:
            values = np.ascontiguousarray(source.read())
            self._shard[name] = values.view(ml_dtypes.bfloat16) if values.dtype == BFLOAT16 else values
        if sum(array.nbytes for array in self._shard.values()) >= SHARD_BYTES:
            self._write_shard()

    def finish(self) -> int:
        if self._shard:
            self._write_shard()
        _write_json(self._folder / MANIFEST_FILE, {"files": self._files, "matrices": self._matrices})
        return sum(entry["bytes"] for entry in self._files.values())

    def _write_shard(self) -> None:
        path = self._folder / f"quantized-{len(self._files) + 1:05}.safetensors"
        try:
            save_file(self._shard, path)
        except SafetensorError as error:
            raise OSError(one_line(error)) from error
        shutil.copymode(self._folder / listing.CONFIG_FILE, path)  # safetensors ignores the umask
        self._files[path.name] = {"bytes": path.stat().st_size, "crc32": checksum(path)}
        self._shard = {}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


@contextmanager
def _staged(out: str | os.PathLike[str]) -> Iterator[Path]:
    """A folder that becomes `out` if the block succeeds. A rename replaces nothing but an empty folder."""
    target = Path(os.path.realpath(os.path.expanduser(out)))
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InvalidArgumentError(f"{out} exists and isn't an empty folder; choose a new one", "out")
        if target.is_mount() or target == Path.cwd():
            raise InvalidArgumentError(
                f"{out} is a mount point or the current folder, which can't be replaced; name a folder inside it",
                "out",
            )
        parent = next(folder for folder in target.parents if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".sennit-partial-", dir=parent) as scratch:
            (folder := Path(scratch) / "model").mkdir()  # unlike the scratch folder, it has the usual mode
            yield folder
            for path in (*folder.rglob("*"), folder):
                _sync(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(target)
    except OSError as error:
        raise CheckpointError(
            f"Can't write {out}: {error.strerror or error}. Nothing was saved; make room or choose another folder."
        ) from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
