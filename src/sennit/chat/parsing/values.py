"""Values as JSON, as Python literals or in Gemma's notation, copied as strict JSON while they are read."""

import json
import math
import re
import string
import sys
from typing import Any

from sennit.chat.parsing.reader import MalformedCallError, Reader, Step, Write

_MAX_DEPTH = 48  # a history may nest deeper than this, so every call can be sent back
RAW_QUOTE = '<|"|>'  # Gemma's, between which nothing is escaped
_QUOTES = ('"""', "'''", '"', "'", RAW_QUOTE)
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX_DIGITS = frozenset(string.hexdigits)
WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_SCALAR = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
BARE_KEY = re.compile(r"""[^:=,(){}\[\]<>"'\n]*""")


class ObjectWriter:
    """Writes an object's braces, keys and commas. Nothing is written before its first key."""

    def __init__(self, write: Write) -> None:
        self.write = write
        self._is_empty = True

    def key(self, key: str) -> None:
        self.write(f"{'{' if self._is_empty else ', '}{strict_json(key)}: ")
        self._is_empty = False

    def close(self) -> None:
        self.write("{}" if self._is_empty else "}")


def copy_value(reader: Reader, write: Write, depth: int = 1) -> Step[None]:
    """A tag inside a string is part of it, and a tag outside one is left unread."""
    if depth > _MAX_DEPTH:
        raise MalformedCallError
    yield from reader.space()
    opener = yield from reader.accept("{", "[", "(", *_QUOTES)
    if opener is None:
        write(_scalar((yield from reader.run(_SCALAR))))
    elif opener == "{":
        yield from copy_members(reader, write, ":", "}", depth)
    elif opener in _QUOTES:
        write('"')
        yield from _read_string(reader, opener, lambda text: write(string_body(text)))
        write('"')
    else:
        yield from _copy_items(reader, write, "]" if opener == "[" else ")", depth)


def copy_members(reader: Reader, write: Write, sign: str, closer: str, depth: int = 1) -> Step[None]:
    """The rest of an object, or of a call's keywords, in which `sign` follows each key."""
    members = ObjectWriter(write)
    is_open = not (yield from accept_closer(reader, closer))
    while is_open:
        members.key((yield from read_key(reader, sign)))
        yield from copy_value(reader, write, depth + 1)
        is_open = yield from has_more(reader, closer)
    members.close()


def read_key(reader: Reader, sign: str) -> Step[str]:
    pieces: list[str] = []
    if quote := (yield from reader.accept(*_QUOTES)):
        yield from _read_string(reader, quote, pieces.append)
    elif bare := (yield from reader.run(BARE_KEY)).strip():
        pieces.append(bare)
    else:
        raise MalformedCallError
    yield from reader.expect(sign)
    return "".join(pieces)


def accept_closer(reader: Reader, closer: str) -> Step[bool]:
    yield from reader.space()
    return (yield from reader.accept(closer)) is not None


def has_more(reader: Reader, closer: str) -> Step[bool]:
    """Read what follows an item of a list, which may end in a comma."""
    return (yield from reader.expect(",", closer)) == "," and not (yield from accept_closer(reader, closer))


def read_value(reader: Reader) -> Step[Any]:
    pieces: list[str] = []
    yield from copy_value(reader, pieces.append)
    return json.loads("".join(pieces))


def parse_value(text: str) -> Any:
    """The one value that `text` holds."""
    reader, values = Reader(), []

    def read_all() -> Step[None]:
        values.append((yield from read_value(reader)))
        if (yield from reader.peek()):
            raise MalformedCallError

    reader.feed(text.strip(), is_last=True)
    next(read_all(), None)
    return values[0]


def strict_json(value: Any) -> str:
    """JSON that any client can read: no lone surrogate is left unescaped."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def string_body(text: str) -> str:
    """A piece of a JSON string, without the quotes."""
    return strict_json(text)[1:-1]


def _copy_items(reader: Reader, write: Write, closer: str, depth: int) -> Step[None]:
    write("[")
    is_open = not (yield from accept_closer(reader, closer))
    while is_open:
        yield from copy_value(reader, write, depth + 1)
        if is_open := (yield from has_more(reader, closer)):
            write(", ")
    write("]")


def _scalar(text: str) -> str:
    if text in WORDS:
        return json.dumps(WORDS[text])
    if not _NUMBER.fullmatch(text) or not math.isfinite(number := float(text)):
        raise MalformedCallError
    return str(int(text) if text.lstrip("+-").isdigit() else number)


def _read_string(reader: Reader, quote: str, write: Write) -> Step[None]:
    """Models put raw line breaks in strings, so any character but the quote may be in one."""
    if quote == RAW_QUOTE:
        yield from reader.until(quote, write=write)
        yield from reader.expect(quote)
        return
    while not (yield from reader.accept(quote)):
        text = (yield from reader.piece(_UNESCAPED[quote[0]])) or (yield from reader.character())
        write((yield from _read_escape(reader)) if text == "\\" else text)


def _read_escape(reader: Reader) -> Step[str]:
    r"""What is no escape, such as the \d of a pattern, keeps its backslash."""
    letter, digits = (yield from reader.character()), ""
    num_digits = _NUM_HEX_DIGITS.get(letter, 0)
    while len(digits) < num_digits and (yield from reader.peek()) in _HEX_DIGITS:
        digits += yield from reader.character()
    if digits and len(digits) == num_digits and int(digits, 16) <= sys.maxunicode:
        return chr(int(digits, 16))
    return _ESCAPES.get(letter, f"\\{letter}{digits}")
