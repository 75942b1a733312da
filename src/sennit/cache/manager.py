"""Gives sequences their cache: what the prefix tree already has, then new units from the pools."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from sennit.cache.holdings import Holding
from sennit.cache.key import CacheKey
from sennit.cache.pool import Budget, Pool
from sennit.cache.specs import CacheLayout
from sennit.cache.tree import Node, PrefixTree, Snapshot
from sennit.program.limits import PAGE_TOKENS
from sennit.program.protocols import Backend, PoolMemory
from sennit.program.step import NO_UNIT

# Recomputing fewer tokens than this is cheaper than a snapshot, or than waiting for another request.
MIN_SHARED_TOKENS = 16


@dataclass(frozen=True)
class OptionalRows:
    """The optional tracks that a sequence stores, and in which of its pages."""

    tracks: tuple[int, ...] = ()
    pages: range = range(0)


_NOTHING = OptionalRows()


@dataclass(eq=False, slots=True)
class Lease:
    """One running sequence's part of the cache, from `CacheManager.open` to `close`.

    Between steps, its holdings have the state after exactly `num_computed` tokens, and `node` ends at or
    before that.
    """

    tokens: list[int]  # the sequence's own list, which grows
    key: CacheKey
    holdings: dict[int, Holding]  # by track
    asked: OptionalRows
    node: Node  # pinned; the tree knows the tokens up to its end
    num_computed: int = 0
    num_reused: int = 0  # where it started
    is_private: bool = False  # the tree gets nothing before it closes, and so pins nothing
    # Positions where a snapshot would be useful, and whether each is a fork.
    snapshot_points: dict[int, bool] = field(default_factory=dict)
    captures: list[tuple[int, Snapshot]] = field(default_factory=list)  # that the reserved step will fill


class Backing(Protocol):
    """Storage behind the tree. It holds references to units while it moves their contents."""

    @property
    def restoring_bytes(self) -> int:
        """The memory that it is filling for a sequence that has yet to start."""

    def save(self, lease: Lease, stops: Iterable[Node]) -> None:
        """The tree has the lease's tokens up to its node. A later sequence may want to resume at the `stops`."""

    def end_lease(self, lease: Lease) -> None: ...

    def give_way(self) -> bool:
        """Drop one transfer, and release its units. False if there is none."""

    def forget(self) -> None:
        """Touch no unit again. The pools are about to be reset."""


class Guest(Protocol):
    """A drafter. It has a lease of its own beside some of the manager's, in a manager from `beside`."""

    def end_lease(self, lease: Lease) -> None: ...

    def give_way(self) -> bool:
        """Close one of its leases. False if there is none."""

    def forget(self) -> None:
        """The pools have been reset, and the tree is a new one."""


def held_bytes(leases: Iterable[Lease]) -> int:
    """A unit that several leases share counts once."""
    units: dict[Pool, set[int]] = {}
    for lease in leases:
        for holding in lease.holdings.values():
            units.setdefault(holding.pool, set()).update(holding.units())
    return sum(len(held) * pool.unit_bytes for pool, held in units.items())


def sequence_bytes(layout: CacheLayout, budget: Budget, num_tokens: int, step_tokens: int) -> int:
    """The budget that one sequence needs to reach `num_tokens`."""
    return sum(budget.round_up(group.bytes_for(num_tokens, step_tokens)) for group in layout.groups)


def sufficient_budget(layout: CacheLayout, num_tokens: int, step_tokens: int) -> int:
    # A larger budget has larger slabs, and so may round each pool up further.
    size = 1
    while size < (needed := sequence_bytes(layout, Budget(size), num_tokens, step_tokens)):
        size = needed
    return size


class CacheManager:
    """Decides who holds which units. It never touches their contents.

    A live unit is held by leases, by the prefix tree or by its backing, and those two give way to any lease that
    needs room. Committed memory never exceeds the budget. A step is `reserve`, maybe `reserve_draft` and
    `plan_snapshots`, the run, and `commit`; leases open and close only between steps.
    """

    def __init__(self, layout: CacheLayout, budget_bytes: int, backend: Backend) -> None:
        self.budget = Budget(budget_bytes)
        groups = dict.fromkeys(layout.tracks)  # a drafter's too
        self.group_pools = {group: Pool(self.budget, group.unit_bytes, backend) for group in groups}
        self.pools = [self.group_pools[group] for group in layout.tracks]  # by track
        self._serve(layout)
        self.reset()

    def beside(self, layout: CacheLayout) -> "CacheManager":
        """A manager for a drafter's tracks, in the same budget and tree. It is valid until `reset`."""
        other = copy.copy(self)
        other._serve(layout)
        return other

    def _serve(self, layout: CacheLayout) -> None:
        self.layout = layout
        self._required_tracks = list(layout.required_tracks)
        holdings = self._new_holdings(_NOTHING)
        self.snapshot_tracks = [track for track, holding in holdings.items() if holding.needs_snapshot]
        self._empty_holdings = holdings
        self.paged_tracks = [track for track, holding in holdings.items() if not holding.needs_snapshot]
        self._token_bytes = sum(self.pools[track].unit_bytes for track in self.paged_tracks) / PAGE_TOKENS
        self.backing: Backing | None = None
        self.guest: Guest | None = None

    @property
    def memories(self) -> list[PoolMemory]:
        """By track, for compiling a program."""
        return [pool.memory for pool in self.pools]

    def reset(self) -> None:
        """Forget everything. Open leases become invalid."""
        if self.backing is not None:
            self.backing.forget()
        for pool in self.budget.pools:
            pool.reset()
        self.budget.live_slabs = 0
        # Where resuming takes a snapshot, pages beyond the last one save nothing.
        page_worth = 0.0 if self.snapshot_tracks or not self._token_bytes else 1 / self._token_bytes
        optional_worth = {
            track: 1 / (self._token_bytes + group.unit_bytes / PAGE_TOKENS)
            for track, group in enumerate(self.layout.tracks)
            if group.spec.is_optional
        }
        self.tree = PrefixTree(self.pools, page_worth, optional_worth)
        if self.guest is not None:
            self.guest.forget()

    def release(self) -> None:
        """Forget everything, and return the memory to the system."""
        self.reset()
        self.budget.trim(0)

    def open(self, tokens: list[int], key: CacheKey, limit: int, asked: OptionalRows = _NOTHING) -> Lease:
        """A lease that starts after the longest usable cached prefix, of at most `limit` tokens."""
        root = self.tree.root(key)
        lease = Lease(tokens, key, self._new_holdings(asked), asked, root)
        path, length = self.tree.match(root, tokens, limit)
        matched = length
        if asked.tracks:
            del path[self._count_with_rows(path, asked) :]
            length = min(length, path[-1].end if path else 0)
        if self.snapshot_tracks:
            while path and (path[-1].snapshot is None or path[-1].end > matched):
                path.pop()
            length = path[-1].end if path else 0
            if matched - length > MIN_SHARED_TOKENS:
                lease.snapshot_points[matched] = True
        if path:
            path[-1] = self.tree.split(path[-1], length)
            self._resume(lease, path)
            self.tree.unpin(root)
        return lease

    def pin_known(self, tokens: list[int], key: CacheKey, limit: int) -> Node:
        """The node that ends where the tree's pages for the first `limit` tokens do, with a snapshot or without."""
        root = self.tree.root(key)
        path, length = self.tree.match(root, tokens, limit)
        node = self.tree.pin(self.tree.split(path[-1], length) if path else root)
        self.tree.unpin(root)
        return node

    def snapshot_sizes(self, position: int) -> dict[int, int]:
        """By track, the number of units in a snapshot."""
        return {track: self._empty_holdings[track].snapshot_size(position) for track in self.snapshot_tracks}

    def could_fit(self, lease: Lease, others: Iterable[Lease], horizon: int) -> bool:
        """False if even an empty tree leaves no room, so that nothing is evicted in vain."""
        needed = sum(group.bytes_for(horizon) for group in self.layout.groups)
        if needed <= self.budget.free_bytes:
            return True
        others = list(others)
        needed += 0 if self.backing is None else self.backing.restoring_bytes
        for track in self._required_tracks:
            held = {unit for other in others for unit in other.holdings[track].units()}
            needed += len(held.difference(lease.holdings[track].units())) * self.pools[track].unit_bytes
        return needed <= self.budget.limit_bytes

    def reserve(self, lease: Lease, end: int, horizon: int) -> bool:
        """Make room to compute up to `end`, evicting if need be. Pages are reserved up to `horizon`."""
        for holding in lease.holdings.values():
            if not holding.reserve(lease.num_computed, end, horizon, self.allocate):
                return False
        return True

    def reserve_draft(self, lease: Lease, end: int) -> bool:
        return all(
            holding.reserve_draft(lease.num_computed, end, self.allocate)
            for holding in lease.holdings.values()
        )

    def reserve_guess(self, lease: Lease, position: int) -> bool:
        return all(
            holding.reserve_guess(lease.num_computed, position, self.allocate)
            for holding in lease.holdings.values()
        )

    def plan_snapshots(self, lease: Lease, end: int) -> None:
        """Have the reserved step capture the snapshot points that it passes, as far as memory allows."""
        for position in sorted(point for point in lease.snapshot_points if point <= end):
            is_fork = lease.snapshot_points.pop(position)
            if position > lease.num_computed and not lease.is_private:
                self._capture(lease, position, is_fork=is_fork)

    def commit(self, lease: Lease, end: int, *, publish: bool) -> None:
        """The step has run. Full pages and snapshots enter the tree, and with `publish` a partial page."""
        lease.num_computed = end
        has_news = publish or lease.captures or end // PAGE_TOKENS > lease.node.end // PAGE_TOKENS
        if has_news and not lease.is_private:
            self._publish(lease)
        for holding in lease.holdings.values():
            holding.advance(end)

    def close(self, lease: Lease, *, keep: bool = True) -> None:
        """End a lease between steps. With `keep`, all that it computed stays in the tree."""
        if self.guest is not None:
            self.guest.end_lease(lease)
        if keep and lease.num_computed:
            self._capture(lease, lease.num_computed, is_fork=False)
            self._publish(lease)
        for holding in lease.holdings.values():
            holding.release()
        self.tree.unpin(lease.node)
        if self.backing is not None:
            self.backing.end_lease(lease)

    def drop(self, key: CacheKey) -> None:
        self.tree.drop(key)

    def evict_all(self) -> None:
        while self._evict():
            pass

    def allocate(self, pool: Pool) -> int | None:
        while (unit := pool.allocate()) is None and self._evict():
            pass
        return unit

    def file(self, node: Node, snapshot: Snapshot) -> None:
        """Give a node a snapshot, with its references, unless it has one."""
        if node.snapshot is None:
            previous = next((above.end for above in node.lineage() if above.snapshot is not None), 0)
            size = sum(len(units) * self.pools[track].unit_bytes for track, units in snapshot.units.items())
            saved = node.end - previous
            snapshot.worth = saved / (size + saved * self._token_bytes + 1)
            node.snapshot = snapshot
        else:
            node.snapshot.is_fork |= snapshot.is_fork
            self.tree.release(snapshot.units)
        self.tree.touch(node)

    def _evict(self) -> bool:
        return self.tree.evict() or any(
            each is not None and each.give_way() for each in (self.backing, self.guest)
        )

    def _new_holdings(self, asked: OptionalRows) -> dict[int, Holding]:
        return {
            track: self.layout.tracks[track].spec.holding(self.pools[track], asked.pages)
            for track in (*self._required_tracks, *asked.tracks)
        }

    def _count_with_rows(self, path: list[Node], asked: OptionalRows) -> int:
        """How many of the nodes can be skipped, because they hold the rows that are asked for."""
        for index, node in enumerate(path):
            if node.start // PAGE_TOKENS in asked.pages and not node.pages.keys() >= set(asked.tracks):
                return index
        return len(path)

    def _resume(self, lease: Lease, path: list[Node]) -> None:
        last = lease.node = self.tree.pin(path[-1])
        lease.num_computed = lease.num_reused = last.end
        page_ends = [node for node in path if node.end % PAGE_TOKENS == 0 or node is last]
        for track in (*self.paged_tracks, *lease.asked.tracks):
            lease.holdings[track].resume(last.end, [node.pages.get(track, NO_UNIT) for node in page_ends])
        if lease.asked.tracks:
            for node in path:
                self.tree.touch(node)
        if last.snapshot is not None:
            for track, units in last.snapshot.units.items():
                lease.holdings[track].resume(last.end, units)
            self.tree.touch(last)
            # The conversation has moved past its earlier turns.
            for node in path[:-1]:
                if node.snapshot is not None and not node.snapshot.is_fork:
                    self.tree.demote(node)

    def _capture(self, lease: Lease, position: int, *, is_fork: bool) -> None:
        units: dict[int, list[int]] = {}
        for track in self.snapshot_tracks:
            captured = lease.holdings[track].capture(position, self.allocate)
            if captured is None:
                self.tree.release(units)
                return
            units[track] = captured
        if units or self.backing is not None:  # which finds a partial page only by its exact end
            lease.captures.append((position, Snapshot(units, is_fork)))

    def _publish(self, lease: Lease) -> None:
        tables = {track: lease.holdings[track].table for track in (*self.paged_tracks, *lease.asked.tracks)}
        stops = []
        for position, snapshot in lease.captures:
            lease.node = self.tree.extend(lease.node, lease.tokens, position, tables)
            if snapshot.units:
                self.file(lease.node, snapshot)
            stops.append(lease.node)
        lease.captures.clear()
        lease.node = self.tree.extend(lease.node, lease.tokens, lease.num_computed, tables)
        if self.backing is not None:
            self.backing.save(lease, stops)
