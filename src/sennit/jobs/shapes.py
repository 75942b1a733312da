"""The usual shapes of data sets, brought to one: OpenAI's `messages` and `tools`."""

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any

from sennit.errors import InvalidArgumentError

CONVERSATION_KEYS = ("conversations", "conversation")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


def is_missing(value: Any) -> bool:
    """Data frames mark a gap with NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_conversation(value: Any) -> bool:
    turns = map(_decoded, value) if isinstance(value, list) and value else [None]
    return all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)


def without_nulls(value: Any) -> Any:
    """A table gives every object in a column the keys of all the others, with nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def standard_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """A row's fields, with its conversation under `messages`. What isn't understood is left to be refused."""
    fields = {key: value for key, value in given.items() if not is_missing(value)}
    system = fields.pop("system", None)
    conversations = [fields.pop(key) for key in CONVERSATION_KEYS if key in fields]
    if "messages" not in fields and "text" not in fields:
        if is_conversation(fields.get("prompt")):
            fields["messages"] = fields.pop("prompt")
        elif conversations and "prompt" not in fields:
            fields["messages"] = conversations[0]
    try:
        for key in ("messages", "tools", "chat_template_kwargs"):
            if key in fields:
                fields[key] = _decoded_field(key, fields[key])
        if isinstance(fields.get("tools"), list):
            fields["tools"] = list(map(_tool, fields["tools"]))
        if _is_padded(fields):
            fields = without_nulls(fields)
    except RecursionError:
        raise InvalidArgumentError(
            "it nests too deeply; expected messages and tools as OpenAI has them"
        ) from None
    if isinstance(fields.get("messages"), list):
        fields["messages"] = with_system(list(map(_message, fields["messages"])), system or None)
    return {key: value for key, value in fields.items() if value is not None}


def has_system(messages: Any) -> bool:
    first = messages[0] if isinstance(messages, list) and messages else None
    return isinstance(first, dict) and first.get("role") in ("system", "developer")


def with_system(messages: Any, system: str | None) -> Any:
    if system is None or not isinstance(messages, list) or not messages or has_system(messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _decoded(value: Any) -> Any:
    """Data sets keep objects of varying keys as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _decoded_field(key: str, value: Any) -> Any:
    if isinstance(value, str) and value.strip() in ("", "null") and key != "messages":
        return None
    value = _decoded(value)
    if isinstance(value, str) and value.startswith(("{", "[")):
        raise InvalidArgumentError(
            f"{key} is text that is not JSON ({value!r:.40}); save the rows as JSON Lines or Parquet"
        )
    return list(map(_decoded, value)) if isinstance(value, list) else value


def _tool(tool: Any, path: tuple[str, ...] = ("function", "parameters", "properties")) -> Any:
    """Any level on the way to a tool's properties may be JSON text."""
    tool = _decoded(tool)
    for depth, key in enumerate(path, 1):
        if isinstance(tool, dict) and key in tool:
            return {**tool, key: _tool(tool[key], path[depth:])}
    return tool


def _is_padded(fields: Mapping[str, Any]) -> bool:
    """Whether JSON was written from a table. A null may be meant, but not in these places."""
    for message in _objects(fields.get("messages")):
        if message.get("role") == "user" and message.get("tool_calls", ()) is None:
            return True
    for tool in _objects(fields.get("tools")):
        function = tool.get("function", tool)
        if isinstance(function, dict) and _has_null_keyword(function.get("parameters")):
            return True
    return False


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _has_null_keyword(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return any(map(_has_null_keyword, _objects(schema)))
    return any(
        value is None or _has_null_keyword(value)
        for key, value in schema.items()
        if key not in ("default", "const", "enum", "example", "examples")  # these hold data
    )


def _message(turn: Any) -> Any:
    if not isinstance(turn, dict) or turn.get("role") is not None or not isinstance(turn.get("from"), str):
        return turn
    speaker, text = turn["from"].lower(), turn.get("value")
    if speaker == "function_call":
        calls = _decoded(text)
        functions = calls if isinstance(calls, list) else [calls]
        return {"role": "assistant", "tool_calls": [{"type": "function", "function": x} for x in functions]}
    rest = {key: value for key, value in turn.items() if key not in ("from", "value", "role", "content")}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": text, **rest}
