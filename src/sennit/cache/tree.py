"""The prefix tree: a radix tree over tokens whose nodes refer to pages and snapshots."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sennit.cache.key import CacheKey
from sennit.cache.pool import Pool
from sennit.program.limits import PAGE_TOKENS
from sennit.program.step import NO_UNIT


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


@dataclass(eq=False, slots=True)
class Snapshot:
    """The state, after a node's last token, of the tracks that can't be shared page by page."""

    units: dict[int, list[int]]
    is_fork: bool  # different prompts are expected to go on from here
    worth: float = 0.0  # tokens saved per byte


@dataclass(eq=False, slots=True)
class Node:
    """A run of tokens within one page. Each of its pages is filled at least up to `end`."""

    parent: Node | None
    key: int | CacheKey | None  # in the parent's children: the first token, or a root's cache key
    tokens: list[int]
    end: int
    pages: dict[int, int] = field(default_factory=dict)  # by track
    children: dict[int | CacheKey | None, Node] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    pins: int = 0
    last_use: tuple[float, int] = (0.0, 0)  # the tree's floor at the time, and a serial number
    ticket: int | None = None  # of its current entry in the eviction queue

    @property
    def start(self) -> int:
        return self.end - len(self.tokens)

    def lineage(self) -> Iterator[Node]:
        """This node and its ancestors, without the root."""
        node = self
        while node.tokens and node.parent is not None:
            yield node
            node = node.parent


class PrefixTree:
    """Eviction is GreedyDual-Size: an entry ranks at the floor of its last use plus its worth, and the floor
    rises to each evicted entry's rank. So recent entries stay, and valuable ones stay longer.
    """

    def __init__(self, pools: Sequence[Pool], page_worth: float, optional_worth: Mapping[int, float]) -> None:
        """`pools` are by track. A node may lack the pages of an optional track, or lose them while it stays."""
        self._pools = pools
        self._page_worth = page_worth
        self._optional_worth = optional_worth  # by optional track
        self._top = Node(None, None, [], 0, pins=1)
        self._floor = 0.0
        self._serial = itertools.count(1)
        self._queue: list[tuple[float, int, int, Node]] = []
        self._compact_at = 1024

    def root(self, key: CacheKey) -> Node:
        """The empty prefix under a key, pinned."""
        if key not in self._top.children:
            self._top.children[key] = Node(self._top, key, [], 0)
        return self.pin(self._top.children[key])

    def match(self, root: Node, tokens: list[int], limit: int) -> tuple[list[Node], int]:
        """The nodes that the first `limit` tokens pass through, the last maybe in part, and how far."""
        path: list[Node] = []
        node, length = root, 0
        while length == node.end and length < limit and (child := node.children.get(tokens[length])):
            run = tokens[length : min(child.end, limit)]
            length += len(run) if run == child.tokens else common_length(run, child.tokens)
            path.append(node := child)
        return path, length

    def extend(self, node: Node, tokens: list[int], end: int, tables: Mapping[int, list[int]]) -> Node:
        """Walk from the pinned `node` down to `end`, adding what is missing. The pin moves along."""
        origin = node
        while node.end < end:
            page_index = node.end // PAGE_TOKENS
            run = tokens[node.end : min(end, (page_index + 1) * PAGE_TOKENS)]
            child = node.children.get(run[0])
            if child is None:
                child = node.children[run[0]] = Node(node, run[0], run, node.end + len(run))
            elif run != child.tokens:
                child = self.split(child, node.end + common_length(run, child.tokens))
            for track, table in tables.items():
                if track not in child.pages and page_index < len(table) and table[page_index] != NO_UNIT:
                    self._adopt(child, track, table[page_index])
            node = child
        self.pin(node)
        self.unpin(origin)
        return node

    def split(self, node: Node, position: int) -> Node:
        """The node that ends at `position`, cut from the front of `node` if need be."""
        if position == node.end:
            return node
        assert node.parent is not None
        cut = position - node.start
        pages = {track: self._pools[track].retain(page) for track, page in node.pages.items()}
        upper = Node(node.parent, node.key, node.tokens[:cut], position, pages, last_use=node.last_use)
        node.parent.children[node.key] = upper
        node.parent, node.key, node.tokens = upper, node.tokens[cut], node.tokens[cut:]
        upper.children[node.key] = node
        self._enqueue(upper)
        return upper

    def pin(self, node: Node) -> Node:
        """Keep the node, and so its ancestors, in the tree. Their snapshots can still be evicted."""
        node.pins += 1
        return node

    def unpin(self, node: Node) -> None:
        node.pins -= 1
        if node.snapshot is None:
            self.touch(node)

    def touch(self, node: Node) -> None:
        node.last_use = (self._floor, next(self._serial))
        self._enqueue(node)

    def demote(self, node: Node) -> None:
        """Put the node's snapshot first in line."""
        node.last_use = (-float("inf"), next(self._serial))
        self._enqueue(node)

    def evict(self) -> bool:
        """Drop the lowest-ranked optional pages, snapshot or leaf. False if there is none."""
        while self._queue:
            rank, _, ticket, node = heapq.heappop(self._queue)
            if ticket != node.ticket or not self._is_evictable(node):
                continue
            self._floor = max(self._floor, rank)
            if tracks := self._optional_tracks(node):
                self.release({track: [node.pages.pop(track)] for track in tracks})
                self._enqueue(node)
            elif node.snapshot is None:
                self._remove(node)
            else:
                self._drop_snapshot(node)
                self._enqueue(node)
            return True
        return False

    def drop(self, key: CacheKey) -> None:
        """Remove all that is cached under a key, apart from what is pinned."""
        nodes = [self._top.children[key]] if key in self._top.children else []
        for node in nodes:
            nodes.extend(node.children.values())
        for node in reversed(nodes):
            self._drop_snapshot(node)
            if not (node.children or node.pins) and node.parent is not None:
                self._remove(node)

    def release(self, units: Mapping[int, list[int]]) -> None:
        for track, track_units in units.items():
            for unit in track_units:
                self._pools[track].release(unit)

    def _adopt(self, node: Node, track: int, page: int) -> None:
        # The page also holds the earlier rows, so ancestors within it can let go of their shorter copies.
        pool, page_start = self._pools[track], node.start // PAGE_TOKENS * PAGE_TOKENS
        for holder in itertools.takewhile(lambda holder: holder.start >= page_start, node.lineage()):
            previous = holder.pages.get(track)
            holder.pages[track] = pool.retain(page)
            if previous is not None:
                pool.release(previous)
            elif track in self._optional_worth:
                self.touch(holder)

    def _optional_tracks(self, node: Node) -> list[int]:
        return [track for track in node.pages if track in self._optional_worth]

    def _is_evictable(self, node: Node) -> bool:
        return (
            node.snapshot is not None or not (node.children or node.pins) or bool(self._optional_tracks(node))
        )

    def _enqueue(self, node: Node) -> None:
        if not self._is_evictable(node):
            return
        if not node.tokens:  # an empty root holds no memory, so no eviction would ever reach it
            self._remove(node)
            return
        floor, serial = node.last_use
        node.ticket = next(self._serial)
        worth = self._page_worth if node.snapshot is None else node.snapshot.worth
        if tracks := self._optional_tracks(node):
            worth = self._optional_worth[tracks[0]]
        heapq.heappush(self._queue, (floor + worth, serial, node.ticket, node))
        if len(self._queue) > self._compact_at:
            self._queue = sorted(entry for entry in self._queue if entry[2] == entry[3].ticket)
            self._compact_at = 2 * len(self._queue) + 1024

    def _drop_snapshot(self, node: Node) -> None:
        if node.snapshot is not None:
            self.release(node.snapshot.units)
            node.snapshot = None

    def _remove(self, node: Node) -> None:
        parent = node.parent
        assert parent is not None
        self.release({track: [page] for track, page in node.pages.items()})
        del parent.children[node.key]
        node.parent = node.ticket = None
        if parent.snapshot is None:
            parent.last_use = max(parent.last_use, node.last_use)
            self._enqueue(parent)
