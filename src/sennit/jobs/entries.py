"""What the reader of each kind of file is asked for, and what it gives."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sennit.errors import InvalidArgumentError

Cell = str | list[float] | None  # that a job adds to a row of a table


@dataclass(frozen=True)
class Entry:
    """A row as its file has it."""

    place: str  # for messages, such as "line 7"
    values: Mapping[str, Any] = field(default_factory=dict)  # as JSON would hold them, by the wanted names
    problem: str | None = None  # why it couldn't be read
    warnings: tuple[str, ...] = ()
    cells: Mapping[str, Any] = field(default_factory=dict)  # of a text file: every column, as written
    batch: Any = None  # of a table: the Arrow batch that holds the row
    stored: Mapping[str, Any] | None = None  # of a table: `values` with Arrow's padding and JSON text


@dataclass(frozen=True)
class Wanted:
    """The columns to read."""

    keys: Collection[str]
    prompts: tuple[str, ...]  # the input needs one of these, or all of them if the user named them
    is_named: bool = False

    def is_met(self, names: Collection[str]) -> bool:
        return (all if self.is_named else any)(name in names for name in self.prompts)

    def refuse(self, subject: object, names: Collection[str], advice: str = "") -> InvalidArgumentError:
        if self.is_named:
            expected = " and ".join(repr(name) for name in self.prompts if name not in names)
            advice = advice or "check --prompt-column or --template, in which {{ and }} stand for braces"
        else:
            expected = "text, prompt, messages or input_ids"
            advice = advice or "name the prompt's column with --prompt-column"
        return InvalidArgumentError(
            f"{subject} has the columns {', '.join(names):.200}; expected {expected}, so {advice}"
        )


def unique_names(names: Iterable[str]) -> list[str]:
    """A name that repeats becomes `name.1`, `name.2` and so on, as in pandas."""
    found: dict[str, int] = {}  # each name, and the last number that was put after it
    for name in names:
        unique = name
        while unique in found:
            found[name] += 1
            unique = f"{name}.{found[name]}"
        found[unique] = 0
    return list(found)
