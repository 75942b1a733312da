"""The units that one sequence holds in one pool."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from sennit.cache.pool import Pool
from sennit.program.limits import PAGE_TOKENS, count_pages
from sennit.program.step import NO_UNIT, state_table

Allocate = Callable[[Pool], int | None]


class Holding(ABC):
    """One sequence's units on one track. Each step calls `reserve`, runs, and then calls `advance`.

    It has a reference to every unit in `units()`, and a step writes only those that nobody else has.
    """

    # Rows that stay for good are shared page by page. Any other state resumes only from a snapshot.
    needs_snapshot = False
    __slots__ = ("copy", "num_sent", "pool", "table")

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.table: list[int] = []  # what the kernels read
        self.num_sent = 0  # leading entries of the table that the executor already has
        self.copy: tuple[int, int] | None = None  # units to copy, source first, before the next step

    @abstractmethod
    def resume(self, position: int, units: list[int]) -> None:
        """Start at `position` from cached units, which are shared and so never written.

        They are those of a snapshot, or else one for each page so far.
        """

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

    def reserve_guess(self, start: int, position: int, allocate: Allocate) -> bool:
        """Get ready to compute one token, after guesses from `start` on. The state at `start` must stay."""
        return self.reserve_draft(start, position + 1, allocate)

    def acceptance_table(self, num_accepted: int) -> list[int]:
        """For the plan that applies accepted tokens to state. Rows need none: they are in place already."""
        return []

    def capture(self, position: int, allocate: Allocate) -> list[int] | None:
        """New references to the state at `position`, which is now or within the reserved step."""
        return []

    def snapshot_size(self, position: int) -> int:
        """How many units `capture` gives. The last ends at `position`, and the others with the pages before."""
        return 0

    def release(self) -> None:
        for unit in self.units():
            self.pool.release(unit)


class Pages(Holding):
    __slots__ = ("_borrowed", "_num_dropped")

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
        self.num_sent = len(self.table)
        if self._borrowed is not None:
            self.pool.release(self._borrowed)
            self._borrowed = self.copy = None

    def units(self) -> list[int]:
        return [unit for unit in (*self.table, self._borrowed) if unit is not None and unit != NO_UNIT]

    def _drop_before(self, page: int) -> None:
        """The executor isn't told, since no step reads these entries again."""
        while self._num_dropped < page:
            self.pool.release(self.table[self._num_dropped])
            self.table[self._num_dropped] = NO_UNIT
            self._num_dropped += 1


class StateSlot(Holding):
    """A step reads the state from one slot and stores it in others, so neither resuming nor a snapshot copies."""

    needs_snapshot = True

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._position = 0
        self._snapshot: int | None = None  # the state, until the first step has run
        self._own: int | None = None
        self._guessed: int | None = None  # a drafter's state after its guesses
        self._source = NO_UNIT
        self._stores: list[tuple[int, int]] = []  # of the reserved step; the last is into the own slot

    def resume(self, position: int, units: list[int]) -> None:
        self._position, self._snapshot = position, self.pool.retain(units[0])

    def reserve(self, start: int, end: int, horizon: int, allocate: Allocate) -> bool:
        if self._own is None:
            self._own = allocate(self.pool)
        if self._own is None:
            if self._snapshot is None or self.pool.is_shared(self._snapshot):
                return False
            self._own, self._snapshot = self._snapshot, None  # evicted from the tree, so it is ours alone
        self._source = self._current() if start else NO_UNIT
        self._stores = [(end - start, self._own)]
        self.table = state_table(self._source, self._stores)
        return True

    def reserve_draft(self, start: int, end: int, allocate: Allocate) -> bool:
        return True  # the step still stores the state that precedes the draft

    def reserve_guess(self, start: int, position: int, allocate: Allocate) -> bool:
        if self._guessed is None:
            self._guessed = allocate(self.pool)
        if self._guessed is None:
            return False
        self.table = state_table(
            self._current() if position == start else self._guessed, [(1, self._guessed)]
        )
        return True

    def acceptance_table(self, num_accepted: int) -> list[int]:
        assert self._own is not None
        return state_table(self._own, [(num_accepted, self._own)])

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
        self._stores.insert(-1, (position - self._position, slot))
        self.table = state_table(self._source, self._stores)
        return [slot]

    def snapshot_size(self, position: int) -> int:
        return 1

    def units(self) -> list[int]:
        return [unit for unit in (self._snapshot, self._own, self._guessed) if unit is not None]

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

    def snapshot_size(self, position: int) -> int:
        return count_pages(position) - self._first_page(position)

    def _first_page(self, position: int) -> int:
        return self._first_key(position) // PAGE_TOKENS


class TapPages(Pages):
    """Rows that are stored but never attended to, in the pages asked for. Once full, a page is the tree's."""

    def __init__(self, pool: Pool, asked_pages: range) -> None:
        super().__init__(pool)
        self.table = [NO_UNIT] * asked_pages.start
        self._asked = asked_pages
        self._num_dropped = asked_pages.start

    def resume(self, position: int, units: list[int]) -> None:
        units = units[self._asked.start : self._asked.stop]
        self.table += [self.pool.retain(unit) for unit in units]
        if units and position < len(self.table) * PAGE_TOKENS:
            self._borrowed = self.table.pop()

    def reserve(self, start: int, end: int, horizon: int, allocate: Allocate) -> bool:
        return super().reserve(start, end, min(end, self._asked.stop * PAGE_TOKENS), allocate)

    def advance(self, position: int) -> None:
        super().advance(position)
        self._drop_before(min(position // PAGE_TOKENS, self._asked.stop))
