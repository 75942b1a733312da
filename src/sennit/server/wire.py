"""JSON in and out, and errors in OpenAI's shape."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pydantic_core

from sennit.errors import InvalidArgumentError, PromptTooLongError, SennitError

Json = dict[str, Any]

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
            error.argument = field
        raise


def decode(data: bytes | bytearray) -> Any:
    """Strict JSON. The parser also refuses lone surrogates, and nesting beyond 200 levels."""
    try:
        data = data.removeprefix(codecs.BOM_UTF8)
        return pydantic_core.from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise InvalidArgumentError(f"the body can't be read ({error}); expected JSON in UTF-8") from None


def encode(value: Json) -> bytes:
    return _ENCODER.encode(value).encode(errors="replace")
