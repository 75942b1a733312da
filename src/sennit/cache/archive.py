"""The prefix cache on disk: what enters the tree is saved, and what the tree lacks is brought back.

Each unit is one entry, named by its cache key, its track and all the tokens up to its end. So pages, windows and
recurrent states are one case: a position can be resumed from if each track's units for it are there.
"""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from sennit.cache.folder import Folder
from sennit.cache.key import CacheKey
from sennit.cache.manager import CacheManager, Lease
from sennit.cache.transfers import Job, Loading, Part, Prefixes, Saving, Tidying, Worker
from sennit.cache.tree import Node, Snapshot
from sennit.program.limits import PAGE_TOKENS, count_pages
from sennit.program.step import NO_UNIT

# Fewer tokens than this are computed about as quickly as they are read.
MIN_TOKENS = 32
# For one wait of a sequence. A reading can meet damage, or lose its memory to another sequence.
_MAX_READINGS = 3

_log = logging.getLogger("sennit")


def _last_ends(position: int, count: int) -> Iterator[int]:
    """Where a track's last `count` units end, the last first."""
    earlier = range((count_pages(position) - 1) * PAGE_TOKENS, 0, -PAGE_TOKENS)
    return itertools.islice(itertools.chain([position], earlier), count)


def _is_lasting(key: CacheKey) -> bool:
    """Whether all layers have state under this key, and another request could use it."""
    return key.last_tap is None and key.request_id is None


class _Search(Job):
    """Finds the furthest position, after `start` and up to `limit`, that the folder can supply."""

    def __init__(self, cache: CacheManager, prefixes: Prefixes, start: int, limit: int) -> None:
        super().__init__()
        self.prefixes = prefixes
        self.position = 0
        self.num_matched = 0  # tokens whose full pages are there, with a snapshot or without
        self._cache, self._start, self._limit = cache, start, limit

    def work(self, folder: Folder) -> Iterator[None]:
        cache, reach = self._cache, self._limit

        def has(track: int, end: int) -> bool:
            return folder.has(self.prefixes.digest(track, end), cache.pools[track].unit_bytes)

        if cache.paged_tracks:
            matched = self._start - self._start % PAGE_TOKENS
            while matched + PAGE_TOKENS <= reach and all(
                has(track, matched + PAGE_TOKENS) for track in cache.paged_tracks
            ):
                self.num_matched = matched = matched + PAGE_TOKENS
                yield
            reach = min(reach, matched + PAGE_TOKENS - 1)
        for position in range(reach, self._start + MIN_TOKENS - 1, -1):
            counts = cache.snapshot_sizes(position) | dict.fromkeys(cache.paged_tracks, 1)
            if all(has(track, end) for track, count in counts.items() for end in _last_ends(position, count)):
                self.position = position
                return
            yield


@dataclass(eq=False)
class _Wait:
    """What is known for a sequence that waits to start."""

    search: _Search | None = None
    is_answered: bool = False
    num_readings: int = 0


@dataclass(frozen=True)
class _Restore:
    loading: Loading
    wait: _Wait
    base: Node  # pinned; the tree has the pages up to its end
    tokens: list[int]
    position: int
    is_fork: bool
    num_gained: int


@dataclass
class _Saved:
    """How much of a lease has gone to the writer."""

    prefixes: Prefixes
    num_tokens: int = 0


class Archive:
    """Only the engine's thread calls it, and that never waits for the disk: three other threads search, read
    and write. A transfer holds its units until `collect` sees that it is done, or until it has to `give_way`.
    Whatever goes wrong with the folder costs only time.
    """

    def __init__(self, cache: CacheManager, folder: str, limit_bytes: int, installation: str) -> None:
        """`installation` names what decides bits beyond a cache key."""
        self.num_restored_tokens = 0
        self._cache, self._folder = cache, folder
        # A track's number means something only within one layout.
        self._installation = f"{installation} {[pool.unit_bytes for pool in cache.pools]}"
        self._waits: dict[Hashable, _Wait] = {}
        self._unanswered: deque[tuple[_Wait, _Search]] = deque()
        self._restore: _Restore | None = None  # one at a time, so that a shared prefix is read once
        self._saved: dict[Lease, _Saved] = {}
        self._savings: deque[Saving] = deque()
        self._progress = threading.Event()
        self._reported: set[object] = set()
        open_folder = partial(Folder.open, folder, limit_bytes)
        self._finder, self._reader, self._writer = (
            Worker(name, open_folder, self._report, self._progress) for name in ("finder", "reader", "writer")
        )
        self._writer.send(Tidying())

    @property
    def is_awaited(self) -> bool:
        return bool(self._unanswered or self._restore)

    @property
    def restoring_bytes(self) -> int:
        parts = self._restore.loading.parts if self._restore else []
        return sum(self._cache.pools[part.track].unit_bytes for part in parts)

    def wait(self, seconds: float) -> None:
        """Until some job is done. It is for an engine that has nothing else to do."""
        self._progress.wait(seconds)

    def collect(self) -> None:
        """Take in finished jobs. Answers show only here, so that sequences get them in the order of asking."""
        self._progress.clear()
        while self._savings and self._savings[0].is_done:
            self._savings.popleft().release()
        while self._unanswered and (self._unanswered[0][1].is_done or self._finder.is_stuck):
            wait, _ = self._unanswered.popleft()
            wait.is_answered = True
        if self._restore is not None and (self._restore.loading.is_done or self._reader.is_stuck):
            self._end_restore(self._restore)

    def fetch(
        self, owner: Hashable, lease: Lease, limit: int, *, has_room: bool, forks: tuple[int, ...]
    ) -> bool:
        """Bring more of a newly opened lease's first `limit` tokens into the tree, if the folder has them.

        True if its owner should wait, and then ask again with a new lease. Reading begins only if it `has_room`
        to run. Other prompts are expected to go on from the positions in `forks`.
        """
        if limit - lease.num_computed < MIN_TOKENS or not _is_lasting(lease.key):
            return False
        if self._finder.is_stuck or self._reader.is_stuck:
            return False
        wait = self._waits.setdefault(owner, _Wait())
        if self._restore is not None and self._restore.wait is wait:
            return True
        if wait.num_readings == _MAX_READINGS:
            return False
        if wait.search is None:
            prefixes = Prefixes(lease.tokens, lease.key, self._installation)
            wait.search, wait.is_answered = _Search(self._cache, prefixes, lease.num_computed, limit), False
            self._unanswered.append((wait, wait.search))
            self._finder.send(wait.search)
        if not wait.is_answered:
            return True
        search = wait.search
        is_wanted = has_room and search.position - lease.num_computed >= MIN_TOKENS
        if is_wanted and (self._restore is not None or self._begin_restore(wait, search, lease, forks)):
            return True
        if self._cache.snapshot_tracks and search.num_matched - lease.num_computed >= MIN_TOKENS:
            # An earlier prompt parted from this one in the next page.
            lease.snapshot_points.setdefault(search.num_matched, True)
        return False

    def end_wait(self, owner: Hashable) -> None:
        """The sequence has started or gone. What is being read for it still enters the tree."""
        if (wait := self._waits.pop(owner, None)) is not None and wait.search is not None:
            wait.search.cancel()

    def save(self, lease: Lease, stops: Iterable[Node]) -> None:
        if lease.node.end < MIN_TOKENS or not _is_lasting(lease.key) or self._writer.is_stuck:
            return
        stops = set(stops)
        if (saved := self._saved.get(lease)) is None:
            # All that it builds on is marked as used, and is written again if the folder has lost it.
            saved = self._saved[lease] = _Saved(Prefixes(lease.tokens, lease.key, self._installation))
            stops.update(
                node
                for node in lease.node.lineage()
                if node.end == lease.num_reused or (node.snapshot is not None and node.snapshot.is_fork)
            )
        parts: list[Part] = []
        for node in itertools.takewhile(lambda node: node.end > saved.num_tokens, lease.node.lineage()):
            if node.end % PAGE_TOKENS == 0 and node not in stops:
                parts += self._parts(node, None)
        for node in stops:
            if node.end >= MIN_TOKENS:
                parts += self._parts(node, node.snapshot)
        saved.num_tokens = lease.node.end
        if parts:
            for part in parts:
                self._cache.pools[part.track].retain(part.unit)
            parts.sort(key=lambda part: part.end)  # so that what a kill leaves is of use
            self._savings.append(Saving(saved.prefixes, parts, self._cache.pools, lease.num_reused))
            self._writer.send(self._savings[-1])

    def end_lease(self, lease: Lease) -> None:
        self._saved.pop(lease, None)

    def give_way(self) -> bool:
        if self._savings:
            saving = self._savings.popleft()
            saving.cancel()
            saving.release()
        elif self._restore is not None:
            self._end_restore(self._restore)
        else:
            return False
        return True

    def forget(self) -> None:
        for job in (*self._savings, *(search for _, search in self._unanswered)):
            job.cancel()
        if self._restore is not None:
            self._restore.loading.cancel()
        self._restore = None
        for known in (self._savings, self._unanswered, self._waits, self._saved):
            known.clear()

    def close(self) -> None:
        """Finish the writing, unless the disk has stopped answering, and end the threads."""
        self._writer.close()
        self.forget()
        self._finder.close()
        self._reader.close()

    def _parts(self, node: Node, snapshot: Snapshot | None) -> list[Part]:
        parts = [Part(track, node.end, node.pages[track]) for track in self._cache.paged_tracks]
        for track, units in snapshot.units.items() if snapshot else ():
            ends = _last_ends(node.end, len(units))
            parts += (Part(track, end, unit) for end, unit in zip(ends, reversed(units), strict=True))
        return parts

    def _begin_restore(self, wait: _Wait, search: _Search, lease: Lease, forks: tuple[int, ...]) -> bool:
        """False if there is no memory for it."""
        cache, position = self._cache, search.position
        wait.num_readings += 1
        base = cache.pin_known(lease.tokens, lease.key, position)
        num_pages = count_pages(position) - base.end // PAGE_TOKENS if base.end < position else 0
        counts = dict.fromkeys(cache.paged_tracks, num_pages) | cache.snapshot_sizes(position)
        loading = Loading(search.prefixes, [], cache.pools)
        for track, count in counts.items():
            for end in sorted(_last_ends(position, count)):
                if (unit := cache.allocate(cache.pools[track])) is None:
                    loading.release()
                    cache.tree.unpin(base)
                    return False
                loading.parts.append(Part(track, end, unit))
        num_gained = position - lease.num_computed
        self._restore = _Restore(loading, wait, base, lease.tokens, position, position in forks, num_gained)
        self._reader.send(loading)
        return True

    def _end_restore(self, restore: _Restore) -> None:
        """What was read whole enters the tree. Otherwise the folder is searched again."""
        cache, loading, node = self._cache, restore.loading, restore.base
        self._restore = None
        loading.cancel()
        if loading.is_whole:
            units: dict[int, list[int]] = {
                track: [] for track in (*cache.paged_tracks, *cache.snapshot_tracks)
            }
            for part in loading.parts:
                units[part.track].append(part.unit)
            known = [NO_UNIT] * (node.end // PAGE_TOKENS)
            tables = {track: known + units.pop(track) for track in cache.paged_tracks}
            node = cache.tree.extend(node, restore.tokens, restore.position, tables)
            if units:
                for track, track_units in units.items():
                    for unit in track_units:
                        cache.pools[track].retain(unit)
                cache.file(node, Snapshot(units, restore.is_fork))
            self.num_restored_tokens += restore.num_gained
        else:
            restore.wait.search = None
        loading.release()
        cache.tree.unpin(node)

    def _report(self, error: Exception) -> None:
        """Each kind of fault is told once."""
        if (kind := getattr(error, "errno", type(error))) not in self._reported:
            self._reported.add(kind)
            _log.warning(
                "Can't use the prefix cache in %s (%s), so some prompts will be computed again.",
                self._folder,
                getattr(error, "strerror", None) or repr(error),
            )
