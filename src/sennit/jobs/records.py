"""The output of `sennit batch`: JSON Lines, one record a row."""

import contextlib
import json
import os
import shutil
import time
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sennit.errors import InvalidArgumentError
from sennit.jobs.run import DONE, FAILED, MISSING, changed_output
from sennit.jobs.worker import Outcome

_SYNC_SECONDS = 1.0  # what a power cut can cost; a killed process loses nothing


class RecordFile:
    """Records are appended as rows finish, so that none waits in memory, and put in order at the end."""

    def __init__(
        self, path: Path, make_record: Callable[[Outcome], dict[str, Any]], *, suffix: str = ""
    ) -> None:
        """With a `suffix`, the records lie beside the output at `path`."""
        if path.exists() and not path.is_file():
            raise InvalidArgumentError(f"--out {path} is a folder or a device; expected a file's name")
        self.path = self.rows_path = path.with_name(path.name + suffix)
        self.manifest_path = path.with_name(f"{path.name}.manifest.json")
        self._make_record = make_record
        self._offsets, self._hashes = array("q"), array("q")  # of each row's record
        self._size = 0  # of the file, if nothing else has written to it
        self._synced_at = time.monotonic()

    def has_rows(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def recover(self, num_rows: int) -> bytearray:
        states, end = bytearray(num_rows), 0
        self._offsets, self._hashes = array("q", bytes(8 * num_rows)), array("q", bytes(8 * num_rows))
        with self.path.open("a+b") as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                index, state = _read_record(line)
                if index is None and not line.endswith(b"\n"):
                    file.truncate(end)  # a crash tore it
                    break
                if index is None or not 0 <= index < num_rows or states[index] != MISSING:
                    raise InvalidArgumentError(
                        f"line {number} of {self.path} is not a record of this job, or repeats one; "
                        "delete that line, and run the job again"
                    )
                is_ended = line.endswith(b"\n")
                line += b"" if is_ended else b"\n"
                states[index], self._offsets[index], self._hashes[index] = state, end, hash(line)
                end += len(line)
                if not is_ended:
                    file.write(b"\n")
                    break
        self._size = end
        return states

    def add(self, outcome: Outcome) -> None:
        record = {"row": outcome.row.index, **self._make_record(outcome)}
        # A lone surrogate, as in a bad row's id, has no UTF-8; this gives it the escape that JSON has.
        line = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        with self.path.open("ab") as file:
            if file.tell() != self._size:
                raise changed_output(self.path)
            file.write(line)
            file.flush()
            self._offsets[outcome.row.index], self._hashes[outcome.row.index] = self._size, hash(line)
            self._size += len(line)
            if time.monotonic() > self._synced_at + _SYNC_SECONDS:
                os.fsync(file.fileno())
                self._synced_at = time.monotonic()

    def complete(self, states: bytes) -> None:
        path, offsets = self.path.resolve(), self._offsets
        if any(offsets[index - 1] > offsets[index] for index in range(1, len(offsets))):
            ordered, new_offsets = path.with_name(f".{path.name}.partial"), array("q")
            try:
                with ordered.open("wb") as file:
                    with contextlib.suppress(FileNotFoundError):  # which reading it reports
                        shutil.copymode(path, ordered)
                    for line in self._lines():
                        new_offsets.append(file.tell())
                        file.write(line)
                    file.flush()
                    os.fsync(file.fileno())
                ordered.replace(path)
            finally:
                ordered.unlink(missing_ok=True)
            self._offsets = new_offsets
        for _ in self._lines():  # the last word on whether the file holds every row
            pass

    def read(self) -> Iterator[dict[str, Any]]:
        """Every record, in the input's order."""
        return map(json.loads, self._lines())

    def _lines(self) -> Iterator[bytes]:
        """Each row's line. It raises unless the file holds just the lines that this run found or wrote."""
        if not self.path.is_file():
            raise changed_output(self.path)
        with self.path.open("rb") as file:
            os.fsync(file.fileno())
            for offset, expected in zip(self._offsets, self._hashes, strict=True):
                file.seek(offset)
                if hash(line := file.readline()) != expected:
                    raise changed_output(self.path)
                yield line
            status = os.fstat(file.fileno())
            if status.st_size != self._size or not status.st_nlink:
                raise changed_output(self.path)


def _read_record(line: bytes) -> tuple[int | None, int]:
    try:
        record = json.loads(line)
        index, error = record["row"], record["error"]
        outcome = record["response"] if error is None else error
    except (ValueError, TypeError, KeyError):
        return None, MISSING
    return index if type(index) is int and isinstance(
        outcome, dict
    ) else None, DONE if error is None else FAILED
