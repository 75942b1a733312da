"""Tools and their results as plain text, for a chat template that doesn't show them.

Small models are sensitive to this wording, and copy any tag in it. Try a change on trained weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sennit.chat.parsing.syntax import CallSyntax, PastCall
from sennit.chat.parsing.values import strict_json
from sennit.text.messages import Message

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments like this:
{example}
If you need no function, just answer."""
_EXAMPLE = PastCall(None, "NAME", {"PARAMETER": "VALUE"}, 0)


def instructions(tools: Sequence[Mapping[str, Any]], syntax: CallSyntax) -> str:
    listed = "\n".join(strict_json(tool.get("function", tool)) for tool in tools)
    return _INSTRUCTIONS.format(tools=listed, example=syntax.write([_EXAMPLE]))


def result_text(results: Sequence[Message]) -> str:
    """As the user's words. Without the last sentence, a model that is trained only to call calls again."""
    texts = (f"Result of {result.get('name', 'the call')}: {result['content']}" for result in results)
    return "\n\n".join([*texts, "If that is enough, answer me in plain words."])
