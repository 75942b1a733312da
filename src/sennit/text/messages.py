"""Checking chat messages and bringing them into the form that templates expect."""

import json
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sennit.errors import InvalidArgumentError

MAX_DEPTH = 64
_ARGUMENTS_DEPTH = 4  # in a message
Message = dict[str, Any]


def check_text(text: object, where: str) -> None:
    if not isinstance(text, str):
        raise _unexpected(where, text, "a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(
            f"{where} has the lone surrogate U+{ord(text[error.start]):04X} at character {error.start}; "
            "expected valid Unicode. Check how the text was decoded."
        ) from None


def plain_data(value: Any, where: str, depth: int = 0) -> Any:
    """A copy made of JSON's types alone, so that a template can reach no object of the caller's."""
    if depth > MAX_DEPTH:
        raise InvalidArgumentError(f"{where} nests deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(value, str):
        check_text(value, where)
        return str.__str__(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple):
        return [plain_data(item, where, depth + 1) for item in value]
    if hasattr(value, "model_dump"):  # a reply from OpenAI's client, passed back as it came
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {plain_data(k, where, depth + 1): plain_data(v, where, depth + 1) for k, v in value.items()}
    raise _unexpected(f"A value in {where}", value, "JSON data")


def clean_messages(messages: object, separator: str = "\n") -> list[Message]:
    """A copy in which content is a string, with `separator` between its parts, and arguments are a dict."""
    if not isinstance(messages, list | tuple) or not messages:
        raise _unexpected("messages", messages, "a list with at least one message")
    return [
        _clean_message(message, f"messages[{index}]", separator) for index, message in enumerate(messages)
    ]


def clean_tools(tools: object) -> list[dict[str, Any]] | None:
    cleaned = [] if tools is None else plain_data(tools, "tools")
    if not isinstance(cleaned, list) or not all(isinstance(tool, dict) for tool in cleaned):
        raise _unexpected("tools", tools, "a list of JSON schemas")
    return cleaned or None


def check_tools_are_shown(tools: list[dict[str, Any]], text: str, text_without: str | None = None) -> None:
    """A template may list tools only beside a turn of some role, or not at all.

    A message may mention a tool too, which `text_without`, the same chat with no tools, gives away.
    """
    for tool in tools:
        function = tool.get("function", tool)
        name = str(function.get("name", "")) if isinstance(function, dict) else ""
        if text == text_without or (name not in text and json.dumps(name, ensure_ascii=False) not in text):
            raise InvalidArgumentError(
                f"the chat template left the tool {name!r:.60} out of the prompt; check that the chat has a "
                "user's message, or else leave tools out and describe them in a message",
                "tools",
            )


def _clean_message(given: object, where: str, separator: str) -> Message:
    if not isinstance(fields := plain_data(given, where), dict):
        raise _unexpected(where, given, "an object with a role and content")
    message = {key: value for key, value in fields.items() if value is not None}
    if not isinstance(role := message.get("role"), str) or not role.isidentifier():
        raise _unexpected(f"{where}.role", role, "a role such as system, user, assistant or tool")
    if role == "function":  # OpenAI's older name, which goes with function_call
        message["role"] = role = "tool"
    # A call or a result may have no content, and many templates fail on a message without any.
    content = message.get("content", message.get("refusal", "") if role in ("assistant", "tool") else None)
    message["content"] = separator.join(_content_texts(content, f"{where}.content"))
    older_calls = [message.pop("function_call")] if "function_call" in message else []
    if not isinstance(calls := message.pop("tool_calls", older_calls), list):
        raise _unexpected(f"{where}.tool_calls", calls, "a list")
    if calls:
        message["tool_calls"] = [_clean_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    for spelling in ("reasoning_content", "thinking", "reasoning"):
        if spelling in message:
            message["reasoning_content"] = message[spelling]
            message.setdefault("thinking", message[spelling])
            break
    return message


def _content_texts(content: object, where: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise _unexpected(where, content, "a string or a list of text parts")
    texts = []
    for index, part in enumerate(content):
        if isinstance(part, dict):
            if (kind := part.get("type", "text")) not in ("text", "refusal"):
                raise _unexpected(f"{where}[{index}].type", kind, "'text', as Sennit reads only text")
            part = part.get(kind)
        check_text(part, f"{where}[{index}].text")
        texts.append(part)
    return texts


def _clean_call(call: Any, where: str) -> Any:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _unexpected(where, call, "a function with a name and arguments")
    function["arguments"] = _arguments(function.get("arguments"))
    return call


def _arguments(given: Any) -> dict[str, Any]:
    """A client sends back what a model wrote, however broken. Templates need an object, so that gets a key."""
    value = given
    with suppress(ValueError, RecursionError, InvalidArgumentError):
        for _ in range(2):  # some clients encode the text again
            if isinstance(value, str):
                value = json.loads(value.strip() or "null")
        if isinstance(value, dict | None):
            return dict(plain_data(value or {}, "arguments", _ARGUMENTS_DEPTH))
    return {"invalid_arguments": given}


def _unexpected(where: str, value: object, expected: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{where} is {reprlib.repr(value)}; expected {expected}.")
