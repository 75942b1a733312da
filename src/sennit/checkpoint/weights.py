"""The safetensors files of a model, single or sharded."""

import json
import os
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from sennit.checkpoint.files import is_inside, one_line, read_json
from sennit.checkpoint.tensor import TensorSource
from sennit.errors import CheckpointError
from sennit.program.formats import BFLOAT16

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

# Floats of 8 bits, as their bits alone.
E4M3, E5M2, E8M0 = (np.dtype([(name, np.uint8)]) for name in ("e4m3", "e5m2", "e8m0"))

DTYPES: dict[str, np.dtype[Any]] = {
    "F8_E4M3": E4M3,
    "F8_E5M2": E5M2,
    "F8_E8M0": E8M0,
    "BF16": BFLOAT16,
    "BOOL": np.dtype(np.bool_),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def type_name(dtype: np.dtype[Any]) -> str:
    """As safetensors and GGUF spell it."""
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype))


def refuse_other_formats(model: str, names: Collection[str]) -> None:
    """Raise if the files called `names` hold weights only in a format that Sennit doesn't read."""
    if SINGLE_FILE in names or INDEX_FILE in names:
        return
    if any(name.endswith(".safetensors") for name in names):
        return
    for name in sorted(names):
        if name.endswith((".bin", ".pt", ".pth", ".ckpt", ".pkl")):
            raise CheckpointError(
                f"{model} has only pickle weights ({name}), which can run code and are never loaded. "
                "Convert them to safetensors, for example with save_pretrained."
            )


def read_index(folder: Path) -> dict[str, str]:
    """Each tensor's shard, as a path that is known to stay inside the folder."""
    path = folder / INDEX_FILE
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(s, str) for s in shards.values()):
        raise CheckpointError(f"{path} has no weight_map from tensor names to files. Download it again.")
    for shard in set(shards.values()):
        if not is_inside(shard):
            raise CheckpointError(f"{path} names {shard!r}; expected a path inside the model's folder.")
        if PurePosixPath(shard).suffix != ".safetensors":
            raise CheckpointError(f"{path} names {shard!r}; expected a .safetensors file.")
    return shards


def list_tensors(folder: Path) -> dict[str, TensorSource]:
    if (folder / SINGLE_FILE).exists():
        return list_file(folder / SINGLE_FILE)
    if not (folder / INDEX_FILE).exists():
        raise CheckpointError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Download the weights.")
    index = read_index(folder)
    tensors: dict[str, TensorSource] = {}
    found_in: dict[str, str] = {}
    for shard in sorted(set(index.values())):
        for name, tensor in list_file(folder / shard).items():
            if name in tensors:
                raise CheckpointError(
                    f"The tensor {name} is in both {found_in[name]} and {shard}; expected one copy. "
                    "Save or download the model again."
                )
            tensors[name], found_in[name] = tensor, shard
    for name in sorted(index.keys() | found_in.keys()):
        if index.get(name) != found_in.get(name):
            raise CheckpointError(
                f"The tensor {name} is in {found_in.get(name, 'no shard')}, but {folder / INDEX_FILE} "
                f"puts it in {index.get(name, 'no shard')}. Save or download the model again."
            )
    return tensors


def list_file(path: Path) -> dict[str, TensorSource]:
    if not path.is_file():
        raise CheckpointError(f"The weights file {path} is missing. Download it again.")
    try:
        # safetensors checks shapes, types and byte ranges against each other and the file's length.
        with safe_open(path, framework="numpy", backend="pread"), path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
    except (SafetensorError, OSError, ValueError) as error:
        raise CheckpointError(
            f"{path} is truncated or is not a safetensors file ({one_line(error)}). Download it again."
        ) from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if (dtype := DTYPES.get(entry["dtype"])) is None:
            raise CheckpointError(
                f"The tensor {name} in {path} is {entry['dtype']}; a type that Sennit doesn't read. "
                "Use the original model."
            )
        fetch = partial(read_elements, path.absolute(), 8 + header_bytes + entry["data_offsets"][0], dtype)
        tensors[name] = TensorSource(tuple(entry["shape"]), dtype, fetch)
    return tensors


def read_elements(path: Path, base: int, dtype: np.dtype[Any], first: int, count: int) -> NDArray[Any]:
    """Read just these elements. safetensors would map the file, or read the whole tensor for a slice."""
    data = np.empty(count * dtype.itemsize, np.uint8)
    position, done = base + first * dtype.itemsize, 0
    try:
        with path.open("rb", buffering=0) as file:
            while done < data.size:
                if not (num_read := os.preadv(file.fileno(), [data[done:].data], position + done)):
                    raise CheckpointError(f"{path} was truncated while it was being read. Load it again.")
                done += num_read
    except OSError as error:
        raise CheckpointError(f"Can't read {path}: {error.strerror}. Load it again.") from error
    if sys.byteorder == "big":
        data.view(f"u{dtype.itemsize}").byteswap(inplace=True)
    return data.view(dtype)
