"""What a layer stores for each sequence. The cache sees these specs and never a model's config."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from sennit.cache.holdings import Holding, Pages, StateSlot, TapPages, WindowPages
from sennit.cache.pool import Pool
from sennit.cache.reservations import OwnSlot, PageRing, Reservation
from sennit.program.buffers import CacheSlice
from sennit.program.formats import Window as Window
from sennit.program.limits import PAGE_TOKENS, count_pages


@dataclass(frozen=True)
class CacheSpec(ABC):
    """A unit is a page of rows or one recurrent state. `layer_bytes` is one layer's share of a unit."""

    kind: str
    layer_bytes: int
    shape: tuple[int, ...]  # of one token's keys or of the state
    # No op reads it back. A sequence holds it only for the layers that it asks for, so each has a track.
    is_optional: ClassVar[bool] = False

    @abstractmethod
    def units_for(self, num_tokens: int, step_tokens: int) -> int:
        """The most units that any sequence needs while it grows to `num_tokens`, `step_tokens` at a time."""

    @abstractmethod
    def holding(self, pool: Pool, asked_pages: range) -> Holding:
        """An empty holding for a new sequence. Only an optional spec limits itself to `asked_pages`."""

    def reservation(self) -> Reservation:
        return PageRing(self.units_for, self.shape)

    def unit_bytes(self, num_layers: int) -> int:
        size = self.layer_bytes * num_layers
        # Large pages a power of two apart would all fall into the same sets of the CPU's caches.
        return size + 4096 if size >= 1 << 19 and size % 8192 == 0 else size


@dataclass(frozen=True)
class PagedSpec(CacheSpec):
    """A row for every token: full attention, or an MLA latent."""

    def units_for(self, num_tokens: int, step_tokens: int) -> int:
        return count_pages(num_tokens)

    def holding(self, pool: Pool, asked_pages: range) -> Holding:
        return Pages(pool)


@dataclass(frozen=True)
class WindowSpec(CacheSpec):
    """A row for every token that is still in the window."""

    window: Window

    def units_for(self, num_tokens: int, step_tokens: int) -> int:
        span = (self.window.size or num_tokens) + step_tokens - 1
        return min(count_pages(num_tokens), count_pages(span - 1) + 1)

    def holding(self, pool: Pool, asked_pages: range) -> Holding:
        return WindowPages(pool, self.window.first_key)


@dataclass(frozen=True)
class StateSpec(CacheSpec):
    """One recurrent state, however long the sequence."""

    def units_for(self, num_tokens: int, step_tokens: int) -> int:
        return 1

    def holding(self, pool: Pool, asked_pages: range) -> Holding:
        return StateSlot(pool)

    def reservation(self) -> Reservation:
        return OwnSlot(self.shape)

    def unit_bytes(self, num_layers: int) -> int:
        return self.layer_bytes * num_layers


@dataclass(frozen=True)
class TapSpec(CacheSpec):
    """Hidden states: a row of float32 for each token that a request asks for."""

    is_optional: ClassVar[bool] = True

    @classmethod
    def of_width(cls, hidden_size: int) -> "TapSpec":
        return cls("hidden", PAGE_TOKENS * 4 * hidden_size, (hidden_size,))

    def units_for(self, num_tokens: int, step_tokens: int) -> int:
        return 0

    def holding(self, pool: Pool, asked_pages: range) -> Holding:
        return TapPages(pool, asked_pages)

    def unit_bytes(self, num_layers: int) -> int:
        return self.layer_bytes


@dataclass(frozen=True)
class FeedSpec(PagedSpec):
    """What a draft head reads: a row of float32 for every token, with no gap between pages."""

    @classmethod
    def of_width(cls, hidden_size: int) -> "FeedSpec":
        return cls("draft input", PAGE_TOKENS * 4 * hidden_size, (hidden_size,))

    def unit_bytes(self, num_layers: int) -> int:
        return self.layer_bytes


@dataclass(eq=False)
class CacheGroup:
    """Layers with equal specs, which share a pool."""

    spec: CacheSpec
    num_layers: int = 0
    num_sharing_layers: int = 0  # which store nothing, and read what one of the others stores

    @property
    def unit_bytes(self) -> int:
        return self.spec.unit_bytes(self.num_layers)

    def bytes_for(self, num_tokens: int, step_tokens: int = 1) -> int:
        return self.spec.units_for(num_tokens, step_tokens) * self.unit_bytes


@dataclass
class CacheLayout:
    """Every layer's state. A group's layers lie one after another in each unit, and so share one track.

    The layers of an optional group instead have a track each, and a unit holds one of them.
    """

    groups: list[CacheGroup] = field(default_factory=list)
    tracks: list[CacheGroup] = field(default_factory=list)
    layers: list[CacheSlice] = field(default_factory=list)  # in the order of declaring

    @property
    def required_tracks(self) -> dict[int, CacheGroup]:
        """Those that every sequence holds."""
        tracks = enumerate(self.tracks)
        return {
            track: group for track, group in tracks if group in self.groups and not group.spec.is_optional
        }

    def beside(self) -> "CacheLayout":
        """For a drafter: groups of its own, whose tracks are numbered together with these."""
        return CacheLayout(tracks=self.tracks)

    def declare(self, spec: CacheSpec) -> CacheSlice:
        group = next((group for group in self.groups if group.spec == spec), None)
        if group is None:
            group = CacheGroup(spec)
            self.groups.append(group)
        if spec.is_optional or not group.num_layers:
            layer = CacheSlice(len(self.tracks), 0, spec.layer_bytes)
            self.tracks.append(group)
        else:
            layer = CacheSlice(
                self.tracks.index(group), group.num_layers * spec.layer_bytes, spec.layer_bytes
            )
        group.num_layers += 1
        self.layers.append(layer)
        return layer

    def share(self, layer: CacheSlice) -> None:
        self.tracks[layer.track].num_sharing_layers += 1
