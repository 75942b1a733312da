"""From pydantic's errors to one that names the field as the body has it."""

import reprlib
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from sennit import validation as check
from sennit.errors import InvalidArgumentError

_Step = str | int


def explain(failure: ValidationError, given: Any) -> InvalidArgumentError:
    """A union fails once for each member. The deepest failures are those of the member that was meant."""
    problems: dict[tuple[_Step, ...], list[Any]] = {}
    for error in failure.errors(include_url=False)[:16]:
        problems.setdefault(_path(error, given), []).append(error)
    deepest = max(problems, key=len)
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in deepest)[1:]
    errors = problems[deepest]
    if errors[0]["type"] in ("missing", "union_tag_not_found"):
        return InvalidArgumentError(f"{field} is missing; it is required", field)
    if errors[0]["type"] == "union_tag_invalid":
        context = errors[0]["ctx"]
        return check.refuse(field, context["tag"], f"one of {context['expected_tags']}")
    reasons = dict.fromkeys(
        "Sennit doesn't support it" if error["type"] == "extra_forbidden" else error["msg"]
        for error in errors
    )
    reason = ", or ".join(text.replace("Input should be", "expected") for text in reasons)
    return InvalidArgumentError(f"{field} is {reprlib.repr(errors[0]['input'])}; {reason}", field)


def _path(error: Any, given: Any) -> tuple[_Step, ...]:
    steps, last = error["loc"], []
    if error["type"] == "missing":
        steps, last = steps[:-1], [steps[-1]]
    elif error["type"].startswith("union_tag"):
        last = ["role" if error["ctx"]["discriminator"] == "'role'" else "type"]
    found = _walk(given, steps, error["input"])
    return tuple(steps[:1] if found is None else (*found, *last))


def _walk(value: Any, steps: Sequence[_Step], goal: Any) -> list[_Step] | None:
    """The steps that lead from `value` to `goal`.

    The others name members of unions, and such a name may be a key too: {"type": "function", "function": ...}.
    """
    if not steps:
        are_objects = isinstance(value, dict) and isinstance(goal, dict)
        return (
            [] if (goal.keys() <= value.keys() if are_objects else goal == value) else None
        )  # nulls are gone
    step, *rest = steps
    is_index = isinstance(value, list) and isinstance(step, int) and step < len(value)
    is_key = isinstance(value, dict) and step in value
    if (is_index or is_key) and (found := _walk(value[step], rest, goal)) is not None:
        return [step, *found]
    return _walk(value, rest, goal)
