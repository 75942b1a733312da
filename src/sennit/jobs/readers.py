"""The rows of an input, one at a time."""

import functools
import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sennit import validation as check
from sennit.errors import InvalidArgumentError, SennitError
from sennit.jobs.entries import Entry, Wanted
from sennit.jobs.extras import need_extra
from sennit.jobs.prompting import Prompting
from sennit.jobs.sheets import read_sheet, separator_of
from sennit.jobs.text_files import TextFile, read_json, read_lines

_FORMATS = {
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), "table"),
}
_FORMAT_ALIASES = {"json": "jsonl", "tsv": "csv"}
_MAX_LISTED_COLUMNS = 50


@dataclass(frozen=True)
class Row:
    index: int  # from 0, not counting blank lines
    place: str  # for messages, such as "line 7"
    fields: dict[str, Any] = field(default_factory=dict)  # none is null
    problem: str | None = None  # why it couldn't be read


@dataclass(frozen=True)
class Survey:
    num_rows: int
    digest: str  # of the rows, and not of how they were saved
    max_row_tokens: int  # a generous guess: text has fewer tokens than bytes
    row_hashes: "array[int]"  # which hold within this process
    warnings: tuple[str, ...] = field(compare=False)


@dataclass(frozen=True)
class Input:
    """A file or a data set's folder. Of a row's keys or columns, `keys` are read, or those that `prompting` names."""

    path: Path
    keys: Collection[str]
    format: str | None = None  # by default, from the name
    encoding: str | None = None
    prompting: Prompting = field(default_factory=Prompting)
    warn: Callable[[Mapping[str, Any]], Iterable[str]] = lambda fields: ()  # the job's own warnings of a row

    def __iter__(self) -> Iterator[Row]:
        return (self.row(index, entry) for index, entry in enumerate(self._entries()))

    @functools.cached_property
    def survey(self) -> Survey:
        digest, row_hashes, longest = hashlib.sha256(), array("q"), 0
        columns: dict[str, None] = {}
        counts, first_places = Counter[str](), dict[str, str]()  # of each warning
        for index, entry in enumerate(self._entries()):
            row, content = self.row(index, entry), self._content(entry)
            digest.update(content.encode())
            row_hashes.append(hash((content, entry.problem)))
            ids = row.fields.get("input_ids")
            longest = max(longest, len(ids if isinstance(ids, list) else ascii(row.fields)))
            for name in entry.values:
                if len(columns) < _MAX_LISTED_COLUMNS or name in self._wanted.prompts:
                    columns[name] = None
            if row.problem is None:
                for text in (
                    *entry.warnings,
                    *self.prompting.warnings(entry, row.fields),
                    *self.warn(row.fields),
                ):
                    counts[text] += 1
                    first_places.setdefault(text, row.place)
        if not row_hashes:
            raise InvalidArgumentError(f"{self.path} has no rows; expected at least one")
        has_header = self.kind in ("csv", "table")  # which its reader has checked
        if self._wanted.is_named and columns and not has_header and not self._wanted.is_met(columns):
            raise self._wanted.refuse(self.path, columns)
        warnings = tuple(
            f"{self.path}, {first_places[text]}{f' and {count - 1:,} more' if count > 1 else ''}: {text}"
            for text, count in counts.items()
        )
        return Survey(len(row_hashes), digest.hexdigest(), longest, row_hashes, warnings)

    def read_again(self, *, all_columns: bool = False) -> Iterator[Entry]:
        """The entries that were surveyed. It raises before it would give any other."""
        expected = iter(self.survey.row_hashes)
        changed = f"{self.path} changed while the job ran; restore it, and run the job again"
        try:
            for entry in self._entries(all_columns=all_columns):
                if hash((self._content(entry), entry.problem)) != next(expected, None):
                    raise SennitError(changed)
                yield entry
        except InvalidArgumentError as error:
            raise SennitError(f"{changed} (now {error})") from None
        if next(expected, None) is not None:
            raise SennitError(changed)

    def row(self, index: int, entry: Entry) -> Row:
        if entry.problem is not None:
            return Row(index, entry.place, problem=entry.problem)
        selected = self.prompting.select(entry.values, self._wanted)
        try:
            return Row(index, entry.place, self.prompting.fields(selected))
        except InvalidArgumentError as error:
            return Row(index, entry.place, selected, str(error))

    @functools.cached_property
    def kind(self) -> str:
        path = self.path
        check.choice("--input-format", self.format, (None, "text", "jsonl", "json", "csv", "tsv", "table"))
        if not path.exists():
            raise InvalidArgumentError(f"there is no input {path}; check the path")
        if path.is_dir():
            return "table"
        if not path.is_file():
            raise InvalidArgumentError(
                f"{path} is a pipe or device, and a job reads twice; save it to a file"
            )
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if kind := self.format or _FORMATS.get(suffix):
            return _FORMAT_ALIASES.get(kind, kind)
        if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
            raise InvalidArgumentError(f"{path} is a workbook; expected its sheet saved as CSV UTF-8")
        raise InvalidArgumentError(
            f"the name of {path} doesn't tell its format; expected .txt, .jsonl, .json, .csv, .tsv, .parquet "
            "or .arrow, or --input-format text, jsonl, csv or table"
        )

    def separator(self) -> str | None:
        """Of a CSV file's cells."""
        return separator_of(TextFile(self.path, self.encoding), self._wanted) if self.kind == "csv" else None

    @functools.cached_property
    def _wanted(self) -> Wanted:
        return self.prompting.wanted(self.keys)

    def _content(self, entry: Entry) -> str:
        values = entry.values if entry.stored is None or self._wanted.is_named else entry.stored
        return ascii(sorted(self.prompting.identity(self.prompting.select(values, self._wanted)).items()))

    def _entries(self, *, all_columns: bool = False) -> Iterator[Entry]:
        file = TextFile(self.path, self.encoding)
        try:
            match self.kind:
                case "text":
                    yield from read_lines(file)
                case "jsonl":
                    yield from read_json(file)
                case "csv":
                    yield from read_sheet(file, self._wanted)
                case _:
                    need_extra("arrow", f"reading {self.path} as a data set", "pyarrow")
                    from sennit.jobs.tables import read_table

                    yield from read_table(self.path, self._wanted, all_columns=all_columns)
        except OSError as error:
            raise InvalidArgumentError(
                f"can't read {self.path}: {error.strerror or error}; check the path and its permissions"
            ) from None
