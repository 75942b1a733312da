"""Writing grammars in llguidance's dialect of Lark."""

import re
from collections.abc import Iterable

from sennit import validation as check
from sennit.chat.parsing.tools import Schema
from sennit.engine.structured import MAX_GRAMMAR_CHARACTERS, StructuredOutputsParams, json_expression, literal
from sennit.text import Tokenizer

# One line, as templates write calls. Whitespace around a value would be confused with the format's own.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
ANYTHING = "/(?s:.*)/"


class _WrittenGrammar(StructuredOutputsParams):
    @property
    def is_callers_grammar(self) -> bool:
        return False


class GrammarWriter:
    """Collects rules. Each method returns an expression to use in later ones."""

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str]) -> None:
        ids = {marker: tokenizer.backend.token_to_id(marker) for marker in markers}
        self._tokens = {marker: token for marker, token in ids.items() if token is not None}
        self._token_pattern = re.compile(f"({'|'.join(map(re.escape, self._tokens)) or '(?!)'})")
        self._rules: list[str] = []
        self._num_characters = 0

    def rule(self, expression: str, attributes: str = "") -> str:
        self._num_characters += len(expression)
        if self._num_characters > MAX_GRAMMAR_CHARACTERS:
            raise check.refuse(
                "structured_outputs",
                f"a grammar of {self._num_characters} characters or more",
                f"at most {MAX_GRAMMAR_CHARACTERS}",
            )
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def one_of(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def json(self, schema: Schema) -> str:
        return self.rule(json_expression(schema, _SPACING))

    def nested(self, params: StructuredOutputsParams) -> str:
        """Another grammar, whose names stay its own."""
        return self.rule(f"%lark {{\n{params.lark()}\n}}")

    def terminal(self, expression: str) -> str:
        """One lexeme, which can't be cut short in favour of another that starts alike."""
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def text(self, text: str) -> str:
        """Fixed text. A marker in it that is a token goes by its id, since no text matches a special one."""
        parts = filter(None, self._token_pattern.split(text))
        return " ".join(f"<[{self._tokens[x]}]>" if x in self._tokens else literal(x) for x in parts) or '""'

    def text_without(self, *markers: str, start: str | None = None) -> str:
        """Any text that has none of `markers`, and doesn't begin as the expression `start` does."""
        found = f"{ANYTHING} ({' | '.join(map(literal, markers))})"
        return self.terminal(f"{ANYTHING} & ~(({found}{f' | {start}' if start else ''}) {ANYTHING})")

    def through(self, marker: str, before: str | None = None) -> str:
        """Any text, or the terminal `before`, up to and including the first `marker`."""
        if marker not in self._tokens:
            return self.rule(f"{before or ANYTHING} {literal(marker)}", "[lazy]")
        # A parser sees only text, so the marker must not be spelled out in other tokens before it comes.
        return f"{before or self.text_without(marker)} {self.text(marker)}"

    def finish(self, start: str) -> StructuredOutputsParams:
        return _WrittenGrammar(grammar="\n".join([f"start: {start}", *self._rules]))
