"""CSV and TSV, as spreadsheets and data frames save them."""

import csv
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sennit.errors import InvalidArgumentError
from sennit.jobs.entries import Entry, Wanted, unique_names
from sennit.jobs.printed import printed_value
from sennit.jobs.shapes import is_conversation
from sennit.jobs.text_files import TextFile, text_problem

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # a file of one column has none, so its commas are text
_HEAD_LINES = 20  # in which to look for the header
_TEXT_KEYS = ("text", "custom_id", "id", "method", "url", "system", "guided_regex", "cache_salt")
_WHOLE_NUMBER_KEYS = (
    "max_tokens",
    "max_completion_tokens",
    "min_tokens",
    "truncate_prompt_tokens",
    "n",
    "seed",
    "top_k",
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")


@dataclass(frozen=True)
class _Header:
    separator: str
    is_padded: bool  # with a space after each separator
    names: list[str]
    positions: dict[str, list[int]]  # of the wanted columns
    last_line: int


def separator_of(file: TextFile, wanted: Wanted) -> str:
    return _find_header(file, wanted).separator


def read_sheet(file: TextFile, wanted: Wanted) -> Iterator[Entry]:
    """A fault in the quoting refuses the whole file, since the rows after it can't be told apart."""
    header = _find_header(file, wanted)
    names, width = unique_names(header.names), len(header.names)
    verbatim = wanted.prompts if wanted.is_named else ("stop",)  # in these, white space alone is a value
    with file.open(newline="") as source:
        reader = _reader(_lines(file, source), header.separator, is_padded=header.is_padded)
        for number, cells in _numbered(file, reader):
            is_gap = width == 1 and cells == [""]  # data frames write "" for it, and not a blank line
            if number <= header.last_line or not (is_gap or any(map(str.strip, cells))):
                continue
            if len(cells) > width:
                raise file.refuse(
                    number,
                    f"it has {len(cells)} cells, and the header has {width}; put quotes around text that "
                    f"holds {header.separator!r}",
                )
            warnings = []
            if any(header.names[len(cells) :]):
                warnings.append("it has fewer cells than the header, so the last ones are taken as empty")
            cells += [""] * (width - len(cells))
            texts = {key: cells[at] for key, [at] in header.positions.items() if cells[at]}
            texts = {key: text for key, text in texts.items() if text.strip() or key in verbatim}
            if texts.get("stop", "").startswith(" ") and not wanted.is_named:
                warnings.append("the stop's cell begins with a space, which is kept")
            if any(texts[key] != texts[key].strip(" ") for key in wanted.prompts if key in texts):
                warnings.append("the prompt's cell has spaces around its text, which are kept")
            if cells[0].strip().casefold() in ("total", "totals", "grand total"):
                warnings.append("it looks like a row of totals, and is run like any other")
            yield Entry(
                f"line {number}",
                texts if wanted.is_named else {k: _typed(k, v, header.separator) for k, v in texts.items()},
                warnings=tuple(warnings),
                cells={
                    name: cell or None
                    for name, given, cell in zip(names, header.names, cells, strict=True)
                    if given or cell
                },
            )


def _lines(file: TextFile, source: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(source, 1):
        if problem := text_problem(line):
            raise file.refuse(number, problem)
        yield line.lstrip("\ufeff") if number == 1 else line


def _reader(lines: Iterable[str], separator: str, *, is_padded: bool, strict: bool = True) -> Any:
    csv.field_size_limit(sys.maxsize)  # a prompt may be a whole book
    return csv.reader(lines, delimiter=separator, skipinitialspace=is_padded, strict=strict)


def _numbered(file: TextFile, reader: Any) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line on which it begins."""
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        raise file.refuse(
            number,
            'a cell begins with a quote and doesn\'t end with one; quote the whole cell, and write " in it as ""',
        ) from None


def _find_header(file: TextFile, wanted: Wanted) -> _Header:
    """The first row is the header, and the separator is the one that shows the wanted columns in it."""
    with file.open(newline="") as source:
        rest = enumerate(_lines(file, source))
        first, line = next(((at, line) for at, line in rest if line.strip(f"{_SEPARATORS} \r\n")), (0, ""))
        lines = [line, *(line for _, line in itertools.islice(rest, _HEAD_LINES))]
    separators = _SEPARATORS
    if hint := re.fullmatch(r'"?sep=([^\s"]|\t)"?\s*', line, re.IGNORECASE):  # Excel's
        separators, first, lines = hint[1], first + 1, lines[1:]
    if not any(lines):
        raise InvalidArgumentError(f"{file.path} has no rows; expected a header and at least one")

    def header_at(start: int) -> _Header:
        headers = (_parse_header(lines[start:], first + start, mark, wanted) for mark in separators)
        return max(headers, key=lambda header: (wanted.is_met(header.positions), len(header.names)))

    header = header_at(0)
    if not wanted.is_met(header.positions):
        # A cell of data may say "text" too, so a later line is never taken for the header unasked.
        later = (at for at in range(1, len(lines)) if wanted.is_met(header_at(at).positions))
        start = next(later, None)
        advice = f"if line {first + start + 1} is the header, delete the lines above it" if start else ""
        raise wanted.refuse(file.path, header.names, advice)
    for key, positions in header.positions.items():
        if len(positions) > 1:
            raise file.refuse(first + 1, f"{len(positions)} columns are named {key}; rename all but one")
    return header


def _parse_header(lines: list[str], num_skipped: int, separator: str, wanted: Wanted) -> _Header:
    reader = _reader(lines, separator, is_padded=True, strict=False)
    names = [name.strip() for name in next(reader, [])]
    positions = {}
    for key in wanted.keys:
        exact = [at for at, name in enumerate(names) if name == key]
        if found := exact or [at for at, name in enumerate(names) if _folded(name) == _folded(key)]:
            positions[key] = found
    is_padded = len(names) > 1 and lines[0].count(f"{separator} ") >= len(names) - 1
    separator = separator if len(names) > 1 else _NO_SEPARATOR
    return _Header(separator, is_padded, names, positions, num_skipped + reader.line_num)


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _typed(key: str, cell: str, separator: str) -> Any:
    """What JSON would hold for a cell. One that can't be read stays text, for its row's check to name."""
    if key in _TEXT_KEYS:
        return cell
    text = cell.strip()
    value = printed_value(text) if text.startswith(("[", "{")) else None
    if key == "prompt":
        return value if is_conversation(value) else cell
    if key == "stop":
        return value if isinstance(value, list) and all(isinstance(x, str) for x in value) else cell
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    # 1.000 may be a thousand where semicolons separate the cells, and wherever a whole number is expected.
    may_be_grouped = separator == ";" or key in _WHOLE_NUMBER_KEYS
    if _NUMBER.fullmatch(text) and not (may_be_grouped and _THOUSANDS.fullmatch(text)):
        try:
            return int(text)
        except ValueError:
            return float(text)
    return text if value is None else value
