"""Request bodies, from the socket to parsed JSON, in memory that doesn't grow with the number of clients."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from starlette.requests import ClientDisconnect, Request

from sennit.errors import PromptTooLongError
from sennit.server import wire
from sennit.server.settings import Settings
from sennit.server.wire import ApiError

_SMALL_BYTES = 64 << 10  # a larger body waits for its turn in a temporary file
_MAX_WAITING_BODIES = 64  # of the largest size
# Parsed, "[]," takes 20 times its size. So there are limits on values, and on arrays and objects among them.
_BYTES_PER_VALUE, _BYTES_PER_CONTAINER = 32, 128
_BYTES_PER_CHARACTER = 4  # which one emoji makes every character of a string take
_SCANNED_TOGETHER = 1 << 18


@dataclass(frozen=True)
class Upload:
    file: IO[bytes]
    num_bytes: int
    max_bytes: int

    def read(self) -> bytes:
        self.file.seek(0)
        return self.file.read()

    def parse(self, memory_share: float = 1) -> Any:
        max_bytes = int(memory_share * max(self.max_bytes, Settings.max_body_bytes))
        if _check_values(self, max_bytes) > (most := max_bytes // _BYTES_PER_CHARACTER):
            raise PromptTooLongError(
                f"the body's text is over the limit of {most} characters; shorten it, or raise --max-body-size"
            )
        return wire.decode(self.read())


class Uploads:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._num_bytes = 0  # of all the bodies that are arriving or waiting

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[Upload]:
        """Raises `ApiError` if the body is too large or too slow."""
        seconds, num_bytes = self._settings.stall_seconds, 0
        self._check_size(int(request.headers.get("content-length", 0)))
        with tempfile.SpooledTemporaryFile(_SMALL_BYTES) as file:
            try:
                try:
                    async with asyncio.timeout(seconds):
                        async for part in request.stream():
                            self._check_size(num_bytes + len(part))
                            num_bytes += len(part)
                            self._num_bytes += len(part)
                            file.write(part)
                except (TimeoutError, ClientDisconnect):
                    raise ApiError(408, f"the body didn't arrive whole within {seconds:g} s") from None
                except OSError as error:
                    raise ApiError(
                        503, f"the body can't be stored ({error.strerror}); try again later"
                    ) from None
                yield Upload(file, num_bytes, self._settings.max_body_bytes)
            finally:
                self._num_bytes -= num_bytes

    def _check_size(self, num_bytes: int) -> None:
        limit = self._settings.max_body_bytes
        if num_bytes > limit:
            raise ApiError(413, f"the body is over the limit of {limit} bytes; send less at once")
        if num_bytes > _SMALL_BYTES and self._num_bytes > _MAX_WAITING_BODIES * limit:
            raise ApiError(429, "too many large bodies are waiting; try again later", code="queue_full")


def _check_values(upload: Upload, max_bytes: int) -> int:
    """Counts the commas, colons and brackets outside strings, before the body is read whole.

    Returns about how many characters the strings have, or the size of a body that is too small to matter.
    """
    max_values, max_containers = max_bytes // _BYTES_PER_VALUE, max_bytes // _BYTES_PER_CONTAINER
    if upload.num_bytes <= max_containers:
        return upload.num_bytes
    num_values = num_containers = num_characters = 0
    is_in_string, carried = False, b""
    upload.file.seek(0)
    while data := upload.file.read(_SCANNED_TOGETHER):
        piece = (carried + data).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        carried = b"\\" if piece.endswith(b"\\") else b""
        codes = np.frombuffer(piece, np.uint8)
        inside = np.logical_xor.accumulate(codes == ord('"')) ^ is_in_string
        is_in_string, outside = bool(inside[-1]), codes[~inside].tobytes()
        is_continuation = (codes & 0xC0) == 0x80
        num_characters += int(np.count_nonzero(inside & ~is_continuation)) - 5 * piece.count(b"\\u")
        num_values += outside.count(b",") + outside.count(b":")
        num_containers += outside.count(b"[") + outside.count(b"{")
        if num_values > max_values or num_containers > max_containers:
            raise ApiError(
                413,
                f"the body is over the limit of {max_values} keys and values, or of {max_containers} arrays "
                "and objects; send less at once",
            )
    return num_characters
