"""What answers while the model loads."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from sennit.server.sending import error_response, route_path
from sennit.server.wire import ApiError


class Lobby:
    """An ASGI app in which /health answers 503 and all else waits, until it is given the real one or closed."""

    def __init__(self) -> None:
        self._app: ASGIApp | None = None
        self._is_decided = asyncio.Event()

    def open(self, app: ASGIApp) -> None:
        self._app = app
        self._is_decided.set()

    def close(self) -> None:
        self._is_decided.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if route_path(scope) != "/health":
            await self._is_decided.wait()
        app = self._app
        if app is None:
            reason = (
                "the server stopped before it was ready"
                if self._is_decided.is_set()
                else "the model is loading"
            )
            app = error_response(ApiError(503, f"{reason}; try again later"), scope)
        await app(scope, receive, send)
