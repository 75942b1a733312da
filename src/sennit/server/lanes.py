"""Parses, renders, tokenizes and compiles on worker threads, in lanes that keep light requests from heavy ones."""

import asyncio
import contextvars
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import Request

from sennit import heap
from sennit.engine.allowance import AbandonedError, Allowance, OverAllowanceError, allowance
from sennit.errors import SennitError
from sennit.server.call import Call
from sennit.server.settings import BYTES_PER_BODY_BYTE, Settings
from sennit.server.uploads import Upload, Uploads
from sennit.server.wire import ApiError

Value = TypeVar("Value")


@dataclass(frozen=True)
class _Lane:
    max_body_bytes: float
    max_sequences: float
    compile_seconds: float
    threads: ThreadPoolExecutor


class Lanes:
    """A request starts in the first lane that takes its size, and starts over in the next if it needs more.

    The later lanes have one thread each, which bounds the memory of all the work under way.
    """

    def __init__(self, settings: Settings, memory_share: float = 1) -> None:
        self._uploads, self._memory_share = Uploads(settings), memory_share
        self._lanes = (
            _Lane(16 << 10, 64, 0, ThreadPoolExecutor(2, "sennit-light")),
            _Lane(512 << 10, 256, 0.05, ThreadPoolExecutor(1, "sennit-medium")),
            _Lane(math.inf, math.inf, math.inf, ThreadPoolExecutor(1, "sennit-heavy")),
        )
        self._deadlines: set[asyncio.Timeout] = set()  # of the requests under way

    async def run(self, request: Request, work: Callable[[Any], Value]) -> Value:
        """`work` on the request's parsed body. It ends early if the client leaves."""
        abandoned = threading.Event()
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                async with self._uploads.receive(request) as upload:
                    watcher = asyncio.create_task(_watch(request, deadline))
                    try:
                        return await self._climb(upload, work, abandoned)
                    finally:
                        watcher.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise
            if await request.is_disconnected():
                raise ApiError(408, "the client left before its request began") from None
            raise ApiError(503, "the server stopped before the request began; send it again") from None
        finally:
            abandoned.set()
            self._deadlines.discard(deadline)

    def abort_all(self) -> None:
        for deadline in self._deadlines:
            _expire(deadline)

    async def _climb(self, upload: Upload, work: Callable[[Any], Value], abandoned: threading.Event) -> Value:
        def attempt(lane: _Lane) -> Value | Exception:
            """An error is returned bare, since its traceback would keep the parsed body until a collection."""
            allowance.set(Allowance(lane.compile_seconds, lane.max_sequences, abandoned, lane.max_body_bytes))
            try:
                allowance.get().check()
                result = work(upload.parse(self._memory_share))
                if isinstance(result, Call):
                    result.num_bytes += BYTES_PER_BODY_BYTE * upload.num_bytes
                return result
            except OverAllowanceError:
                return OverAllowanceError()
            except AbandonedError:
                return AbandonedError()
            except SennitError as error:
                return _bare(ApiError.of(error))
            finally:
                if lane is not self._lanes[0]:
                    heap.trim()

        loop = asyncio.get_running_loop()
        for lane in self._lanes:
            if upload.num_bytes <= lane.max_body_bytes:
                result = await loop.run_in_executor(lane.threads, contextvars.Context().run, attempt, lane)
                if not isinstance(result, OverAllowanceError):
                    break
        if isinstance(result, Exception):
            raise result
        return result


def _bare(error: ApiError) -> ApiError:
    return ApiError(error.status, str(error), error.param, error.code)


async def _watch(request: Request, deadline: asyncio.Timeout) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    _expire(deadline)


def _expire(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)
