"""Pools of equal units that draw on one budget of committed memory."""

import heapq
import mmap
import weakref

from sennit.program.protocols import Backend
from sennit.system import huge_page_bytes

_SLABS_PER_BUDGET = 128
_HUGE_PAGE_BYTES = 2 << 20


class Budget:
    """Counts committed memory in slabs. A slab is a huge page unless the budget is too small for that."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        wanted = 1 << max(limit_bytes // _SLABS_PER_BUDGET, 1).bit_length() - 1
        # Slabs of 2 MiB get huge pages. Where those are larger, touching one slab would commit many.
        largest = _HUGE_PAGE_BYTES if huge_page_bytes() <= _HUGE_PAGE_BYTES else _HUGE_PAGE_BYTES // 2
        self.slab_bytes = min(max(wanted, mmap.PAGESIZE), largest)
        self.max_slabs = limit_bytes // self.slab_bytes
        self.live_slabs = 0
        self.pools: list[Pool] = []

    def round_up(self, num_bytes: int) -> int:
        return -(-num_bytes // self.slab_bytes) * self.slab_bytes

    @property
    def free_bytes(self) -> int:
        return (self.max_slabs - self.live_slabs) * self.slab_bytes

    @property
    def committed_bytes(self) -> int:
        return (self.live_slabs + sum(len(pool.idle_slabs) for pool in self.pools)) * self.slab_bytes

    def trim(self, limit_bytes: int) -> None:
        """Return idle slabs to the system until at most `limit_bytes` are committed, or none is idle."""
        for pool in self.pools:
            while pool.idle_slabs and self.committed_bytes > limit_bytes:
                pool.decommit(pool.idle_slabs.pop())


class Pool:
    """Reference-counted units in address space of their own, so any pool can grow to the whole budget.

    A slab without live units stays committed, which saves faulting it in again, until another pool needs
    the memory.
    """

    def __init__(self, budget: Budget, unit_bytes: int, backend: Backend) -> None:
        self.budget = budget
        self.unit_bytes = unit_bytes
        self.capacity = max(budget.limit_bytes // unit_bytes, 1)
        self.idle_slabs: set[int] = set()
        self.memory = backend.pool_memory(self.capacity, unit_bytes, budget.slab_bytes)
        self._references: list[int] = []
        self._free: list[int] = []  # a heap: low units first keeps the live ones in few slabs
        self._slab_users: dict[int, int] = {}
        budget.pools.append(weakref.proxy(self))  # a cycle would keep the memory until a collection

    @property
    def num_live(self) -> int:
        return len(self._references) - len(self._free)

    def allocate(self) -> int | None:
        """A unit with one reference and arbitrary contents, or None if the budget doesn't allow it."""
        unit = self._free[0] if self._free else len(self._references)
        slabs = self._slabs(unit)
        num_new = sum(slab not in self._slab_users for slab in slabs)
        if unit == self.capacity or self.budget.live_slabs + num_new > self.budget.max_slabs:
            return None
        if self._free:
            self._references[heapq.heappop(self._free)] = 1
        else:
            self._references.append(1)
        for slab in slabs:
            self._slab_users[slab] = self._slab_users.get(slab, 0) + 1
            self.idle_slabs.discard(slab)
        self.budget.live_slabs += num_new
        self.budget.trim(self.budget.limit_bytes)
        return unit

    def retain(self, unit: int) -> int:
        self._references[unit] += 1
        return unit

    def is_shared(self, unit: int) -> bool:
        return self._references[unit] > 1

    def release(self, unit: int) -> None:
        self._references[unit] -= 1
        if self._references[unit]:
            return
        heapq.heappush(self._free, unit)
        for slab in self._slabs(unit):
            self._slab_users[slab] -= 1
            if not self._slab_users[slab]:
                del self._slab_users[slab]
                self.idle_slabs.add(slab)
                self.budget.live_slabs -= 1

    def decommit(self, slab: int) -> None:
        self.memory.release(slab * self.budget.slab_bytes, self.budget.slab_bytes)

    def reset(self) -> None:
        """Forget every unit, whatever state the counts are in. The budget's own count is the caller's."""
        self.idle_slabs.update(self._slab_users)
        self._references, self._free, self._slab_users = [], [], {}

    def _slabs(self, unit: int) -> range:
        size = self.budget.slab_bytes
        return range(unit * self.unit_bytes // size, ((unit + 1) * self.unit_bytes - 1) // size + 1)
