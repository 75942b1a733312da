"""The output of `sennit batch`: JSON Lines, one record a row."""

import json
import os
import shutil
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sennit.errors import InvalidArgumentError
from sennit.jobs.run import DONE, FAILED, MISSING
from sennit.jobs.worker import Outcome

_SYNC_SECONDS = 1.0  # what a power cut can cost; a killed process loses nothing


class RecordFile:
    """Records are appended as rows finish, so that none waits in memory, and put in order at the end."""

    def __init__(self, path: Path, make_record: Callable[[Outcome], dict[str, Any]]) -> None:
        if path.exists() and not path.is_file():
            raise InvalidArgumentError(f"--out {path} is a folder or a device; expected a file's name")
        self.path = path
        self.manifest_path = path.with_name(f"{path.name}.manifest.json")
        self._make_record = make_record
        self._offsets = array("q")  # of each row's record
        self._synced_at = time.monotonic()

    def has_rows(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def recover(self, num_rows: int) -> bytearray:
        states, end = bytearray(num_rows), 0
        self._offsets = array("q", bytes(8 * num_rows))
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
                states[index], self._offsets[index] = state, end
                end += len(line)
                if not line.endswith(b"\n"):
                    file.write(b"\n")
                    break
        return states

    def add(self, outcome: Outcome) -> None:
        record = {"row": outcome.row.index, **self._make_record(outcome)}
        # A lone surrogate, as in a bad row's id, has no UTF-8; this gives it the escape that JSON has.
        line = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        with self.path.open("ab") as file:
            self._offsets[outcome.row.index] = file.tell()
            file.write(line)
            file.flush()
            if time.monotonic() > self._synced_at + _SYNC_SECONDS:
                os.fsync(file.fileno())
                self._synced_at = time.monotonic()

    def complete(self) -> None:
        path, offsets = self.path.resolve(), self._offsets
        with path.open("rb") as source:
            os.fsync(source.fileno())
            if all(offsets[index - 1] < offsets[index] for index in range(1, len(offsets))):
                return
            ordered = path.with_name(f".{path.name}.partial")
            try:
                with ordered.open("wb") as file:
                    shutil.copymode(path, ordered)
                    for offset in offsets:
                        source.seek(offset)
                        file.write(source.readline())
                    file.flush()
                    os.fsync(file.fileno())
                ordered.replace(path)
            finally:
                ordered.unlink(missing_ok=True)


def _read_record(line: bytes) -> tuple[int | None, int]:
    try:
        record = json.loads(line)
        index, error = record["row"], record["error"]
    except (ValueError, TypeError, KeyError):
        return None, MISSING
    return index if type(index) is int else None, DONE if error is None else FAILED
