"""The output of `sennit batch` as CSV or Parquet: the input's columns, and then the reply's."""

import base64
import csv
import filecmp
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sennit.errors import InvalidArgumentError
from sennit.jobs.entries import Cell, Entry, unique_names
from sennit.jobs.extras import need_extra
from sennit.jobs.readers import Input
from sennit.jobs.records import RecordFile
from sennit.jobs.shapes import is_missing
from sennit.jobs.worker import Outcome

_TEXT_PARTS = ("reply", "reasoning", "tool_calls", "finish_reason")
_PARTS = (*_TEXT_PARTS, "embedding")
# What a spreadsheet would run. Some trim a cell first, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r]|[\s\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")


def is_reply_table(path: Path) -> bool:
    """By its name, unless it is a job's JSON Lines, which the first release wrote under any name."""
    if path.suffix.lower() not in (".csv", ".tsv", ".parquet"):
        return False
    if not path.is_file():
        return True
    with path.open("rb") as file:
        return file.read(7) != b'{"row":'


class ReplyTable:
    """A table can't be appended to out of order, so rows go to a file of records, from which it is made."""

    def __init__(self, path: Path, source: Input, records: RecordFile) -> None:
        self._is_parquet = path.suffix.lower() == ".parquet"
        if self._is_parquet:
            need_extra("arrow", f"writing {path}", "pyarrow")
        self.path, self.manifest_path, self.rows_path = path, records.manifest_path, records.rows_path
        self._source, self._records = source, records

    def has_rows(self) -> bool:
        if self.path.exists() and self.path.stat().st_size and not self._records.has_rows():
            raise InvalidArgumentError(
                f"{self.path} is not empty, and has no records ({self.rows_path}) to say how it was made; "
                "move it away, or choose another --out"
            )
        return self._records.has_rows()

    def recover(self, num_rows: int) -> bytearray:
        return self._records.recover(num_rows)

    def add(self, outcome: Outcome) -> None:
        self._records.add(outcome)

    def complete(self, states: bytes) -> None:
        self._records.complete(states)
        path = self.path.resolve()
        partial = path.with_name(f".{path.name}.partial")
        try:
            self._write(partial)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            if not path.exists() or not path.stat().st_size:
                partial.replace(path)
            elif not filecmp.cmp(partial, path, shallow=False):
                raise InvalidArgumentError(
                    f"{self.path} is not the table that the job gives, and may hold your edits; move it away, "
                    "and run the job again to write it from the finished rows"
                )
        finally:
            partial.unlink(missing_ok=True)

    def _write(self, path: Path) -> None:
        found: dict[str, int] = {}  # each column, and the number of its choice
        for record in self._records.read():
            found |= {name: choice for choice, name, _ in _reply_cells(record)}
        if "embedding" not in found:
            found |= {"reply": 0, "finish_reason": 0}
        added = sorted(found, key=lambda name: (found[name], [*map(name.startswith, _PARTS)].index(True)))
        added.append("error")
        rows = (
            (entry, _reply_row(record, added))
            for entry, record in zip(self._entries(), self._records.read(), strict=True)
        )
        if self._is_parquet:
            from sennit.jobs.parquet_output import write_parquet

            vectors = [name for name in added if name.startswith("embedding")]
            write_parquet(path, self._entries(), added, rows, vectors=vectors)
        else:
            self._write_csv(path, added, rows)

    def _entries(self) -> Iterator[Entry]:
        return self._source.read_again(all_columns=True)

    def _write_csv(self, path: Path, added: list[str], rows: Iterable[tuple[Entry, list[Cell]]]) -> None:
        names: dict[str, None] = {}
        for entry in self._entries():
            names |= dict.fromkeys(entry.cells if entry.batch is None else entry.batch.schema.names)
        # Whoever saved the input with semicolons has a spreadsheet that expects them.
        separator = ";" if self._source.separator() == ";" else ","
        separator = "\t" if self.path.suffix.lower() == ".tsv" else separator
        # Excel takes a file for UTF-8 only if it begins with a byte order mark.
        with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(map(_csv_cell, unique_names([*names, *added])))
            for cells, reply in _with_cells(rows):
                writer.writerow(map(_csv_cell, [*map(cells.get, names), *reply]))


def _with_cells(
    rows: Iterable[tuple[Entry, list[Cell]]],
) -> Iterator[tuple[Mapping[str, Any], list[Cell]]]:
    batch, batch_cells = None, iter(list[dict[str, Any]]())
    for entry, reply in rows:
        if entry.batch is not batch:
            from sennit.jobs.tables import cells_of

            batch, batch_cells = entry.batch, iter(cells_of(entry.batch))
        yield entry.cells if batch is None else next(batch_cells), reply


def _reply_cells(record: Mapping[str, Any]) -> Iterator[tuple[int, str, Cell]]:
    """The number of the choice, the column and the value. The second choice has `reply_2`, and so on."""
    body = record["response"]["body"] if record["error"] is None else {}
    for number, item in enumerate(body.get("data", ())):
        if isinstance(vector := item["embedding"], str):
            vector = np.frombuffer(base64.b64decode(vector), "<f4").tolist()
        yield number, _column_name("embedding", number), vector
    for number, choice in enumerate(body.get("choices", ())):
        message = choice.get("message", {})
        calls = message.get("tool_calls")
        texts = (
            choice.get("text", message.get("content")),
            message.get("reasoning_content"),
            json.dumps(calls, ensure_ascii=False) if calls else None,
            choice["finish_reason"],
        )
        for part, text in zip(_TEXT_PARTS, texts, strict=True):
            if text is not None:
                yield number, _column_name(part, number), text


def _column_name(part: str, number: int) -> str:
    return f"{part}_{number + 1}" if number else part


def _reply_row(record: Mapping[str, Any], names: list[str]) -> list[Cell]:
    cells = {name: text for _, name, text in _reply_cells(record)}
    if record["error"] is not None:
        cells["error"] = record["error"]["message"]
    return [cells.get(name) for name in names]


def _csv_cell(value: Any) -> str | int | float:
    if is_missing(value):
        return ""
    if isinstance(value, int | float):
        return value
    text = (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    )
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
