"""Structured output: what a reply must be, and that as a grammar for llguidance."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from sennit import validation as check
from sennit.engine.forcing import NO_FORCING, may_force_much
from sennit.engine.schemas import simplified
from sennit.errors import InvalidArgumentError
from sennit.text.messages import check_text

MAX_GRAMMAR_CHARACTERS = 1 << 18
ARGUMENT = "structured_outputs"
# Unbounded whitespace lets a weak model pad for ever.
_SPACING = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What a reply must be. Give exactly one field."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in llguidance's dialect of Lark

    def __post_init__(self) -> None:
        names = [field.name for field in fields(self)]
        given = [
            name for name in names if getattr(self, name) is not None and getattr(self, name) is not False
        ]
        if len(given) != 1:
            raise InvalidArgumentError(
                f"{ARGUMENT} has {' and '.join(given) or 'nothing'}; expected one of {', '.join(names)}",
                ARGUMENT,
            )
        [name] = given
        value = getattr(self, name)
        is_valid, expected = {
            "json": (isinstance(value, str | Mapping), "a JSON schema"),
            "json_object": (value is True, "True"),
            "choice": (
                isinstance(value, list | tuple) and value and all(isinstance(x, str) for x in value),
                "a list of strings",
            ),
        }.get(name, (isinstance(value, str), "a string"))
        if not is_valid:
            raise InvalidArgumentError(f"{ARGUMENT}.{name} is {value!r:.60}; expected {expected}", ARGUMENT)

    @property
    def is_callers_grammar(self) -> bool:
        """Whether a position in `lark()` means anything to whoever asked."""
        return self.grammar is not None

    def lark(self) -> str:
        """The constraint as a grammar whose first rule is `start`."""
        if self.grammar is not None:
            # A caller's rules can double the forced text at each level.
            return self.grammar + NO_FORCING * self.is_callers_grammar
        if self.choice is not None:
            # As one terminal, since the parser has a limit on alternatives and the lexer has none.
            texts = " | ".join(literal(text) for text in self.choice if text)
            return f"start: CHOICE{'?' * ('' in self.choice)}\nCHOICE: {texts}" if texts else 'start: ""'
        if self.regex is not None:
            is_long = may_force_much(self.regex, len(self.regex))
            return f"start: {_regex_expression(self.regex)}{NO_FORCING * is_long}"
        try:
            schema = json.loads(self.json) if isinstance(self.json, str) else self.json
        except (ValueError, RecursionError) as error:
            raise _not_a_schema(error) from None
        return "start: " + json_expression({"type": "object"} if self.json_object else schema, _SPACING)


def literal(text: str) -> str:
    """A string in Lark, which is JSON's but for one character."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_expression(schema: object, options: Mapping[str, object]) -> str:
    """A schema in Lark. llguidance's `options` replace the schema's own, which could loosen it."""
    if not isinstance(schema, Mapping):
        raise _not_a_schema(f"found {schema!r:.60}, expected an object")
    try:
        if (length := len(json.dumps(schema, default=dict))) <= MAX_GRAMMAR_CHARACTERS:
            return "%json " + json.dumps({**simplified(schema), "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise _not_a_schema(error) from None
    raise check.refuse(ARGUMENT, f"{length} characters", f"at most {MAX_GRAMMAR_CHARACTERS}")


def _not_a_schema(cause: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"{ARGUMENT}.json isn't a JSON schema: {cause}", ARGUMENT)


def _regex_expression(regex: str) -> str:
    from llguidance import regex_to_lark

    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # regex_to_lark would drop it
        raise check.refuse(ARGUMENT, regex, "a regex that doesn't end in a lone backslash")
    check_text(regex, f"{ARGUMENT}.regex")
    return f"/{regex_to_lark(regex, use_ascii='d')}/" if regex else '""'
