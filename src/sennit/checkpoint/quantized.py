"""A folder that `sennit quantize` wrote. docs/quantization.md specifies the format."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from sennit import system
from sennit.checkpoint.config import Config
from sennit.checkpoint.files import is_inside, read_json
from sennit.checkpoint.tensor import QuantizedSource, TensorSource
from sennit.checkpoint.weights import list_file
from sennit.errors import CheckpointError
from sennit.program.formats import Blocks, DType, Encoding

METHOD = "sennit"
FORMAT_VERSION = 1
# Not transformers' names: it skips a method that it doesn't know, and would start from random weights.
MANIFEST_FILE = "quantized.json"

_BLOCK_INPUTS = 32  # of the format, whatever the kernels come to prefer
_INT8_ZERO = 128
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class SavedQuantization:
    """What the config says of the weights."""

    quantization: str
    dtype: str  # of the original's matrices

    @classmethod
    def of(cls, config: Config) -> Self | None:
        section = config.section("quantization_config")
        if section.text("quant_method", default=None) != METHOD:
            return None
        if (version := section.integer("format_version")) > FORMAT_VERSION:
            raise CheckpointError(
                f"The model is saved in quantized format version {version}, and this Sennit reads up to "
                f"{FORMAT_VERSION}. Upgrade Sennit, or quantize the original again."
            )
        saved = cls(section.text("quantization"), section.text("dtype"))
        if saved.quantization not in ("int8", "int4") or saved.dtype not in (
            "bfloat16",
            "float16",
            "float32",
        ):
            raise CheckpointError(
                f"The config's quantization_config has {saved.quantization!r} from {saved.dtype!r}; "
                "expected int8 or int4 from bfloat16, float16 or float32. Correct config.json."
            )
        return saved

    def as_section(self) -> dict[str, Any]:
        return {"quant_method": METHOD, "format_version": FORMAT_VERSION, **vars(self)}


def _read_blocks(
    codes: TensorSource, scales: TensorSource, zeros: TensorSource | None, start: int, stop: int
) -> Blocks:
    """Only int4 stores its zeros."""
    wide_scales = scales.read(start, stop).astype(np.float32)
    zero_rows = zeros.read(start, stop) if zeros else np.full(wide_scales.shape, _INT8_ZERO, np.uint8)
    return Blocks(codes.read(start, stop), wide_scales, zero_rows)


def checksum(path: Path) -> int:
    """CRC-32: it guards against accidents, and is quick enough for every load."""
    value = 0
    with path.open("rb") as file:
        while data := file.read(_READ_BYTES):
            value = zlib.crc32(data, value)
    return value


def shard_names(folder: Path) -> list[str]:
    return list(_read_manifest(folder)[0])


def list_quantized(folder: Path, quantization: str) -> dict[str, TensorSource]:
    """Every tensor, under the name that its layer declares. All files are read through, to check them."""
    files, matrices = _read_manifest(folder)
    with ThreadPoolExecutor(system.default_threads()) as executor:
        shards = list(executor.map(partial(_open_shard, folder), files, files.values()))
    tensors = {name: source for shard in shards for name, source in shard.items()}

    def take(name: str, dtype: type, *shape: int) -> TensorSource:
        if (source := tensors.pop(name, None)) is None:
            raise _damaged(folder, f"the tensor {name} is missing")
        if source.dtype != np.dtype(dtype) or source.shape != shape:
            found, expected = f"{source.dtype} {list(source.shape)}", f"{dtype.__name__} {list(shape)}"
            raise _damaged(folder, f"the tensor {name} is {found}; expected {expected} for {quantization}")
        return source

    is_int4 = quantization == "int4"
    for name, (rows, inputs) in matrices.items():
        blocks = -(-inputs // _BLOCK_INPUTS)
        read_blocks = partial(
            _read_blocks,
            take(f"{name}.codes", np.uint8, rows, blocks * _BLOCK_INPUTS // (2 if is_int4 else 1)),
            take(f"{name}.scales", np.float16, rows, blocks),
            take(f"{name}.zeros", np.uint8, rows, blocks) if is_int4 else None,
        )
        tensors[name] = QuantizedSource.of_blocks((rows, inputs), Encoding(DType[quantization]), read_blocks)
    return tensors


def _damaged(folder: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{folder} is damaged: {reason}. Copy it again, or quantize the original again.")


def _read_manifest(folder: Path) -> tuple[dict[str, dict[str, int]], dict[str, list[int]]]:
    if not (folder / MANIFEST_FILE).exists():
        raise _damaged(folder, f"{MANIFEST_FILE} is missing")

    def is_file_entry(name: str, entry: Any) -> bool:
        is_shard = is_inside(name) and name.endswith(".safetensors")
        return is_shard and isinstance(entry, dict) and entry.keys() >= {"bytes", "crc32"}

    def is_shape(shape: Any) -> bool:
        return isinstance(shape, list) and len(shape) == 2 and all(type(n) is int and n > 0 for n in shape)

    match read_json(folder / MANIFEST_FILE):
        case {"files": dict(files), "matrices": dict(matrices)} if all(
            map(is_file_entry, files, files.values())
        ) and all(map(is_shape, matrices.values())):
            return files, matrices
    raise _damaged(folder, f"{MANIFEST_FILE} doesn't list its files and matrices")


def _open_shard(folder: Path, name: str, entry: dict[str, int]) -> dict[str, TensorSource]:
    path = folder / name
    if not path.is_file():
        raise _damaged(folder, f"{name} is missing")
    try:
        if (size := path.stat().st_size) != entry["bytes"]:
            raise _damaged(folder, f"{name} has {size} bytes; expected {entry['bytes']!r}")
        if checksum(path) != entry["crc32"]:
            raise _damaged(folder, f"{name} doesn't match its checksum")
    except OSError as error:
        raise CheckpointError(f"Can't read {path}: {error.strerror}. Check its permissions.") from error
    return list_file(path)
