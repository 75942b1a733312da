"""How each kind of state is laid out when all of a sequence's units are taken before its first step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from sennit.program.limits import PAGE_TOKENS, count_pages
from sennit.program.step import NO_UNIT, state_table


@dataclass(frozen=True)
class Extent:
    """The lengths that a sequence's room depends on."""

    num_prefilled: int  # tokens that are computed once for all the samples of a prompt
    num_tokens: int  # of prompt and longest reply together
    step_tokens: int  # the most that one step of prefill takes


class Reservation(Protocol):
    """A prompt's samples have some units in common, and each has some of its own."""

    def num_shared(self, extent: Extent) -> int: ...

    def num_own(self, extent: Extent) -> int: ...

    def table(self, extent: Extent, shared: list[int], own: list[int], chunk: range | None) -> list[int]:
        """For the step that prefills `chunk`, or else for every step of decoding."""

    def starts_from_own(self, extent: Extent) -> bool:
        """Whether decoding reads what prefill left in the first own unit."""

    def shape(self, extent: Extent) -> tuple[int, ...]:
        """Of one layer's room."""


@dataclass(frozen=True)
class PageRing:
    """A prompt's full pages are shared, and a sample has the rest to itself.

    A table names a unit for every page up to the last. Where the spec asks for fewer units than that, as a
    window's does, they repeat in a ring: a unit comes round again once its tokens are out of sight.
    """

    units_for: Callable[[int, int], int]
    key_shape: tuple[int, ...]

    def num_shared(self, extent: Extent) -> int:
        full_pages = extent.num_prefilled // PAGE_TOKENS
        return min(full_pages, self.units_for(extent.num_prefilled, extent.step_tokens))

    def num_own(self, extent: Extent) -> int:
        rest = count_pages(extent.num_tokens) - extent.num_prefilled // PAGE_TOKENS
        return min(rest, self.units_for(extent.num_tokens, 1))

    def table(self, extent: Extent, shared: list[int], own: list[int], chunk: range | None) -> list[int]:
        first_own = extent.num_prefilled // PAGE_TOKENS
        return [
            shared[page % len(shared)] if page < first_own else own[(page - first_own) % len(own)]
            for page in range(count_pages(extent.num_tokens))
        ]

    def starts_from_own(self, extent: Extent) -> bool:
        return extent.num_prefilled % PAGE_TOKENS > 0

    def shape(self, extent: Extent) -> tuple[int, ...]:
        heads, width = self.key_shape
        num_pages = self.num_shared(extent) + self.num_own(extent)
        return heads, num_pages * PAGE_TOKENS, width


@dataclass(frozen=True)
class OwnSlot:
    """One recurrent state for each sample."""

    state_shape: tuple[int, ...]

    def num_shared(self, extent: Extent) -> int:
        return 0

    def num_own(self, extent: Extent) -> int:
        return 1

    def table(self, extent: Extent, shared: list[int], own: list[int], chunk: range | None) -> list[int]:
        [slot] = own
        if chunk is None:
            return state_table(slot, [(1, slot)])
        return state_table(slot if chunk.start else NO_UNIT, [(len(chunk), slot)])

    def starts_from_own(self, extent: Extent) -> bool:
        return True

    def shape(self, extent: Extent) -> tuple[int, ...]:
        return self.state_shape
