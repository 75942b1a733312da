"""The units that one sequence holds in one pool."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from sennit._native import PAGE_TOKENS
from sennit.cache.pool import Pool

Allocate = Callable[[Pool], int | None]
NO_UNIT = -1  # as the native tables spell it


class Holding(ABC):
    # Rows that stay for good are shared page by page. Any other state resumes only from a snapshot.
    needs_snapshot = False

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.table: list[int] = []  # what the kernels read
        self.copy: tuple[int, int] | None = None  # units to copy, source first, before the next step

    @abstractmethod
    def resume(self, position: int, units: list[int]) -> None:
        """Start at `position` from cached units, which are shared and so never written."""

    @abstractmethod
    def reserve(self, start: int, end: int, horizon: int, allocate: Allocate) -> bool:
        """Get ready to compute tokens `start` to `end` of at least `horizon`. False if memory runs out."""

    @abstractmethod
    def advance(self, position: int) -> None:
        """The step has run: let go of what the tokens from `position` on don't need."""

    @abstractmethod
    def units(self) -> list[int]:
        """Every unit that this holding has a reference to."""

    def reserve_draft(self, start: int, end: int, allocate: Allocate) -> bool:
        """Lengthen the reserved step to `end`, with tokens that may be rejected."""
        return self.reserve(start, end, end, allocate)

    def acceptance_table(self, num_accepted: int) -> list[int]:
        """For the plan that applies accepted tokens to state. Rows need none: they are in place already."""
        return []

    def capture(self, position: int, allocate: Allocate) -> list[int] | None:
        """New references to the state at `position`, which is now or within the reserved step."""
        return []

    def release(self) -> None:
        for unit in self.units():
            self.pool.release(unit)


class Pages(Holding):
    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._borrowed: int | None = None  # a shared page that the next token falls into
        self._num_dropped = 0

    def resume(self, position: int, units: list[int]) -> None:
        self.table = [self.pool.retain(unit) for unit in units]
        if position % PAGE_TOKENS:
            self._borrowed = self.table.pop()

    def reserve(self, start: int, end: int, horizon: int, allocate: Allocate) -> bool:
        while len(self.table) * PAGE_TOKENS < horizon:
            page = allocate(self.pool)
            if page is None:
                return False
            self.table.append(page)
            if self._borrowed is not None and self.copy is None:
                self.copy = (self._borrowed, page)
        return True

    def advance(self, position: int) -> None:
        if self._borrowed is not None:
            self.pool.release(self._borrowed)
            self._borrowed = self.copy = None

    def units(self) -> list[int]:
        return [unit for unit in (*self.table, self._borrowed) if unit is not None and unit != NO_UNIT]

    def _drop_before(self, page: int) -> None:
        while self._num_dropped < page:
            self.pool.release(self.table[self._num_dropped])
            self.table[self._num_dropped] = NO_UNIT
            self._num_dropped += 1


class StateSlot(Holding):
    """A step reads the state from one slot and stores it in others, so neither resuming nor a snapshot copies.

    The table is the slot to start from, then an (offset into the step, slot) pair for each store.
    """

    needs_snapshot = True

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._position = 0
        self._snapshot: int | None = None  # the state, until the first step has run
        self._own: int | None = None

    def resume(self, position: int, units: list[int]) -> None:
        self._position, self._snapshot = position, self.pool.retain(units[0])

    def reserve(self, start: int, end: int, horizon: int, allocate: Allocate) -> bool:
        if self._own is None:
            self._own = allocate(self.pool)
        if self._own is None:
            if self._snapshot is None or self.pool.is_shared(self._snapshot):
                return False
            self._own, self._snapshot = self._snapshot, None  # evicted from the tree, so it is ours alone
        self.table = [self._current() if start else NO_UNIT, end - start, self._own]
        return True

    def reserve_draft(self, start: int, end: int, allocate: Allocate) -> bool:
        return True  # the step still stores the state that precedes the draft

    def acceptance_table(self, num_accepted: int) -> list[int]:
        return [self.table[-1], num_accepted, self.table[-1]]

    def advance(self, position: int) -> None:
        self._position = position
        if self._snapshot is not None:
            self.pool.release(self._snapshot)
            self._snapshot = None

    def capture(self, position: int, allocate: Allocate) -> list[int] | None:
        if position == self._position:  # the lease is closing, so the slot is never written again
            return [self.pool.retain(self._current())]
        if (slot := allocate(self.pool)) is None:
            return None
        self.table[-2:-2] = [position - self._position, slot]
        return [slot]

    def units(self) -> list[int]:
        return [unit for unit in (self._snapshot, self._own) if unit is not None]

    def _current(self) -> int:
        return self.units()[0]


class WindowPages(Pages):
    """Only the pages that the next token can see. A snapshot is another reference to those of its position."""

    needs_snapshot = True

    def __init__(self, pool: Pool, first_key: Callable[[int], int]) -> None:
        super().__init__(pool)
        self._first_key = first_key

    def resume(self, position: int, units: list[int]) -> None:
        super().resume(position, units)
        self._num_dropped = self._first_page(position)
        self.table[:0] = [NO_UNIT] * self._num_dropped

    def reserve(self, start: int, end: int, horizon: int, allocate: Allocate) -> bool:
        return super().reserve(start, end, end, allocate)

    def advance(self, position: int) -> None:
        super().advance(position)
        self._drop_before(self._first_page(position))

    def capture(self, position: int, allocate: Allocate) -> list[int] | None:
        pages = self.table[self._first_page(position) : -(-position // PAGE_TOKENS)]
        return [self.pool.retain(page) for page in pages]

    def _first_page(self, position: int) -> int:
        return self._first_key(position) // PAGE_TOKENS


class TapPages(Pages):
    """Rows that are stored but never attended to, in pages `first` up to `end`. Once full, a page is the tree's."""

    def __init__(self, pool: Pool, first: int, end: int) -> None:
        super().__init__(pool)
        self.table = [NO_UNIT] * first
        self._num_dropped, self._end = first, end

    def resume(self, position: int, units: list[int]) -> None:
        self.table += [self.pool.retain(unit) for unit in units]
        if units and position < len(self.table) * PAGE_TOKENS:
            self._borrowed = self.table.pop()

    def reserve(self, start: int, end: int, horizon: int, allocate: Allocate) -> bool:
        return super().reserve(start, end, min(end, self._end * PAGE_TOKENS), allocate)

    def advance(self, position: int) -> None:
        super().advance(position)
        self._drop_before(min(position // PAGE_TOKENS, self._end))
