"""Turns away requests from other sites and without the key, before their bodies are read."""

import hashlib
import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sennit.server.metrics import Metrics
from sennit.server.sending import error_response, route_path
from sennit.server.settings import Settings
from sennit.server.wire import ApiError


class Guard:
    """Plain ASGI middleware, because Starlette's base class for it hides disconnects."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics
        self._hosts = {host.lower().strip("[]") for host in settings.allowed_hosts}
        self._origins = set(settings.allowed_origins)
        self._key_digest = None if settings.api_key is None else _digest(settings.api_key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        refusal = self._refusal(scope)
        await (self._app if refusal is None else error_response(refusal, scope))(scope, receive, counting)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        # A web page can point a name of its own at the loopback address, and then Host gives it away.
        if "*" not in self._hosts and _hostname(host := headers.get("host", "")) not in self._hosts:
            return ApiError(403, f"the Host {host!r:.80} isn't allowed; add it to --allowed-hosts")
        if (origin := headers.get("origin")) is not None and not {origin, "*"} & self._origins:
            return ApiError(403, f"the Origin {origin!r:.80} isn't allowed; add it to --allowed-origins")
        if self._key_digest is None or route_path(scope) == "/health":
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if hmac.compare_digest(_digest(key.strip().encode("latin-1")), self._key_digest):
                return None
        message = "the API key is wrong or missing; send Authorization: Bearer KEY, or X-Api-Key: KEY"
        return ApiError(401, message, code="invalid_api_key")


def _digest(key: bytes) -> bytes:
    """Digests are of one length, so comparing them doesn't even tell the key's."""
    return hashlib.sha256(key).digest()


def _hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
