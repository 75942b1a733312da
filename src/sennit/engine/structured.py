"""Structured output: llguidance says which tokens may come next."""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sennit import validation as check
from sennit.errors import InvalidArgumentError
from sennit.text import Tokenizer
from sennit.text.messages import check_text

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 18
_ARGUMENT = "structured_outputs"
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
                f"{_ARGUMENT} has {' and '.join(given) or 'nothing'}; expected one of {', '.join(names)}",
                _ARGUMENT,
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
            raise InvalidArgumentError(f"{_ARGUMENT}.{name} is {value!r:.60}; expected {expected}", _ARGUMENT)

    def lark(self) -> str:
        """The constraint as a grammar whose first rule is `start`."""
        if self.grammar is not None:
            return self.grammar
        if self.choice is not None:
            return "start: " + " | ".join(map(literal, self.choice))
        if self.regex is not None:
            return f"start: {_regex_expression(self.regex)}"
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
        return "%json " + json.dumps({**schema, "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise _not_a_schema(error) from None


def _not_a_schema(cause: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"{_ARGUMENT}.json isn't a JSON schema: {cause}", _ARGUMENT)


def _regex_expression(regex: str) -> str:
    from llguidance import regex_to_lark

    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # regex_to_lark would drop it
        raise check.refuse(_ARGUMENT, regex, "a regex that doesn't end in a lone backslash")
    check_text(regex, f"{_ARGUMENT}.regex")
    return f"/{regex_to_lark(regex, use_ascii='d')}/" if regex else '""'


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> Constraint:
        return Constraint(self._matcher.deep_copy())

    @property
    def is_complete(self) -> bool:
        """Nothing more can follow. After an error no token is allowed, which fails the request."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def allowed(self, draft: Sequence[int] = ()) -> NDArray[np.int32]:
        """A row of bits for the tokens that may come next, then one after each drafted token that fits."""
        rows = [self._mask()]
        ahead = self.copy() if draft else self
        for token in draft:
            if not rows[-1][token // 32] >> token % 32 & 1:
                break
            ahead.accept(token)
            if ahead._matcher.is_stopped():
                break
            rows.append(ahead._mask())
        return np.stack(rows)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def _mask(self) -> NDArray[np.int32]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        return np.zeros_like(bits) if self._matcher.is_error() else bits


class Grammars:
    """Compiles constraints for one vocabulary, which it indexes at first use."""

    def __init__(self, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._vocab_size, self._end_tokens = vocab_size, sorted(end_tokens)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, params: StructuredOutputsParams, tokenizer: Tokenizer) -> Constraint:
        from llguidance import LLMatcher, LLParserLimits, LLTokenizer

        grammar = params.lark()
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise check.refuse(_ARGUMENT, f"{len(grammar)} characters", f"at most {MAX_GRAMMAR_CHARACTERS}")
        try:
            with self._lock:
                if self._vocabulary is None:
                    size = max(self._vocab_size, tokenizer.backend.get_vocab_size())
                    self._vocabulary = LLTokenizer(tokenizer.backend.to_str(), size, self._end_tokens or None)
            matcher = LLMatcher(
                self._vocabulary,
                LLMatcher.grammar_from_lark(grammar),
                log_level=0,
                limits=LLParserLimits(verbose_errors=False),
            )
            matcher.compute_bitmask()
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            raise InvalidArgumentError(
                f"{_ARGUMENT} can't be enforced: {' '.join(problem.split()):.200}", _ARGUMENT
            )
        return Constraint(matcher)
