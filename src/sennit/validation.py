"""Checks of single arguments, with errors that name them."""

import numbers
import reprlib
from collections.abc import Iterable
from typing import Any

from sennit.errors import InvalidArgumentError

MAX_COUNT = 2**30 - 1


def refuse(name: str, value: object, expected: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is {reprlib.repr(value)}; expected {expected}", name)


def integer(name: str, value: Any, low: int, high: int = MAX_COUNT) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise refuse(name, value, f"an integer from {low} to {high}")
    return int(value)


def number(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """A finite number from `low`, or with `above` greater than it, up to `high`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and abs(value) <= 3e38) or (above and value == low):
        bound = f" and at most {min(high, 3e38):g}"
        raise refuse(name, value, f"a finite number {'above' if above else 'of at least'} {low:g}{bound}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise refuse(name, value, "True or False")
    return value


def choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    choices = list(choices)
    if value not in choices:
        raise refuse(name, value, f"one of {', '.join(map(repr, choices))}")
