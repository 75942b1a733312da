"""Turns away requests from other sites and without the key, before their bodies are read."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from sennit.server import page
from sennit.server.sending import error_response, route_path
from sennit.server.settings import Settings
from sennit.server.wire import ApiError


class Guard:
    """Plain ASGI middleware, because Starlette's base class for it hides disconnects."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._hosts = {host.lower().strip("[]") for host in settings.allowed_hosts}
        self._origins = set(settings.allowed_origins)
        self._key_digest = None if settings.api_key is None else _digest(settings.api_key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        refusal = self._refusal(scope)
        await (self._app if refusal is None else error_response(refusal, scope))(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        # A web page can point a name of its own at the loopback address, and then Host gives it away.
        host = headers.get("host", "")
        if "*" not in self._hosts and _hostname(host) not in self._hosts:
            return ApiError(403, f"the Host {host!r:.80} isn't allowed; add it to --allowed-hosts")
        if (origin := headers.get("origin")) is not None and not self._allows(origin, host):
            return ApiError(403, f"the Origin {origin!r:.80} isn't allowed; add it to --allowed-origins")
        if self._key_digest is None or route_path(scope) in ("/health", *page.PATHS):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if hmac.compare_digest(_digest(key.strip().encode("latin-1")), self._key_digest):
                return None
        message = "the API key is wrong or missing; send Authorization: Bearer KEY, or X-Api-Key: KEY"
        return ApiError(401, message, code="invalid_api_key")

    def _allows(self, origin: str, host: str) -> bool:
        """The server's own page may call it. Under an unlisted name it could be another site's, which has no key."""
        if {origin, "*"} & self._origins:
            return True
        name = _hostname(host)
        is_trusted = name in self._hosts or _is_address(name) or self._key_digest is not None
        return is_trusted and origin in (f"http://{host}", f"https://{host}")


def _digest(key: bytes) -> bytes:
    """Digests are of one length, so comparing them doesn't even tell the key's."""
    return hashlib.sha256(key).digest()


def _is_address(name: str | None) -> bool:
    try:
        ipaddress.ip_address(name or "")
    except ValueError:
        return False
    return True


def _hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
