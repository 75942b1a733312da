"""Plain text, JSON Lines and JSON arrays."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from sennit import validation as check
from sennit.errors import InvalidArgumentError
from sennit.jobs.entries import Entry

_GZIP_MAGIC = b"\x1f\x8b"
# No valid text decodes to a lone surrogate, so it marks bad bytes, and only their line fails.
_BAD_BYTES = "\udcff"
codecs.register_error("sennit.mark", lambda error: (_BAD_BYTES, error.end))
_NOT_TEXT = "it is not valid text; save the file as UTF-8, or pass --input-encoding, such as cp1252"

_CHUNK_CHARACTERS = 1 << 16
_LONGEST_WORD = 16  # of JSON's words and escapes, which the end of a chunk may cut
_ARRAY_START = re.compile(r'[\s\ufeff]*\[[ \t]*[{"\n]')
_SPACE = re.compile(r"[\s\ufeff]*")
_TOO_DEEP = "it nests too deeply or has an overlong number"


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None  # by default, the Unicode encoding that the first bytes show

    @contextlib.contextmanager
    def open(self, newline: str | None = None) -> Iterator[TextIO]:
        with self.path.open("rb") as raw:
            source: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
            try:
                encoding = self.encoding or json.detect_encoding(source.peek(4)[:4])
                try:
                    text = io.TextIOWrapper(source, encoding, "sennit.mark", newline)
                except LookupError:
                    raise check.refuse("--input-encoding", encoding, "a name such as cp1252") from None
                with text:
                    yield text
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise InvalidArgumentError(
                    f"{self.path} is a damaged gzip file ({error}); get it again"
                ) from None
            except UnicodeError as error:  # such as UTF-16 without its byte order mark
                raise InvalidArgumentError(
                    f"can't read {self.path} ({error}); check --input-encoding"
                ) from None

    def refuse(self, line: int, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.path}, line {line}: {problem}")


def text_problem(text: str) -> str | None:
    if _BAD_BYTES in text:
        return _NOT_TEXT
    return "it holds a NUL character; remove that, or save the file as UTF-8" if "\0" in text else None


def read_lines(file: TextFile) -> Iterator[Entry]:
    """Each line that isn't blank, as it was written. Only LF, CRLF and CR end one."""
    with file.open() as source:
        for number, line in enumerate(source, 1):
            text = line.removesuffix("\n").lstrip("\ufeff")  # files that were joined have several BOMs
            if problem := text_problem(text):
                yield Entry(f"line {number}", problem=problem)
            elif text.strip():
                yield _entry(f"line {number}", text)


def read_json(file: TextFile) -> Iterator[Entry]:
    """The items of one array, or else a value on each line."""
    with file.open() as source:
        is_array = _ARRAY_START.match(source.read(_CHUNK_CHARACTERS))
    return _read_array(file) if is_array else _read_json_lines(file)


def _read_json_lines(file: TextFile) -> Iterator[Entry]:
    has_rows = False
    for index, line in enumerate(read_lines(file)):
        if line.problem is not None:
            yield line
            continue
        text = line.values["text"].strip()
        entry = _parse_line(line.place, text)
        if index == 0 and (text == "{" or _is_data_frame(entry)):
            raise InvalidArgumentError(
                f"{file.path} is one JSON object; expected an array of rows, or one row on each line. "
                "Take out its list with jq, or in pandas pass orient='records'"
            )
        if not has_rows and index and text == "[":
            raise InvalidArgumentError(
                f"{file.path}, {line.place}: a JSON array begins after other text; delete the text around it"
            )
        has_rows = has_rows or entry.problem is None
        yield entry


def _is_data_frame(entry: Entry) -> bool:
    """By default, pandas writes an object of columns, each an object by row number."""
    return bool(entry.values) and all(
        isinstance(column, dict) and column and all(map(str.isdigit, column))
        for column in entry.values.values()
    )


def _parse_line(place: str, text: str) -> Entry:
    try:
        return _entry(place, json.loads(text))
    except json.JSONDecodeError as error:
        problem = f"it is not JSON ({error.msg}: column {error.colno})"
    except (ValueError, RecursionError):
        problem = _TOO_DEEP
    return Entry(place, problem=f"{problem}; expected one object a line")


def _entry(place: str, value: Any) -> Entry:
    values = {"text": value} if isinstance(value, str) else value
    if isinstance(values, dict):
        return Entry(place, values, cells=values)
    return Entry(
        place, problem=f'it is {json.dumps(value):.40}; expected an object, such as {{"text": "..."}}'
    )


def _read_array(file: TextFile) -> Iterator[Entry]:
    with file.open() as source:
        cursor, number = _JsonCursor(file, source), 0
        cursor.take("[")
        while not cursor.take("]"):  # a comma after the last item does no harm
            number += 1
            yield _entry(f"item {number}", cursor.value())
            if not cursor.take(",") and cursor.peek() != "]":
                raise cursor.refuse("the JSON array breaks off; expected a comma or ]")
        if cursor.peek():
            raise cursor.refuse(
                "there is more after the JSON array; expected one array, or one object a line"
            )


class _JsonCursor:
    """A place in a JSON document, of which little more than one value is in memory."""

    def __init__(self, file: TextFile, source: TextIO) -> None:
        self._file, self._source, self._decoder = file, source, json.JSONDecoder()
        self._text, self._position = "", 0
        self._first_line = 1  # of `_text`

    def peek(self) -> str:
        """The next character that isn't a space, or none at the end."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._position = space.end()
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, mark: str) -> bool:
        if is_next := self.peek() == mark:
            self._position += 1
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = self._is_near_end(error.pos) or error.msg.startswith("Unterminated")
                if not (may_be_cut and self._read_more()):
                    raise self.refuse(f"it is not JSON ({error.msg}); mend the array", error.pos) from None
            except (ValueError, RecursionError):
                raise self.refuse(f"{_TOO_DEEP}; mend the array") from None
            else:
                if not (self._is_near_end(end) and self._read_more()):  # a number may go on
                    self._position = end
                    return value

    def refuse(self, problem: str, position: int | None = None) -> InvalidArgumentError:
        end = self._position if position is None else position
        return self._file.refuse(self._first_line + self._text.count("\n", 0, end), problem)

    def _is_near_end(self, position: int) -> bool:
        return position + _LONGEST_WORD >= len(self._text)

    def _read_more(self) -> bool:
        """Doubles what is held, so that parsing a long value again and again stays linear."""
        more = self._source.read(max(_CHUNK_CHARACTERS, len(self._text) - self._position))
        if more:
            self._first_line += self._text.count("\n", 0, self._position)
            self._text, self._position = self._text[self._position :] + more, 0
            if (bad := self._text.find(_BAD_BYTES)) >= 0:
                raise self.refuse(_NOT_TEXT, bad)
        return bool(more)
