"""One line of progress on a terminal. It is drawn by hand, since importing rich would slow every start."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sennit.weights.weights import Progress

_BAR_WIDTH = 20


@contextmanager
def show_progress(label: str) -> Iterator[Progress | None]:
    """The line is on standard error while the block runs, and is then erased. Off a terminal there is none."""
    stream = sys.stderr
    if stream is None or stream.closed or not stream.isatty():
        yield None
        return
    shown = ""

    def write(text: str) -> None:
        with suppress(OSError):  # the terminal may go away
            print(text, end="", file=stream, flush=True)

    def draw(done: int, total: int) -> None:
        nonlocal shown
        percent = 100 * done // max(total, 1)
        line = f"{label} [{'#' * (percent * _BAR_WIDTH // 100):<{_BAR_WIDTH}}] {percent:3}%"
        if line != shown:
            write("\r" + (shown := line))

    draw(0, 1)
    try:
        yield draw
    finally:
        write(f"\r{' ' * len(shown)}\r")
