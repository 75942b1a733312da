"""The server as a process: its socket and its signals."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import sys
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from types import FrameType
from typing import Self

import uvicorn
from fastapi import FastAPI

from sennit import heap
from sennit.engine.engine import Engine
from sennit.errors import InvalidArgumentError
from sennit.server import summaries
from sennit.server.connections import IDLE_SECONDS, LoopErrors, Sweeper
from sennit.server.lobby import Lobby
from sennit.server.logs import address_log

_TICKS_PER_SWEEP = 5  # uvicorn ticks ten times a second
_LAST_WRITE_SECONDS = 2
# The engine needs the GIL after every step, and by default a busy worker thread keeps it waiting for 5 ms.
_SWITCH_SECONDS = 0.0005
_SIGNAL_SECONDS = 0.25

_log = logging.getLogger("sennit.server")


def bind(host: str, port: int) -> socket.socket:
    """Claim the address, so that a clash shows before the model loads."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)  # asyncio turns off Nagle only if this says TCP
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(
            f"can't listen on {host} port {port} ({error}); choose another --host or --port"
        ) from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class Server(uvicorn.Server):
    """Listens from the start of a `with` block, on a thread of its own, so the main thread can load the model."""

    def __init__(self, listener: socket.socket, drain_seconds: float) -> None:
        self._lobby = Lobby()
        super().__init__(
            uvicorn.Config(
                self._lobby,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                timeout_keep_alive=IDLE_SECONDS,
                timeout_graceful_shutdown=int(drain_seconds) + 1 + _LAST_WRITE_SECONDS,
            )
        )
        self._listener, self._drain_seconds = listener, drain_seconds
        self._sweeper = Sweeper()
        self._app: FastAPI | None = None
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = ThreadPoolExecutor(1, "sennit-http")

    def __enter__(self) -> Self:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        self._running = self._thread.submit(self.run, [self._listener])
        wait((self._loop, self._running), return_when=FIRST_COMPLETED)  # type: ignore[misc]
        if self._running.done():
            self._running.result()
        return self

    def __exit__(self, *_: object) -> None:
        self.should_exit = True
        self._thread.shutdown()

    def serve_until_signal(self, app: FastAPI, engine: Engine) -> None:
        """After a signal, calls have `drain_seconds` to finish, and new connections are refused."""
        sys.setswitchinterval(_SWITCH_SECONDS)
        heap.configure()
        gc.freeze()  # a full collection would pause every stream to walk the modules
        with self.capture_signals():  # at its end it raises the signal again, for the handler that it found
            self._loop.result().call_soon_threadsafe(self._open, app, engine)
            # Python runs a handler only on this thread, and the signal may have woken another.
            while wait([self._running], _SIGNAL_SECONDS).not_done:
                pass
            self._running.result()
            summaries.log_end(engine)

    def _open(self, app: FastAPI, engine: Engine) -> None:
        self._app = app
        self._lobby.open(app)
        self._summaries = asyncio.create_task(summaries.log_load(engine))
        host, port = self._listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        address_log.info("Serving at %s", url, extra={"fields": {"url": url}})

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(LoopErrors())
        await super().startup(sockets)
        self._loop.set_result(asyncio.get_running_loop())

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            self._sweeper.sweep(self.server_state.connections, time.monotonic())
        if self._app is not None:
            heap.trim()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._lobby.close()
        if self._app is not None:
            fields = {"requests": len(self.server_state.tasks), "drain_seconds": self._drain_seconds}
            _log.info("stopping", extra={"fields": fields})
            asyncio.get_running_loop().call_later(self._drain_seconds, self._end_calls)
        await super().shutdown(sockets)
        if self.force_exit and self.server_state.tasks:  # else they are cancelled, each with a traceback
            await asyncio.wait(self.server_state.tasks, timeout=_LAST_WRITE_SECONDS)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C cuts the drain short."""
        super().handle_exit(sig, frame)
        if self.force_exit:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.result().call_soon_threadsafe(self._end_calls)

    def _end_calls(self) -> None:
        if self._app is not None:
            self._app.state.lanes.abort_all()
            self._app.state.relay.abort_all()
