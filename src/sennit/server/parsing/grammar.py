"""Writing grammars in llguidance's dialect of Lark."""

from collections.abc import Iterable

from sennit import validation as check
from sennit.engine.structured import MAX_GRAMMAR_CHARACTERS, StructuredOutputsParams, json_expression, literal
from sennit.server.parsing.tools import Schema
from sennit.text import Tokenizer

# One line, as templates write calls. Whitespace around a value would be confused with the format's own.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class _WrittenGrammar(StructuredOutputsParams):
    @property
    def is_callers_grammar(self) -> bool:
        return False


class GrammarWriter:
    """Collects rules. Each method returns an expression to use in later ones."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend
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

    def marker(self, text: str) -> str:
        """A format's marker: by its id if it is a token, since no text in a grammar matches a special one."""
        token = self._backend.token_to_id(text)
        return literal(text) if token is None else f"<[{token}]>"

    def through(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        ending = f"/(?s:.*)/ {literal(marker)}"
        if self._backend.token_to_id(marker) is None:
            return self.rule(ending, "[lazy]")
        # A parser sees only text, so the marker must not be spelled out in other tokens before it comes.
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: /(?s:.*)/ & ~({ending} /(?s:.*)/)")
        return f"{name} {self.marker(marker)}"

    def finish(self, start: str) -> StructuredOutputsParams:
        return _WrittenGrammar(grammar="\n".join([f"start: {start}", *self._rules]))
