"""What a layer stores for each sequence. The cache sees these specs and never a model's config."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from sennit._native import PAGE_TOKENS
from sennit.cache.holdings import Holding, Pages, StateSlot, WindowPages
from sennit.cache.pool import Pool


def count_pages(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Window:
    """Which earlier keys a query sees: the last `sliding`, or those of its own `chunk`. Zero is no limit."""

    sliding: int = 0
    chunk: int = 0

    @property
    def size(self) -> int | None:
        return min(filter(None, (self.sliding, self.chunk)), default=None)

    def first_key(self, position: int) -> int:
        earliest = position + 1 - self.sliding if self.sliding else 0
        return max(earliest, position - position % self.chunk if self.chunk else 0)


@dataclass(frozen=True)
class CacheSpec(ABC):
    """A unit is a page of rows or one recurrent state. `layer_bytes` is one layer's share of a unit."""

    kind: str
    layer_bytes: int
    shape: tuple[int, ...]  # of one token's keys or of the state
    is_paged: ClassVar[bool] = True

    @abstractmethod
    def units_for(self, num_tokens: int, step_tokens: int) -> int:
        """The most units that a sequence holds while it grows to `num_tokens`, `step_tokens` at a time."""

    @abstractmethod
    def holding(self, pool: Pool) -> Holding:
        """An empty holding for a new sequence."""

    def unit_bytes(self, num_layers: int) -> int:
        size = self.layer_bytes * num_layers
        # Large pages a power of two apart would all fall into the same sets of the CPU's caches.
        return size + 4096 if size >= 1 << 19 and size % 8192 == 0 else size


@dataclass(frozen=True)
class PagedSpec(CacheSpec):
    """A row for every token: full attention, or an MLA latent."""

    def units_for(self, num_tokens: int, step_tokens: int) -> int:
        return count_pages(num_tokens)

    def holding(self, pool: Pool) -> Holding:
        return Pages(pool)


@dataclass(frozen=True)
class WindowSpec(CacheSpec):
    """A row for every token that is still in the window."""

    window: Window

    def units_for(self, num_tokens: int, step_tokens: int) -> int:
        span = (self.window.size or num_tokens) + step_tokens - 1
        return min(count_pages(num_tokens), count_pages(span - 1) + 1)

    def holding(self, pool: Pool) -> Holding:
        return WindowPages(pool, self.window.first_key)


@dataclass(frozen=True)
class StateSpec(CacheSpec):
    """One recurrent state, however long the sequence."""

    is_paged: ClassVar[bool] = False

    def units_for(self, num_tokens: int, step_tokens: int) -> int:
        return 1

    def holding(self, pool: Pool) -> Holding:
        return StateSlot(pool)

    def unit_bytes(self, num_layers: int) -> int:
        return self.layer_bytes * num_layers


@dataclass
class CacheGroup:
    """Layers with equal specs, which share a pool. Each unit holds all of them, one after another."""

    spec: CacheSpec
    num_layers: int = 0

    @property
    def unit_bytes(self) -> int:
        return self.spec.unit_bytes(self.num_layers)

    def bytes_for(self, num_tokens: int, step_tokens: int = 1) -> int:
        return self.spec.units_for(num_tokens, step_tokens) * self.unit_bytes


@dataclass(frozen=True)
class CacheLayer:
    """Where one layer's state lies: which of a sequence's tables names its units, and where in a unit."""

    spec: CacheSpec
    track: int
    offset: int


@dataclass
class CacheLayout:
    groups: list[CacheGroup] = field(default_factory=list)
    layers: list[CacheLayer] = field(default_factory=list)
    # Taps are a store-only group apart from these. Requests choose their layers, so its unit is one layer's page.
    num_tap_points: int = 0
    tap_page_bytes: int = PAGE_TOKENS

    def declare_taps(self, num_points: int, row_bytes: int) -> None:
        self.num_tap_points, self.tap_page_bytes = num_points, PAGE_TOKENS * row_bytes

    def declare(self, spec: CacheSpec) -> CacheLayer:
        specs = [group.spec for group in self.groups]
        if spec not in specs:
            specs.append(spec)
            self.groups.append(CacheGroup(spec))
        track = specs.index(spec)
        group = self.groups[track]
        group.num_layers += 1
        self.layers.append(CacheLayer(spec, track, (group.num_layers - 1) * spec.layer_bytes))
        return self.layers[-1]
