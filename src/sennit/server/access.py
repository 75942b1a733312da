"""Counts each request and logs one line for it. The line holds nothing that the client wrote."""

import logging
import time
from dataclasses import asdict, dataclass
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sennit.engine.tally import Tally
from sennit.server.metrics import Metrics
from sennit.server.wire import ApiError, Json

OUTCOME = "sennit.outcome"  # the key in a request's scope, if it reached the engine

_log = logging.getLogger("sennit.server")


@dataclass(frozen=True)
class Outcome:
    tally: Tally
    error: ApiError | None
    has_been_sent: bool

    def fields(self) -> Json:
        ending = "failed" if self.error else "done" if self.has_been_sent else "abandoned"
        known = {name: value for name, value in asdict(self.tally).items() if value is not None}
        return {"ending": ending, **known}


class AccessLog:
    """Plain ASGI middleware. What monitors and the page poll for is logged only at the level debug."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), None

        async def noting(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                self._metrics.responses.labels(status).inc()
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except Exception:
            status = status or 500  # which the outermost handler sends
            raise
        finally:
            _write(scope, status, time.perf_counter() - started)


def _write(scope: Scope, status: int | None, seconds: float) -> None:
    method = scope["method"] if scope["method"] in HTTPMethod.__members__ else None
    is_routine = method in ("GET", "HEAD") and status is not None and status < 400
    level = logging.DEBUG if is_routine else logging.INFO
    if _log.isEnabledFor(level):
        route = getattr(scope.get("route"), "path", None)  # its pattern, so without any id or name
        fields = {"method": method, "route": route, "status": status, "seconds": seconds}
        if OUTCOME in scope:
            fields |= scope[OUTCOME].fields()
        _log.log(level, "request", extra={"fields": fields})
