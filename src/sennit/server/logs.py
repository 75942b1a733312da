"""How the server's log is written: as text or JSON lines, and never at the cost of a request."""

import json
import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

# Programs wait for its one line, so that is written at every level, and in text without a prefix.
address_log = logging.getLogger("sennit.address")

_STDERR = 2
_MAX_WAITING_LINES = 4096
_LAST_WRITE_SECONDS = 1


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """Those given as `extra={"fields": ...}`."""
    given = getattr(record, "fields", {})
    return {name: round(value, 3) if isinstance(value, float) else value for name, value in given.items()}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.name == address_log.name:
            return record.message
        pairs = (f"{name}={_word(value)}" for name, value in _fields(record).items() if value is not None)
        return " ".join([self.formatTime(record, "%F %T"), record.levelname, record.message, *pairs])


def _word(value: object) -> str:
    text = str(value)
    return text if text.isprintable() and " " not in text else json.dumps(text)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Writer(logging.Handler):
    """Writes on a thread of its own, and drops lines if nobody reads them. A full pipe would stop the server."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(_MAX_WAITING_LINES)
        self._thread = threading.Thread(target=self._write, name="sennit-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def finish(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._thread.join(_LAST_WRITE_SECONDS)

    def _write(self) -> None:
        for line in iter(self._lines.get, None):
            data = f"{line}\n".encode(errors="backslashreplace")
            with suppress(OSError):
                while data:  # not through sys.stderr, whose lock a blocked write would keep at exit
                    data = data[os.write(_STDERR, data) :]


@contextmanager
def writing(level: str, *, as_json: bool) -> Iterator[None]:
    """For the whole process. Libraries are heard only from their warnings up, since theirs may hold text."""
    handler, root = _Writer(), logging.getLogger()
    handler.setFormatter(_JsonLines() if as_json else _Text())
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.getLogger("sennit").setLevel(number)
    address_log.setLevel(logging.INFO)
    logging.captureWarnings(True)
    root.setLevel(max(number, logging.WARNING))
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
        handler.finish()
