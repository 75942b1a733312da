"""Lists and objects that a table holds as text."""

import ast
import contextlib
import json
import re
from typing import Any

_PYTHON_STRING = re.compile(r"""('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")""")


def printed_value(text: str) -> Any:
    """A list or an object, from JSON or from the way that pandas and `datasets` print one. Else None."""
    with contextlib.suppress(ValueError, RecursionError):
        if re.fullmatch(r"\[[0-9\s]*\]", text):  # NumPy prints no commas
            return [int(word) for word in text[1:-1].split()]
        return json.loads(text)
    text = _without_numpy(text)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        # Python would read far more, such as the ... of a shortened array. Only what it prints is taken.
        if repr(value := ast.literal_eval(text)) == text and isinstance(value, list | dict):
            return value
    return None


def _without_numpy(text: str) -> str:
    """`datasets` prints lists as NumPy's arrays of objects, with line breaks, and the outermost without commas."""
    parts = _PYTHON_STRING.split(text)
    for at in range(0, len(parts), 2):  # between the strings
        code = re.sub(r"\s+", " ", parts[at])
        code = code.replace("array(", "").replace(", dtype=object)", "")
        code = code.replace("} {", "}, {").replace(" ]", "]")
        parts[at] = ", " if code == " " else code
    return "".join(parts)
