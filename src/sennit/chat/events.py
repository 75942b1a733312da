"""The parts of a reply, in the order that the model writes them.

A call is a `CallStart`, its `CallArguments`, and then a `ToolCall` or `CallAbandoned`. Nothing comes between these.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """Joined, a call's pieces are its `arguments`."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """The end of a call, with the whole of it. `arguments` is always the text of a JSON object."""

    index: int
    id: str
    name: str
    arguments: str

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


@dataclass(frozen=True)
class CallAbandoned:
    """What had started was cut off or malformed, and is no call. Its text follows as content."""


Event: TypeAlias = Reasoning | Content | CallStart | CallArguments | ToolCall | CallAbandoned


def reply_message(events: Iterable[Event]) -> dict[str, Any]:
    """The assistant's message, as a history takes it."""
    events = list(events)
    reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
    content = "".join(event.text for event in events if isinstance(event, Content))
    calls = [event.as_json() for event in events if isinstance(event, ToolCall)]
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content} | {key: part for key, part in optional.items() if part}
