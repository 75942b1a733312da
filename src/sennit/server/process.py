"""The server as a process: its socket, its log and its signals."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import sys
import time

import uvicorn
from fastapi import FastAPI

from sennit.errors import InvalidArgumentError
from sennit.server import heap
from sennit.server.connections import IDLE_SECONDS, LoopErrors, Sweeper

_TICKS_PER_SWEEP = 5  # uvicorn ticks ten times a second
_LAST_WRITE_SECONDS = 2
# The engine needs the GIL after every step, and by default a busy worker thread keeps it waiting for 5 ms.
_SWITCH_SECONDS = 0.0005


def bind(host: str, port: int) -> socket.socket:
    """Claim the address without listening, so that a clash shows before the model loads."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)  # asyncio turns off Nagle only if this says TCP
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(
            f"can't listen on {host} port {port} ({error}); choose another --host or --port"
        ) from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def run(app: FastAPI, listener: socket.socket, drain_seconds: float) -> None:
    """Serve until a signal. Calls then have `drain_seconds` to finish, and new connections are refused."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    sys.setswitchinterval(_SWITCH_SECONDS)
    heap.configure()
    gc.freeze()  # a full collection would pause every stream to walk the modules
    # After draining, uvicorn raises the signal again for the handler that it found.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _Server(app, drain_seconds).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, drain_seconds: float) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                timeout_keep_alive=IDLE_SECONDS,
                timeout_graceful_shutdown=int(drain_seconds) + 1 + _LAST_WRITE_SECONDS,
            )
        )
        self._state, self._drain_seconds = app.state, drain_seconds
        self._sweeper = Sweeper()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(LoopErrors())
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            print(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1", file=sys.stderr)

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            self._sweeper.sweep(self.server_state.connections, time.monotonic())
            heap.trim()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for stage in (self._state.lanes, self._state.relay):
            asyncio.get_running_loop().call_later(self._drain_seconds, stage.abort_all)
        await super().shutdown(sockets)
