"""Closes connections that hold a descriptor and do nothing, and keeps a lack of descriptors out of the log."""

import asyncio
import logging
import resource
import time
from collections.abc import Collection
from typing import Any

from sennit.server.settings import Settings

IDLE_SECONDS = 75  # longer than clients keep theirs, so that a request never meets a close
_CROWDED_IDLE_SECONDS = 1  # once half of the process's descriptors are connections
_REPEAT_SECONDS = 60

_log = logging.getLogger("sennit.server")


class Sweeper:
    """uvicorn's own timer starts only after a reply, and any byte stops it for good."""

    def __init__(self) -> None:
        self._idle: dict[Any, tuple[object, float]] = {}  # by connection: its state, and since when

    def sweep(self, connections: Collection[Any], now: float) -> None:
        """`connections` are uvicorn's protocol objects. One is idle until a request's whole head has come."""
        max_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        is_crowded = 0 < max_descriptors <= 2 * len(connections)
        previous, self._idle = self._idle, {}
        for connection in list(connections):
            num_unsent = connection.transport.get_write_buffer_size()
            if connection.cycle is None or connection.cycle.response_complete:
                max_seconds = _CROWDED_IDLE_SECONDS if is_crowded and not num_unsent else IDLE_SECONDS
            elif num_unsent:  # closing it would wait for ever for these bytes to be read
                max_seconds = int(Settings.stall_seconds)
            else:
                continue
            state = (connection.cycle, num_unsent)
            known_state, since = previous.get(connection, (state, now))
            since = since if known_state == state else now
            if now - since >= max_seconds:
                connection.transport.abort()
            else:
                self._idle[connection] = (state, since)


class LoopErrors:
    """The event loop's handler of errors. asyncio reports a failed accept thousands of times a second."""

    def __init__(self) -> None:
        self._last_message, self._last_time = "", 0.0

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        message, now = context["message"], time.monotonic()
        if message == self._last_message and now - self._last_time < _REPEAT_SECONDS:
            return
        self._last_message, self._last_time = message, now
        if "socket" in context and isinstance(error := context.get("exception"), OSError):
            _log.warning("new connections must wait (%s); raise the limit with ulimit -n", error.strerror)
        else:
            loop.default_exception_handler(context)
