"""The connector that writes each sample's rows to a safetensors file, as vLLM and speculators read them.

The safetensors library serialises only whole tensors. To stream, this writes the rows after a gap, and
fills the gap with the header once their number is known.
"""

import contextlib
import fcntl
import json
import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from sennit import validation as check
from sennit.engine.connectors import NORMED, ArrayConnector, Rows, RowsHeader, RowWriter
from sennit.errors import GenerationError, InvalidArgumentError, SennitError

FORMAT_VERSION = "1"
POOLED_FORMAT_VERSION = "2"  # its states have no axis of tokens, which a reader of version 1 expects
_OWN_KEYS = ("format_version", "layer_ids", "model")
_DTYPES: dict[str, tuple[np.dtype[Any], str]] = {
    "float32": (np.dtype(np.float32), "F32"),
    "float16": (np.dtype(np.float16), "F16"),
    "bfloat16": (np.dtype(ml_dtypes.bfloat16), "BF16"),
}


class StorageError(SennitError, OSError):
    """A file that couldn't be written. `errno` says why."""


class SafetensorsConnector:
    """Writes `hidden_states` [tokens, layers, hidden] and `token_ids` [tokens]. The result is the file's path.

    `name` gives a sample's file stem, by default a unique one. `lock_files` adds the empty `<path>.lock` that
    vLLM's reader opens. `metadata` joins the model's name, the layer ids and the format's version.
    With `pooling`, "last" or "mean", `hidden_states` is [layers, hidden] in float32.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        model: str | os.PathLike[str],
        name: Callable[[RowsHeader], str] | None = None,
        lock_files: bool = False,
        metadata: Mapping[str, str] | None = None,
        *,
        pooling: str | None = None,
    ) -> None:
        check.choice("pooling", pooling, (None, "last", "mean"))
        if not isinstance(model, str | os.PathLike):
            raise check.refuse("model", model, "the model's name")
        if name is not None and not callable(name):
            raise check.refuse("name", name, "a function from a RowsHeader to a file stem")
        metadata = {} if metadata is None else metadata
        if not isinstance(metadata, Mapping) or not all(
            isinstance(key, str) and isinstance(value, str) and key not in _OWN_KEYS
            for key, value in metadata.items()
        ):
            raise check.refuse("metadata", metadata, f"strings by key, apart from {', '.join(_OWN_KEYS)}")
        self._name, self._pooling = name, pooling
        self._lock_files = check.flag("lock_files", lock_files)
        entries = {**metadata, "format_version": FORMAT_VERSION, "model": os.fspath(model)}
        if pooling is not None:
            entries |= {"format_version": POOLED_FORMAT_VERSION, "pooling": pooling}
        self._metadata = {_as_unicode(key): _as_unicode(value) for key, value in entries.items()}
        self.directory = _writable_directory(directory)

    def open(self, header: RowsHeader) -> RowWriter:
        stem = uuid.uuid4().hex if self._name is None else self._name(header)
        if not isinstance(stem, str) or not stem or "/" in stem or "\0" in stem:
            raise check.refuse("the result of name", stem, "a file stem, without a folder")
        path = self.directory / f"{stem}.safetensors"
        return _FileWriter(path, header, self._metadata, self._pooling, lock_file=self._lock_files)


def _as_unicode(text: str) -> str:
    """A path that isn't UTF-8 holds lone surrogates, for which readers refuse the whole file."""
    return text.encode(errors="backslashreplace").decode()


def _writable_directory(directory: str | os.PathLike[str]) -> Path:
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory) or "\0" in str(directory):
        raise check.refuse("directory", directory, "the path of a folder")
    path = Path(directory).absolute()  # a reader in another process may have another working directory
    try:
        path.mkdir(parents=True, exist_ok=True)
        problem = None if os.access(path, os.W_OK | os.X_OK) else "Permission denied"
    except OSError as error:
        problem = error.strerror
    if problem:
        raise InvalidArgumentError(
            f"can't write to {path} ({problem}); expected a writable folder, so choose another", "directory"
        )
    return path


class _FileWriter:
    """Writes `.<name>.partial` and renames it. The name is fixed, so a rerun takes over what a crash left."""

    def __init__(
        self,
        path: Path,
        header: RowsHeader,
        metadata: dict[str, str],
        pooling: str | None,
        *,
        lock_file: bool,
    ) -> None:
        self._pool = None if pooling is None else ArrayConnector(pooling).open(header)
        layers: list[int | str] = [*sorted({layer for layer in header.layers if isinstance(layer, int)})]
        layers += [NORMED] * (NORMED in header.layers)
        self._columns = [header.layers.index(layer) for layer in layers]
        self._metadata = dict(sorted({**metadata, "layer_ids": json.dumps(layers)}.items()))
        self._hidden_size = header.hidden_size
        self._dtype, self._dtype_name = _DTYPES[header.dtype if pooling is None else "float32"]
        self._path, self._partial = path, path.with_name(f".{path.name}.partial")
        self._lock = path.with_name(f"{path.name}.lock") if lock_file else None
        # Room for the header of the most rows, rounded up so that the rows are aligned.
        self._header_bytes = -(-len(self._header(check.MAX_COUNT)) // 8) * 8
        with self._storing():
            self._file = open(self._partial, "r+b", opener=_claim)  # noqa: SIM115
            self._file.seek(8 + self._header_bytes)

    def write(self, rows: Rows) -> None:
        if self._pool is None:
            self._store(rows)
        else:
            self._pool.write(rows)

    def _store(self, rows: Rows) -> None:
        try:
            with np.errstate(over="raise"):
                rounded = rows.astype(self._dtype, copy=False)
        except FloatingPointError:
            raise GenerationError(
                f"a hidden state reaches {np.abs(rows).max():g}, which {self._dtype} can't hold; "
                "load the model with dtype float32 or bfloat16"
            ) from None
        with self._storing():
            self._file.write(rounded.take(self._columns, axis=1).view(np.uint8).data)

    def finish(self, token_ids: list[int]) -> Path:
        file, header_bytes = self._file, self._header_bytes
        if self._pool is not None:
            self._store(self._pool.finish(token_ids)[None])
        with self._storing():
            file.write(np.array(token_ids, "<i8").data)
            file.seek(0)
            file.write(header_bytes.to_bytes(8, "little") + self._header(len(token_ids)).ljust(header_bytes))
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the name without the data
            if self._lock is not None:
                self._lock.touch()
            self._partial.replace(self._path)
            file.close()
        return self._path

    def abort(self) -> None:
        try:
            self._partial.unlink(missing_ok=True)
            if self._lock is not None and not self._path.is_file():
                self._lock.unlink(missing_ok=True)
        finally:
            with contextlib.suppress(OSError):  # closing flushes, which fails again on a full disk
                self._file.close()

    def _header(self, num_rows: int) -> bytes:
        row_shape = [len(self._columns), self._hidden_size]
        shape = [num_rows, *row_shape] if self._pool is None else row_shape
        end = math.prod(shape) * self._dtype.itemsize
        header = {
            "__metadata__": self._metadata,
            "hidden_states": {"dtype": self._dtype_name, "shape": shape, "data_offsets": [0, end]},
            "token_ids": {"dtype": "I64", "shape": [num_rows], "data_offsets": [end, end + 8 * num_rows]},
        }
        return json.dumps(header, separators=(",", ":")).encode()

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = (
                "another writer has it open; give each sample a name of its own"
                if isinstance(error, BlockingIOError)
                else f"{error.strerror}; check the folder and its free space, and try again"
            )
            failure = StorageError(f"can't write {self._path}: {problem}")
            failure.errno = error.errno
            raise failure from error


def _claim(path: str, flags: int) -> int:
    """Open `path` empty, and hold it against other writers until it is closed or the process dies."""
    with contextlib.ExitStack() as on_failure:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        on_failure.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(descriptor), os.stat(path)):  # its last holder has just renamed it
            raise BlockingIOError
        os.ftruncate(descriptor, 0)
        on_failure.pop_all()
    return descriptor
