"""The rows of an input, one at a time."""

import codecs
import functools
import gzip
import hashlib
import io
import json
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sennit import validation as check
from sennit.errors import InvalidArgumentError
from sennit.jobs.extras import need_extra

_FORMATS = {
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), "table"),
}
_GZIP_MAGIC = b"\x1f\x8b"
# No valid text decodes to a lone surrogate, so it marks bad bytes, and only their line fails.
_BAD_BYTES = "\udcff"
codecs.register_error("sennit.mark", lambda error: (_BAD_BYTES, error.end))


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


@dataclass(frozen=True)
class Input:
    """A file or a data set's folder. Of a row's keys or columns, only `keys` are read."""

    path: Path
    keys: Collection[str]
    format: str | None = None  # by default, from the name

    def __iter__(self) -> Iterator[Row]:
        for index, (place, value) in enumerate(self._values()):
            if isinstance(value, _Unreadable):
                yield Row(index, place, problem=value.problem)
            else:
                yield Row(index, place, {key: value[key] for key in self.keys if value.get(key) is not None})

    @functools.cached_property
    def survey(self) -> Survey:
        digest, num_rows, longest = hashlib.sha256(), 0, 0
        for row in self:
            content, ids = ascii(sorted(row.fields.items())), row.fields.get("input_ids")
            digest.update(content.encode())
            num_rows, longest = num_rows + 1, max(longest, len(ids if isinstance(ids, list) else content))
        if not num_rows:
            raise InvalidArgumentError(f"{self.path} has no rows; expected at least one")
        return Survey(num_rows, digest.hexdigest(), longest)

    def _values(self) -> Iterator[tuple[str, Any]]:
        path = self.path
        check.choice("--input-format", self.format, (None, "text", "jsonl", "table"))
        if not path.exists():
            raise InvalidArgumentError(f"there is no input {path}; check the path")
        if not path.is_file() and not path.is_dir():
            raise InvalidArgumentError(
                f"{path} is a pipe or device, and a job reads twice; save it to a file"
            )
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        match "table" if path.is_dir() else self.format or _FORMATS.get(suffix):
            case "text":
                return _lines(path)
            case "jsonl":
                return _objects(path)
            case "table":
                need_extra("arrow", f"reading {path} as a data set", "pyarrow")
                from sennit.jobs.tables import read_table

                return read_table(path, self.keys)
        raise InvalidArgumentError(
            f"the name of {path} doesn't tell its format; expected .txt, .jsonl, .parquet or .arrow, "
            "or --input-format text, jsonl or table"
        )


@dataclass(frozen=True)
class _Unreadable:
    problem: str


def _lines(path: Path) -> Iterator[tuple[str, dict[str, str] | _Unreadable]]:
    """Each line that isn't blank, as it was written. Only LF, CRLF and CR end one."""
    with path.open("rb") as raw:
        source: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        try:
            encoding = json.detect_encoding(source.peek(4)[:4])  # by the BOM, or by where the zeros are
            for number, line in enumerate(io.TextIOWrapper(source, encoding, "sennit.mark"), 1):
                text = line.removesuffix("\n").lstrip("\ufeff")  # files that were joined have several BOMs
                if _BAD_BYTES in text or "\0" in text:
                    yield f"line {number}", _Unreadable("it is not valid text; save the file as UTF-8")
                elif text.strip():
                    yield f"line {number}", {"text": text}
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InvalidArgumentError(f"{path} is a damaged gzip file ({error}); get it again") from None


def _objects(path: Path) -> Iterator[tuple[str, dict[str, Any] | _Unreadable]]:
    for index, (place, line) in enumerate(_lines(path)):
        if isinstance(line, _Unreadable):
            yield place, line
            continue
        text = line["text"].strip()
        if index == 0 and (text in ("{", "[") or text.replace(" ", "").startswith(("[{", '["'))):
            raise InvalidArgumentError(
                f"{path} is one JSON document; expected JSON Lines, with one object on each line. "
                "Convert a list with: jq -c '.[]'"
            )
        yield place, _parse(text)


def _parse(text: str) -> dict[str, Any] | _Unreadable:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        return _Unreadable(f"it is not JSON ({error.msg}: column {error.colno}); expected one object a line")
    except (ValueError, RecursionError):
        return _Unreadable("it nests too deeply or has an overlong number; expected one object a line")
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        return _Unreadable(f'it is {text:.40}; expected an object, such as {{"text": "..."}}')
    return value
