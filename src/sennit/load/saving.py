"""Writes the weights that sennit.checkpoint.quantized reads."""

import json
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from sennit.checkpoint import BFLOAT16, TensorSource
from sennit.checkpoint.files import one_line
from sennit.checkpoint.quantized import MANIFEST_FILE, checksum
from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.load.blueprint import Blueprint
from sennit.program.formats import Array, Blocks, DType
from sennit.weights.weights import Progress

# A shard is in memory until it is written. It ends with the tensor that takes it past this size.
SHARD_BYTES = 128 << 20
PARTIAL_PREFIX = ".sennit-partial-"


def write_quantized(blueprint: Blueprint, folder: Path, on_progress: Progress | None = None) -> int:
    """Quantize a prepared model into shards and their manifest. Returns the shards' bytes."""
    weights, tensors = blueprint.weights, blueprint.tensors
    writer = _Writer(folder, has_zeros=weights.precision.quantization is DType.int4)
    done, total = 0, weights.num_parameters
    for name, slices in weights.quantize(tensors):
        writer.add(name, tensors[name], slices)
        done += math.prod(tensors[name].shape)
        if on_progress is not None:
            on_progress(done, total)
    return writer.finish()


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
        write_json(self._folder / MANIFEST_FILE, {"files": self._files, "matrices": self._matrices})
        return sum(entry["bytes"] for entry in self._files.values())

    def _write_shard(self) -> None:
        path = self._folder / f"quantized-{len(self._files) + 1:05}.safetensors"
        try:
            save_file(self._shard, path)
        except SafetensorError as error:
            raise OSError(one_line(error)) from error
        path.chmod(self._folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        self._files[path.name] = {"bytes": path.stat().st_size, "crc32": checksum(path)}
        self._shard = {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


@contextmanager
def staged(out: str | os.PathLike[str]) -> Iterator[Path]:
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
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=parent) as scratch:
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
