"""Values in a model's text, as JSON or as Python literals. They are only ever parsed, never evaluated."""

import ast
import json
import re
import warnings
from typing import Any

from sennit.server.parsing.reader import MalformedCallError, Reader, Step

_MAX_DEPTH = 100
_JSON_WORDS = {"true": True, "false": False, "null": None}
_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN_STRINGS = re.compile(r"[\w\s.,:+-]*")
_IN_STRING = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}

# Python warns of an escape such as \d in a string, and a model's slips don't belong in the server's log.
_SOURCE_NAME = "<model output>"
warnings.filterwarnings("ignore", module=_SOURCE_NAME)


def read_value(reader: Reader) -> Step[Any]:
    """Read one value. A tag inside a string is part of it, and a tag outside one is left unread."""
    yield from reader.space()
    mark, depth = reader.mark(), 0
    if not (yield from reader.run(_SCALAR)):
        while True:
            found = yield from reader.expect(*"{}[]()", '"""', "'''", *_IN_STRING)
            if found[0] in _IN_STRING:
                yield from _read_string(reader, found)
            else:
                depth += 1 if found in "{[(" else -1
            if not 0 < depth <= _MAX_DEPTH:
                break
            yield from reader.run(_BETWEEN_STRINGS)
    return parse_value(reader.since(mark))


def parse_value(text: str) -> Any:
    try:
        try:
            return json.loads(text, strict=False)  # models put raw line breaks in strings
        except ValueError:
            return ast.literal_eval(_JsonWords().visit(ast.parse(text.strip(), _SOURCE_NAME, mode="eval")))
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        raise MalformedCallError from None


def strict_json(value: Any) -> str:
    """JSON that any client can read: no NaN, and no lone surrogate left unescaped."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, TypeError, RecursionError):
        raise MalformedCallError from None
    return text.encode(errors="backslashreplace").decode()


def _read_string(reader: Reader, quote: str) -> Step[None]:
    while True:
        yield from reader.run(_IN_STRING[quote[0]])
        if (yield from reader.accept(quote)):
            return
        if (yield from reader.character()) == "\\":
            yield from reader.character()


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
