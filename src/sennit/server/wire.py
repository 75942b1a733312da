"""JSON in and out, and errors in OpenAI's shape."""

import base64
import codecs
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pydantic_core

from sennit.errors import InvalidArgumentError, PromptTooLongError, SennitError

Json = dict[str, Any]

_BASE64_BYTES = 3 << 16  # whole groups of three, so that the pieces join
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":"))


class ApiError(SennitError):
    """An error with its HTTP status. `param` is the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, PromptTooLongError):  # agents shorten their history on this code or these words
            message = f"the request exceeds the available context size: {error}"
            return cls(400, message, error.argument, "context_length_exceeded")
        if isinstance(error, InvalidArgumentError):
            return cls(400, str(error), error.argument)
        return cls(
            500, str(error) if isinstance(error, SennitError) else "internal error; see the server's log"
        )

    def body(self) -> Json:
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@contextmanager
def blaming(field: str, *aliases: str) -> Iterator[None]:
    """An `InvalidArgumentError` that names no argument, or one of `aliases`, names `field` instead."""
    try:
        yield
    except InvalidArgumentError as error:
        if error.argument is None or error.argument in aliases:
            if error.argument == "structured_outputs" and str(error).startswith(f"{error.argument} "):
                error.args = (field + str(error).removeprefix(error.argument),)
            error.argument = field
        raise


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """An `InvalidArgumentError` about a key of `names`, or a part of one, names its value instead."""
    try:
        yield
    except InvalidArgumentError as error:
        argument = error.argument or ""
        if (field := re.split(r"[.\[]", argument)[0]) in names:
            error.argument = names[field] + argument.removeprefix(field)
            if str(error).startswith((f"{argument} ", f"{argument}:")):
                error.args = (error.argument + str(error).removeprefix(argument),)
        raise


def decode(data: bytes | bytearray) -> Any:
    """Strict JSON. The parser also refuses lone surrogates, and nesting beyond 200 levels."""
    try:
        data = data.removeprefix(codecs.BOM_UTF8)
        return pydantic_core.from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise InvalidArgumentError(f"the body can't be read ({error}); expected JSON in UTF-8") from None


def encode(value: Any) -> bytes:
    return _ENCODER.encode(value).encode(errors="replace")


def event(value: Json, *, name: str | None = None) -> bytes:
    """A server-sent event."""
    data = encode(value)
    if not data.isascii():  # some clients split lines at these too
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return (b"" if name is None else b"event: %b\n" % name.encode()) + b"data: %b\n\n" % data


class Lazy(dict[str, Any]):
    """An object whose members may be iterators, `Base64` or `Lazy`. A large reply is never whole in memory."""


@dataclass(frozen=True)
class Base64:
    """Bytes that a reply shows as a string."""

    data: memoryview


def pieces(value: Any) -> Iterator[bytes]:
    """The JSON of a lazy value, bit by bit."""
    if isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," * (index > 0)
            yield from pieces(item)
        yield b"]"
    elif isinstance(value, Base64):
        yield b'"'
        for start in range(0, len(value.data), _BASE64_BYTES):
            yield base64.b64encode(value.data[start : start + _BASE64_BYTES])
        yield b'"'
    elif isinstance(value, Lazy):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield b"," * (index > 0) + encode(key) + b":"
            yield from pieces(item)
        yield b"}"
    else:
        yield encode(value)


def settled(value: Any) -> Any:
    """A lazy value as plain data."""
    if isinstance(value, Iterator):
        return [settled(item) for item in value]
    if isinstance(value, Base64):
        return base64.b64encode(value.data).decode()
    return {key: settled(item) for key, item in value.items()} if isinstance(value, Lazy) else value
