"""Proposers guess a sequence's next tokens, so that one step can verify several."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

# Suffixes to look for. A single token says too little, and beyond the longest a match is no surer.
_MATCH_LENGTHS = (2, 3, 4, 6, 10, 16)
_NUM_CHARACTERS = 0x110000


@dataclass
class DraftContext:
    """One sequence, as a proposer sees it. The same object returns at each step."""

    request_id: str
    index: int  # of the sample. A `RowsHeader` has both too, so a draft head can find its hidden states.
    token_ids: list[int]  # the prompt and the reply so far
    limit: int = 0  # the most tokens that this step would verify
    state: dict[str, Any] = field(default_factory=dict)  # the proposer's own


@runtime_checkable
class Proposer(Protocol):
    def propose(self, context: DraftContext) -> Sequence[int]:
        """Tokens that may come next, or []. It runs on the engine's thread: be quick, and call no LLM."""


class PromptLookup:
    """Finds the latest earlier place where the text ended as it does now, and drafts what followed there."""

    def propose(self, context: DraftContext) -> Sequence[int]:
        tokens = context.token_ids
        # A character a token, so that the search runs in C.
        text: str = context.state.get("text", "")
        text = context.state["text"] = text + "".join(chr(x % _NUM_CHARACTERS) for x in tokens[len(text) :])
        source, matched = len(text) - 1, 0
        for length in _MATCH_LENGTHS:
            if (found := text.rfind(text[-length:], 0, source)) < 0:
                break
            source, matched = found + length, length
        period = len(tokens) - source
        # The longer the match, the further it is trusted.
        return [tokens[source + i % period] for i in range(min(context.limit, 2 * matched - 2))]
