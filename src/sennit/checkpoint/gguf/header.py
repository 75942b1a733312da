"""The header of one GGUF file: its keys, and where each tensor lies.

Every count is checked against the bytes that are left before anything is allocated for it.
"""

import array
import math
import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sennit.checkpoint.gguf.metadata import Metadata, Strings, Value
from sennit.checkpoint.gguf.storage import TYPES, StoredTensor
from sennit.errors import CheckpointError

_MAGIC = b"GGUF"
_LFS_POINTER = b"version https://git-lfs"  # what a clone without Git LFS has in place of a large file
# Gemma 4's header has 16 MB and 780,000 strings. The largest models have some 2,000 tensors.
_MAX_HEADER_BYTES = 128 << 20
_MAX_STRINGS = 1 << 22
_MAX_ENTRIES = 1 << 16
_MAX_NAME_BYTES = 1 << 10
_MAX_AXES = 4

_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", _FLOAT32: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FIRST_FORK_TYPE = 133


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: dict[str, StoredTensor]


def is_gguf(path: str | os.PathLike[str]) -> bool:
    """Whether a file starts as GGUF does, whatever its name."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:  # an empty file can't be mapped
                return parse_header(path, b"")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return parse_header(path, content)
    except OSError as error:
        raise CheckpointError(f"Can't read {path}: {error.strerror}. Check the path.") from error


def parse_header(path: Path, content: bytes | mmap.mmap) -> Header:
    """`content` is the whole file, of which only the header is touched. The result keeps no part of it."""
    if content[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise CheckpointError(f"{path} is a Git LFS pointer; expected a GGUF file. Run `git lfs pull`.")
    if content[: len(_MAGIC)] != _MAGIC:
        raise CheckpointError(f"{path} doesn't start with 'GGUF'; expected a GGUF file. Download it again.")
    cursor = _Cursor(path, content)
    _check_version(path, cursor.scalar("I", "the version"))
    num_tensors, num_keys = cursor.count("tensors", 24), cursor.count("keys", 13)
    values: dict[str, Value] = {}
    for _ in range(num_keys):
        key = cursor.name("a key")
        if key in values:
            raise cursor.damaged(f"the key {key!r:.100} appears twice")
        values[key] = cursor.value(f"the key {key!r:.100}")
    metadata = Metadata(str(path), values)

    entries: dict[str, tuple[tuple[int, ...], int, int]] = {}
    for _ in range(num_tensors):
        name = cursor.name("a tensor's name")
        if name in entries:
            raise cursor.damaged(f"the tensor {name!r:.100} appears twice")
        entries[name] = cursor.tensor_entry(f"the tensor {name!r:.100}")
    alignment = metadata.integer("general.alignment", 32)
    if alignment.bit_count() != 1:
        raise metadata.refuse("general.alignment", "a power of two")
    data_start = -(-cursor.position // alignment) * alignment
    tensors = {
        name: StoredTensor(path, data_start + offset, shape, TYPES[type_id])
        for name, (shape, type_id, offset) in entries.items()
    }
    _check_places(cursor, tensors, alignment)
    return Header(metadata, tensors)


def _check_version(path: Path, version: int) -> None:
    if version in (2 << 24, 3 << 24):
        raise CheckpointError(f"{path} is a big-endian GGUF file; expected the usual little-endian one.")
    if version not in (2, 3):
        raise CheckpointError(f"{path} has GGUF version {version}; expected 2 or 3. Convert the model again.")


def _check_places(cursor: "_Cursor", tensors: dict[str, StoredTensor], alignment: int) -> None:
    previous, end = "", 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start):
        if tensor.start < end:
            raise cursor.damaged(f"the tensors {previous!r:.100} and {name!r:.100} overlap")
        if tensor.start % alignment:
            raise cursor.damaged(f"the tensor {name!r:.100} doesn't start at a multiple of {alignment} bytes")
        previous, end = name, tensor.start + tensor.num_bytes
        if end > cursor.file_bytes:
            raise CheckpointError(
                f"{cursor.path} is truncated: the tensor {name!r:.100} ends at byte {end:,}, "
                f"and the file has {cursor.file_bytes:,}. Download it again."
            )


class _Cursor:
    """Reads the header's values in turn. `what` names a value in errors."""

    def __init__(self, path: Path, content: bytes | mmap.mmap) -> None:
        self.path = path
        self.position = len(_MAGIC)
        self.file_bytes = len(content)
        self._content = content
        self._num_strings = 0

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is damaged: {cause}. Download it again.")

    def _need(self, num_bytes: int, what: str) -> None:
        if self.position + num_bytes > self.file_bytes:
            raise CheckpointError(
                f"{self.path} is truncated or damaged: there is no room for {what} "
                f"in its {self.file_bytes:,} bytes. Download it again."
            )
        if self.position + num_bytes > _MAX_HEADER_BYTES:
            raise self.damaged(f"with {what}, its header exceeds the limit of {_MAX_HEADER_BYTES >> 20} MiB")

    def _take(self, num_bytes: int, what: str) -> bytes:
        self._need(num_bytes, what)
        self.position += num_bytes
        return self._content[self.position - num_bytes : self.position]

    def scalar(self, code: str, what: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}"), what))[0]

    def count(self, entries: str, least_bytes_each: int) -> int:
        count: int = self.scalar("Q", f"the number of {entries}")
        self._need(count * least_bytes_each, f"{count:,} {entries}")
        if count > _MAX_ENTRIES:
            raise self.damaged(f"it lists {count:,} {entries}, and the limit is {_MAX_ENTRIES:,}")
        return count

    def name(self, what: str) -> str:
        return self._text(what, _MAX_NAME_BYTES)

    def _text(self, what: str, max_bytes: int) -> str:
        length = self.scalar("Q", what)
        self._need(length, f"{what}, of {length:,} bytes,")
        if length > max_bytes:
            raise self.damaged(f"{what} has {length:,} bytes, and the limit is {max_bytes:,}")
        return self._take(length, what).decode(errors="replace")

    def value(self, what: str) -> Value:
        kind = self.scalar("I", what)
        if kind == _STRING:
            return self._text(what, _MAX_HEADER_BYTES // 4)  # a str may take 4 bytes a character
        if kind == _ARRAY:
            return self._array(what)
        if kind not in _SCALARS:
            raise self.damaged(f"{what} has the unknown value type {kind}")
        value: float = self.scalar(_SCALARS[kind], what)
        # The shortest decimal that rounds to it is what the converter was given: 0.6, not 0.60000002.
        return float(str(np.float32(value))) if kind == _FLOAT32 else value

    def _array(self, what: str) -> Value:
        kind, count = self.scalar("I", what), self.scalar("Q", what)
        described = f"the {count:,} values of {what}"
        if kind == _STRING:
            return self._strings(count, described)
        if kind not in _SCALARS:
            raise self.damaged(f"{what} is a list of value type {kind}; expected numbers or strings")
        dtype = np.dtype("<" + _SCALARS[kind].replace("?", "B"))
        return np.frombuffer(self._take(count * dtype.itemsize, described), dtype)

    def _strings(self, count: int, what: str) -> Strings:
        self._need(8 * count, what)
        self._num_strings += count
        if self._num_strings > _MAX_STRINGS:
            raise self.damaged(f"with {what}, it exceeds the limit of {_MAX_STRINGS:,} strings")
        # This loop is most of the time that a header takes, so it checks nothing until it ends.
        content, first, read_length = self._content, self.position, struct.Struct("<Q").unpack_from
        starts, position = array.array("q"), first
        try:
            for _ in range(count):
                starts.append(position)
                position += 8 + read_length(content, position)[0]
        except (struct.error, OverflowError):
            position = self.file_bytes + 1
        return Strings(self._take(position - first, what), np.array(starts, np.int64) - first)

    def tensor_entry(self, what: str) -> tuple[tuple[int, ...], int, int]:
        """The shape, outermost axis first, the type's id and the offset in the data."""
        num_axes = self.scalar("I", what)
        if not 1 <= num_axes <= _MAX_AXES:
            raise self.damaged(f"{what} has {num_axes} axes, and 1 to {_MAX_AXES} are possible")
        *sizes, type_id, offset = struct.unpack(f"<{num_axes}QIQ", self._take(8 * num_axes + 12, what))
        if type_id not in TYPES:
            origin = ", which only ik_llama.cpp writes" if _FIRST_FORK_TYPE <= type_id < 1000 else ""
            raise CheckpointError(
                f"In {self.path}, {what} has the unknown type {type_id}{origin}. "
                "Use another file of the model, such as Q4_K_M."
            )
        kind = TYPES[type_id]
        if not math.prod(sizes):
            raise self.damaged(f"{what} is empty")
        if sizes[0] % kind.block_inputs:
            raise self.damaged(
                f"{what} has rows of {sizes[0]}, but {kind.name} has blocks of {kind.block_inputs}"
            )
        return tuple(sizes[::-1]), type_id, offset
