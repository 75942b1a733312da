"""Errors in Anthropic's shape."""

from sennit.server.wire import ApiError, Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    """The shape has no place for the field, so the message names it."""
    message = str(error)
    if error.param is not None and not message.startswith(error.param):
        message = f"{error.param}: {message}"
    if error.code == "context_length_exceeded":  # the words that Anthropic's clients look for
        message = f"prompt is too long: {message}"
    kind = _TYPES.get(error.status, "invalid_request_error")
    # On this code, Anthropic's tool runner drops its thread and sends whole histories.
    details = {"details": {"error_code": "thread_unsupported_request"}} if error.param == "thread" else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}
