"""The pages of the manual, and the examples in them."""

import re
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Example(NamedTuple):
    """A block of Python, or one shell command."""

    is_python: bool
    code: str


def examples(page):
    for language, code in FENCE.findall(PAGES[page].read_text()):
        lines = code.replace("\\\n", "").splitlines()
        if language == "python":
            yield Example(True, code)
        elif language == "sh":
            yield from (Example(False, line) for line in lines if line)
        elif language == "console":
            yield from (Example(False, line[2:]) for line in lines if line.startswith("$ "))
        elif language == "toml":
            tomllib.loads(code)
        else:
            assert language == "json", f"{page} has a block of {language!r}, which no test reads"
