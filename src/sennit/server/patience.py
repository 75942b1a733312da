"""How long a reply waits for a client that is slow to read it."""

import asyncio
from collections.abc import Callable

from starlette.types import Message, Send

# While others wait for a reply's room, its client must read this fast, and may fall behind by these seconds.
_MIN_BYTES_PER_SECOND, _SLACK_SECONDS = 256 << 10, 10.0
_TICK_SECONDS = 0.25


class PatientSend:
    """ASGI's `send`, which raises `TimeoutError` if one write stalls, or the reader's pace keeps others waiting."""

    def __init__(self, send: Send, stall_seconds: float, is_in_the_way: Callable[[], bool]) -> None:
        self._send, self._stall_seconds, self._is_in_the_way = send, stall_seconds, is_in_the_way
        self._slack_seconds = _SLACK_SECONDS

    async def __call__(self, message: Message) -> None:
        async with asyncio.timeout(self._stall_seconds) as deadline:
            self._schedule_tick(deadline)
            try:
                await self._send(message)
            finally:
                self._timer.cancel()
        earned_seconds = len(message.get("body", b"")) / _MIN_BYTES_PER_SECOND
        self._slack_seconds = min(self._slack_seconds + earned_seconds, _SLACK_SECONDS)

    def _schedule_tick(self, deadline: asyncio.Timeout) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick, deadline)

    def _tick(self, deadline: asyncio.Timeout) -> None:
        if self._is_in_the_way():
            self._slack_seconds -= _TICK_SECONDS
        if self._slack_seconds > 0:
            self._schedule_tick(deadline)
        elif not deadline.expired():
            deadline.reschedule(0)
