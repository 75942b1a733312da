"""What Responses and Messages share on the way in. Each is translated to a `ChatBody`."""

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from sennit.server.bodies import Body, ChatBody, Sampling, warn_once
from sennit.server.wire import Json


class DialectBody(Body, Sampling):
    """Its fields have the same name and meaning in a `ChatBody`."""

    stream: bool = False
    cache_salt: str | None = Field(None, max_length=1024)
    chat_template_kwargs: Json = Field({})

    def _chat_body(self, messages: list[Json], **fields: Any) -> ChatBody:
        shared = {
            name: getattr(self, name) for name in DialectBody.model_fields.keys() & self.model_fields_set
        }
        return ChatBody.parse({**shared, "messages": messages, **fields})


@dataclass
class _Turn:
    """Texts are kept in pieces, so that joining many takes linear time."""

    reasoning: list[str] = field(default_factory=list)
    parts: list[list[str]] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    follows_call: bool = False


class History:
    """Chat messages, from pieces in order. One turn's reasoning, text and calls make one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._turn = _Turn()  # the assistant's, which is still being added to

    def add(self, role: str, texts: list[str], **fields: Any) -> None:
        self.end_turn()
        self._messages.append(chat_message(role, texts, **fields))

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn.reasoning.append(text)

    def add_answer(self, text: str) -> None:
        turn = self._turn
        if turn.follows_call and turn.parts:  # the model wrote one text, and the call split it
            turn.parts[-1].append(text)
        else:
            turn.parts.append([text])
        turn.follows_call = False

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn.calls.append({"id": call_id, "type": "function", "function": function})
        self.skip_call()

    def skip_call(self) -> None:
        self._turn.follows_call = True

    def end_turn(self) -> None:
        turn, self._turn = self._turn, _Turn()
        optional = {"reasoning_content": "\n\n".join(turn.reasoning), "tool_calls": turn.calls}
        fields = {name: value for name, value in optional.items() if value}
        if fields or turn.parts:
            self._messages.append(chat_message("assistant", list(map("".join, turn.parts)), **fields))

    def finish(self) -> list[Json]:
        self.end_turn()
        return self._messages


def chat_message(role: str, texts: list[str], **fields: Any) -> Json:
    content = [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)
    return {"role": role, "content": content, **fields}


def chat_tool(name: str, **fields: Any) -> Json:
    """A field that is None isn't shown to the model."""
    return {"type": "function", "function": {"name": name, **fields}}


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def unreadable(kind: str) -> str:
    """Stands for an image or file in a tool's result. An agent can't take a result back, so a refusal would end its work."""
    warn_once(f"a tool's result holds a part of type {kind!r}, so the model is told that it can't read it")
    return f"[{kind} left out: only text can be read]"
