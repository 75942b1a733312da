"""Sends a call's reply, whole or as server-sent events, and ends the call if its client leaves."""

import asyncio
import logging
from collections.abc import Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sennit.engine.outputs import Delta
from sennit.engine.tally import Tally
from sennit.server import wire
from sennit.server.access import OUTCOME, Outcome
from sennit.server.call import Call
from sennit.server.messages import errors as messages_errors
from sennit.server.patience import PatientSend
from sennit.server.relay import Relay, Ticket
from sennit.server.settings import Settings
from sennit.server.wire import ApiError, Json

_log = logging.getLogger("sennit.server")

_MAX_DELTAS_PER_WRITE = 64  # so that one stream's backlog doesn't keep the loop from the others
_WRITE_BYTES = 1 << 18  # a longer reply is made and sent in parts
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


def json_response(body: Json) -> Response:
    return Response(wire.encode(body), media_type="application/json")


def error_response(error: ApiError, scope: Scope) -> Response:
    """In the shape of the route's dialect."""
    is_anthropic = route_path(scope).startswith("/v1/messages")
    data = wire.encode(messages_errors.error_body(error) if is_anthropic else error.body())
    return Response(data, error.status, _ERROR_HEADERS.get(error.status), "application/json")


def route_path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


class CallResponse(Response):
    """The call enters the engine when this is sent, so that nothing can come between that and the clean-up."""

    def __init__(self, call: Call, relay: Relay, settings: Settings, arrival_time: float) -> None:
        super().__init__()
        self._call, self._relay, self._settings, self._arrival_time = call, relay, settings, arrival_time

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket = self._relay.open(self._call, self._arrival_time)
        send = PatientSend(send, self._settings.stall_seconds, lambda: self._relay.is_in_the_way(ticket))
        watcher = asyncio.create_task(self._watch(ticket, receive))
        is_delivered = False
        try:
            if self._call.is_stream:
                await self._stream(ticket, send)
            else:
                await self._whole(ticket, watcher, scope, receive, send)
            is_delivered = ticket.error is None
        except TimeoutError:
            _log.warning("a client stopped reading, or its pace kept others waiting, so its reply was ended")
        finally:
            watcher.cancel()
            if not is_delivered:
                self._relay.abandon(ticket)
            self._relay.close(ticket)
            scope[OUTCOME] = Outcome(
                Tally.of(self._call.requests), ticket.error, is_delivered and not ticket.is_abandoned
            )

    async def _watch(self, ticket: Ticket, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._relay.abandon(ticket)

    async def _whole(
        self, ticket: Ticket, watcher: asyncio.Task[None], scope: Scope, receive: Receive, send: Send
    ) -> None:
        while not ticket.is_over:
            await ticket.news.wait()
            ticket.news.clear()
        if ticket.is_abandoned:
            return
        if ticket.error is not None:
            return await error_response(_logged(ticket.error), scope)(scope, receive, send)
        pieces = self._pieces()
        data = await asyncio.to_thread(_take, pieces)
        headers = [(b"content-type", b"application/json")]
        if len(data) < _WRITE_BYTES:
            headers.append((b"content-length", b"%d" % len(data)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while len(data) >= _WRITE_BYTES:
            await self._write(send, data)
            if ticket.is_abandoned:
                return
            data = await asyncio.to_thread(_take, pieces)
        watcher.cancel()  # from here, the end of the response would look like a disconnect
        await self._write(send, data, more=False)

    def _pieces(self) -> Iterator[bytes]:
        yield from wire.pieces(self._call.lazy_response())

    async def _write(self, send: Send, data: bytes, *, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": more})

    async def _stream(self, ticket: Ticket, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if opening := self._call.opening():
            await self._write(send, opening)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._settings.keep_alive_seconds
        while ticket.deltas or not ticket.is_over:
            data = await self._next_events(ticket, deadline)
            # Tokens that show nothing, as in a tool call, are silence too.
            if data or loop.time() >= deadline:
                await self._write(send, data or self._call.keep_alive())
                deadline = loop.time() + self._settings.keep_alive_seconds
        if ticket.is_abandoned:
            return
        await self._write(send, self._call.closing(ticket.error and _logged(ticket.error)), more=False)

    async def _next_events(self, ticket: Ticket, deadline: float) -> bytes:
        """Empty if the deadline comes first, or the deltas show nothing."""
        if ticket.deltas:
            await asyncio.sleep(0)
        else:
            ticket.news.clear()
            timer = asyncio.get_running_loop().call_at(deadline, ticket.news.set)
            await ticket.news.wait()
            timer.cancel()
        echoes = self._call.requests[0].params.prompt_logprobs is not None  # which makes a long chunk
        count = min(len(ticket.deltas), 1 if echoes else _MAX_DELTAS_PER_WRITE)
        deltas = [ticket.deltas.popleft() for _ in range(count)]
        if echoes:
            return await asyncio.to_thread(self._events, deltas)
        return self._events(deltas)

    def _events(self, deltas: list[tuple[int, Delta]]) -> bytes:
        return b"".join(self._call.events(position, delta) for position, delta in deltas)


def _take(pieces: Iterator[bytes]) -> bytes:
    """Fewer than `_WRITE_BYTES` only at the end."""
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) >= _WRITE_BYTES:
            break
    return bytes(data)


def _logged(error: ApiError) -> ApiError:
    if error.status >= 500:
        _log.error("a request failed: %s", error.__cause__ or error)
    return error
