"""Work on the cache folder, and the threads that do it while the engine goes on."""

import hashlib
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from sennit.cache.folder import FORMAT_VERSION, Folder
from sennit.cache.key import CacheKey
from sennit.cache.pool import Pool
from sennit.program.limits import PAGE_TOKENS

# Nothing waits for a thread that has spent this long on one entry.
_PATIENCE_SECONDS = 5.0


class Prefixes:
    """Names the units of one list of tokens, which may grow. One thread at a time may ask for names."""

    def __init__(self, tokens: list[int], key: CacheKey, installation: str) -> None:
        self._tokens, self._key, self._installation = tokens, key, installation
        self._pages: list[bytes] = []  # a digest of all that precedes each page
        self._started_ns = time.time_ns()

    def digest(self, track: int, end: int) -> bytes:
        """Of the track's unit as it is after `end` tokens."""
        page = (end - 1) // PAGE_TOKENS
        if not self._pages:
            origin = f"{FORMAT_VERSION} {self._installation} {self._key.digest()}"
            self._pages.append(hashlib.sha256(origin.encode()).digest())
        while len(self._pages) <= page:
            self._pages.append(self._hash(len(self._pages) - 1, len(self._pages) * PAGE_TOKENS, -1))
        return self._hash(page, end, track)

    def time_ns(self, end: int) -> int:
        """When a unit counts as used. Later ones count as older, since they are no use without the earlier."""
        return self._started_ns - 100 * end

    def _hash(self, page: int, end: int, track: int) -> bytes:
        run = self._tokens[page * PAGE_TOKENS : end]
        return hashlib.sha256(self._pages[page] + struct.pack(f"<{1 + len(run)}i", track, *run)).digest()


class Part(NamedTuple):
    """A unit of memory, and the number of tokens after which it has the contents of an entry."""

    track: int
    end: int
    unit: int


class Job:
    """Its `work` yields after each entry. Once it is cancelled, that touches no unit again."""

    def __init__(self) -> None:
        self.is_done = False
        self.is_cancelled = False
        self._copying = threading.Lock()  # never held while the disk is waited for

    def work(self, folder: Folder) -> Iterator[None]:
        raise NotImplementedError

    def cancel(self) -> None:
        with self._copying:
            self.is_cancelled = True


class Tidying(Job):
    def work(self, folder: Folder) -> Iterator[None]:
        folder.tidy()
        yield


class Transfer(Job):
    """Whoever makes one gives it a reference to each unit. They are in the host's memory."""

    def __init__(self, prefixes: Prefixes, parts: list[Part], pools: Sequence[Pool]) -> None:
        super().__init__()
        self.parts = parts
        self._prefixes, self._pools = prefixes, pools

    def release(self) -> None:
        for part in self.parts:
            self._pools[part.track].release(part.unit)


class Saving(Transfer):
    """What was reused is only marked as used. What was computed replaces an older entry, which may be damaged."""

    def __init__(self, prefixes: Prefixes, parts: list[Part], pools: Sequence[Pool], num_reused: int) -> None:
        super().__init__(prefixes, parts, pools)
        self._num_reused = num_reused

    def work(self, folder: Folder) -> Iterator[None]:
        for track, end, unit in self.parts:
            pool = self._pools[track]
            digest, used = self._prefixes.digest(track, end), self._prefixes.time_ns(end)
            is_there = folder.refresh if end <= self._num_reused else folder.has
            if not is_there(digest, pool.unit_bytes, used):
                with self._copying:
                    if self.is_cancelled:
                        return
                    data = pool.memory.read(unit).copy()  # a step may be writing a page's later rows
                folder.write(digest, data, used)
            yield


class Loading(Transfer):
    is_whole = False

    def work(self, folder: Folder) -> Iterator[None]:
        """It goes on past a damaged entry, so that one pass removes them all."""
        buffers = {track: np.empty(self._pools[track].unit_bytes, np.uint8) for track, _, _ in self.parts}
        num_read = 0
        for track, end, unit in self.parts:
            if folder.read(self._prefixes.digest(track, end), buffers[track]):
                with self._copying:
                    if self.is_cancelled:
                        return
                    self._pools[track].memory.read(unit)[:] = buffers[track]
                num_read += 1
            yield
        self.is_whole = num_read == len(self.parts)


class Worker:
    """A thread that does jobs in order. An error ends only its job, and goes to `report`."""

    def __init__(
        self,
        name: str,
        open_folder: Callable[[], AbstractContextManager[Folder]],
        report: Callable[[Exception], None],
        progress: threading.Event,
    ) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._busy_since: float | None = None
        serve = partial(self._serve, open_folder, report, progress)
        self._thread = threading.Thread(target=serve, name=f"sennit-disk-{name}", daemon=True)
        self._thread.start()

    @property
    def is_stuck(self) -> bool:
        return (since := self._busy_since) is not None and time.monotonic() - since > _PATIENCE_SECONDS

    def send(self, job: Job) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        """Waits for the jobs, as long as they advance."""
        self._jobs.put(None)
        while self._thread.is_alive() and not self.is_stuck:
            self._thread.join(0.1)

    def _serve(
        self,
        open_folder: Callable[[], AbstractContextManager[Folder]],
        report: Callable[[Exception], None],
        progress: threading.Event,
    ) -> None:
        for job in iter(self._jobs.get, None):
            self._busy_since = time.monotonic()
            try:
                if not job.is_cancelled:
                    self._run(job, open_folder)
            except Exception as error:
                report(error)
            self._busy_since, job.is_done = None, True
            progress.set()

    def _run(self, job: Job, open_folder: Callable[[], AbstractContextManager[Folder]]) -> None:
        with open_folder() as folder:
            for _ in job.work(folder):
                self._busy_since = time.monotonic()
                if job.is_cancelled:
                    break
