"""What Responses and Messages share on the way in. Each is translated to a `ChatBody`."""

import json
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
        return ChatBody.parse({**shared, "messages": list(map(_simplest, messages)), **fields})


class History:
    """Chat messages, from pieces in order. One turn's reasoning, text and calls make one message."""

    def __init__(self, messages: list[Json]) -> None:
        self.messages = messages
        self._turn: Json | None = None  # the assistant's message that is still being added to
        self._follows_call = False

    def add(self, role: str, texts: list[str], **fields: Any) -> None:
        self.messages.append({"role": role, "content": [_part(text) for text in texts], **fields})
        self.end_turn()

    def add_reasoning(self, text: str) -> None:
        if text:
            turn = self._open_turn()
            turn["reasoning_content"] = "\n\n".join(filter(None, [turn.get("reasoning_content"), text]))

    def add_answer(self, text: str) -> None:
        parts = self._open_turn()["content"]
        if self._follows_call and parts:  # the model wrote one text, and the call split it
            parts[-1]["text"] += text
        else:
            parts.append(_part(text))
        self._follows_call = False

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._open_turn().setdefault("tool_calls", []).append(call)
        self.skip_call()

    def skip_call(self) -> None:
        self._follows_call = True

    def end_turn(self) -> None:
        self._turn, self._follows_call = None, False

    def _open_turn(self) -> Json:
        if self._turn is None:
            self._turn = {"role": "assistant", "content": []}
            self.messages.append(self._turn)
        return self._turn


def chat_tool(name: str, **fields: Any) -> Json:
    """A field that is None isn't shown to the model."""
    return {"type": "function", "function": {"name": name, **fields}}


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def unreadable(kind: str) -> str:
    """Stands for an image or file in a tool's result. An agent can't take a result back, so a refusal would end its work."""
    warn_once(f"a tool's result holds a part of type {kind!r}, so the model is told that it can't read it")
    return f"[{kind} left out: only text can be read]"


def _part(text: str) -> Json:
    return {"type": "text", "text": text}


def _simplest(message: Json) -> Json:
    """A template may write a list of one part differently from its text."""
    parts = message["content"]
    return message if len(parts) > 1 else {**message, "content": parts[0]["text"] if parts else ""}
