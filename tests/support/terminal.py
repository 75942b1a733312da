"""A program on a real pseudo-terminal, and the screen that it draws."""

import os
import sys
import time
from pathlib import Path

import pexpect
import pyte


class Terminal:
    def __init__(self, *arguments, rows=24, columns=80, **variables):
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self._stream = pyte.Stream(self.screen)
        self.written = ""
        self.process = pexpect.spawn(
            sys.executable,
            list(map(str, arguments)),
            cwd=Path(__file__).parents[2],
            env={**os.environ, "TERM": "xterm-256color", "COLUMNS": "", "LINES": "", **variables},
            dimensions=(rows, columns),
            encoding="utf-8",
        )
        self.screen.write_process_input = self.process.send  # answers to questions about the cursor

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.close(force=True)

    def rows(self):
        """Each row's cells, with those that have scrolled away."""
        rows = [*self.screen.history.top, *(self.screen.buffer[y] for y in range(self.screen.lines))]
        return [[row[x] for x in range(self.screen.columns)] for row in rows]

    def text(self):
        return "\n".join("".join(cell.data for cell in row).rstrip() for row in self.rows()).strip()

    def cell(self, word):
        """The first cell of a word's last appearance."""
        for row in reversed(self.rows()):
            if (column := "".join(cell.data or " " for cell in row).find(word)) >= 0:
                return row[column]
        raise AssertionError(self.text())

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition(self.text()):
            assert self._read() and time.monotonic() < deadline, self.text()
        return self.text()

    def finish(self):
        while self._read():
            pass
        return self.process.wait()

    def _read(self):
        try:
            data = self.process.read_nonblocking(1 << 16, timeout=0.1)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.written += data
        self._stream.feed(data)
        return True
