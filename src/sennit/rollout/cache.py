"""The static cache: every unit that a wave of rows will need, taken from the pools before its first step."""

from collections.abc import Iterator
from dataclasses import dataclass

from sennit._native import PAGE_TOKENS
from sennit.cache.holdings import NO_UNIT
from sennit.cache.manager import CacheManager
from sennit.cache.pool import Pool
from sennit.cache.specs import CacheSpec, count_pages


@dataclass(frozen=True)
class Extent:
    """The lengths that a row's room depends on."""

    num_prefilled: int  # tokens that are computed once for all the rows of a prompt
    num_tokens: int  # of prompt and longest reply together
    step_tokens: int  # the most that one step of prefill takes


@dataclass(frozen=True)
class Room:
    """One row's units, by track."""

    extent: Extent
    shared: list[list[int]]
    own: list[list[int]]


@dataclass(frozen=True)
class LayerCache:
    kind: str  # "attention", "window", "latent" or "recurrent"
    shape: tuple[int, ...]  # (rows, heads, tokens, key width), or (rows, heads, key width, value width)


class _Pages:
    """A prompt's full pages are shared, and a row has the rest to itself.

    A table names a unit for every page up to the last. Where the spec asks for fewer units than that, as a
    window's does, they repeat in a ring: a unit comes round again once its tokens are out of sight.
    """

    def __init__(self, spec: CacheSpec) -> None:
        self.spec = spec

    def num_shared(self, extent: Extent) -> int:
        full_pages = extent.num_prefilled // PAGE_TOKENS
        return min(full_pages, self.spec.units_for(extent.num_prefilled, extent.step_tokens))

    def num_own(self, extent: Extent) -> int:
        rest = count_pages(extent.num_tokens) - extent.num_prefilled // PAGE_TOKENS
        return min(rest, self.spec.units_for(extent.num_tokens, 1))

    def table(self, extent: Extent, shared: list[int], own: list[int], chunk: range | None) -> list[int]:
        first_own = extent.num_prefilled // PAGE_TOKENS
        return [
            shared[page % len(shared)] if page < first_own else own[(page - first_own) % len(own)]
            for page in range(count_pages(extent.num_tokens))
        ]

    def starts_from_own(self, extent: Extent) -> bool:
        return extent.num_prefilled % PAGE_TOKENS > 0

    def shape(self, extent: Extent) -> tuple[int, ...]:
        heads, width = self.spec.shape
        num_pages = self.num_shared(extent) + self.num_own(extent)
        return heads, num_pages * PAGE_TOKENS, width


class _State:
    """A slot for each row."""

    def __init__(self, spec: CacheSpec) -> None:
        self.spec = spec

    def num_shared(self, extent: Extent) -> int:
        return 0

    def num_own(self, extent: Extent) -> int:
        return 1

    def table(self, extent: Extent, shared: list[int], own: list[int], chunk: range | None) -> list[int]:
        if chunk is None:
            return [own[0], 1, own[0]]
        return [own[0] if chunk.start else NO_UNIT, len(chunk), own[0]]

    def starts_from_own(self, extent: Extent) -> bool:
        return True

    def shape(self, extent: Extent) -> tuple[int, ...]:
        return self.spec.shape


class StaticCache:
    """Uses a manager's pools and budget, and none of its prefix tree."""

    def __init__(self, manager: CacheManager) -> None:
        self.budget = manager.budget
        self._manager = manager
        self._tracks = [
            (_Pages if group.spec.is_paged else _State)(group.spec) for group in manager.layout.groups
        ]

    def count_units(self, extent: Extent, *, is_first: bool) -> list[int]:
        """What one more row takes from each pool. The first row of a prompt brings the shared units."""
        return [track.num_own(extent) + is_first * track.num_shared(extent) for track in self._tracks]

    def bytes_for(self, units: list[int]) -> int:
        pairs = zip(units, self._manager.pools, strict=True)
        return sum(self.budget.round_up(count * pool.unit_bytes) for count, pool in pairs)

    def layer_shapes(self, num_rows: int, extent: Extent) -> tuple[LayerCache, ...]:
        return tuple(
            LayerCache(layer.spec.kind, (num_rows, *self._tracks[layer.track].shape(extent)))
            for layer in self._manager.layout.layers
        )

    def clear(self) -> None:
        """Forget every room. The memory stays committed for the next wave."""
        self._manager.reset()

    def release(self) -> None:
        self.clear()
        self.budget.trim(0)

    def reserve(self, extent: Extent, num_rows: int) -> list[Room]:
        """Rooms for the rows of one prompt. The caller has checked `bytes_for` against the budget."""
        pairs = list(zip(self._tracks, self._manager.pools, strict=True))
        shared = [list(_take(pool, track.num_shared(extent))) for track, pool in pairs]
        return [
            Room(extent, shared, [list(_take(pool, track.num_own(extent))) for track, pool in pairs])
            for _ in range(num_rows)
        ]

    def tables(self, room: Room, chunk: range | None = None) -> list[list[int]]:
        """For the step that prefills `chunk`, or else for every step of decoding."""
        return [
            track.table(room.extent, shared, own, chunk)
            for track, shared, own in zip(self._tracks, room.shared, room.own, strict=True)
        ]

    def spread(self, rooms: list[Room]) -> None:
        """Give a prompt's rows the partial page and the state that prefill left with the first of them."""
        extent = rooms[0].extent
        for index, (track, pool) in enumerate(zip(self._tracks, self._manager.pools, strict=True)):
            if track.starts_from_own(extent):
                memory, units = pool.view(), [room.own[index][0] for room in rooms]
                if extent.num_prefilled:
                    memory[units[1:]] = memory[units[0]]
                else:
                    memory[units] = 0


def _take(pool: Pool, count: int) -> Iterator[int]:
    for _ in range(count):
        unit = pool.allocate()
        assert unit is not None
        yield unit
