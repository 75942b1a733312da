"""The static cache: every unit that a wave of rows will need, taken from the pools before its first step."""

from dataclasses import dataclass

from sennit.cache.manager import CacheManager
from sennit.cache.pool import Pool
from sennit.cache.reservations import Extent


@dataclass(frozen=True)
class Room:
    """One row's units, by track."""

    extent: Extent
    shared: dict[int, list[int]]
    own: dict[int, list[int]]


@dataclass(frozen=True)
class LayerCache:
    kind: str  # "attention", "window", "latent" or "recurrent"
    shape: tuple[int, ...]  # (rows, heads, tokens, key width), or (rows, heads, key width, value width)


class StaticCache:
    """Uses a manager's pools and budget, and none of its prefix tree. It holds no optional track."""

    def __init__(self, manager: CacheManager) -> None:
        self.budget = manager.budget
        self._manager, self._pools = manager, manager.pools
        self._tracks = {
            track: group.spec.reservation() for track, group in manager.layout.required_tracks.items()
        }

    def count_units(self, extent: Extent, *, is_first: bool) -> list[int]:
        """What one more row takes on each track. The first row of a prompt brings the shared units."""
        return [each.num_own(extent) + is_first * each.num_shared(extent) for each in self._tracks.values()]

    def bytes_for(self, units: list[int]) -> int:
        pairs = zip(units, self._tracks, strict=True)
        return sum(self.budget.round_up(count * self._pools[track].unit_bytes) for count, track in pairs)

    def layer_shapes(self, num_rows: int, extent: Extent) -> tuple[LayerCache, ...]:
        layout = self._manager.layout
        return tuple(
            LayerCache(
                layout.tracks[layer.track].spec.kind, (num_rows, *self._tracks[layer.track].shape(extent))
            )
            for layer in layout.layers
            if layer.track in self._tracks
        )

    def clear(self) -> None:
        """Forget every room. The memory stays committed for the next wave."""
        self._manager.reset()

    def release(self) -> None:
        self._manager.release()

    def reserve(self, extent: Extent, num_rows: int) -> list[Room]:
        """Rooms for the rows of one prompt. The caller has checked `bytes_for` against the budget."""
        tracks, pools = self._tracks.items(), self._pools
        shared = {track: _take(pools[track], each.num_shared(extent)) for track, each in tracks}
        return [
            Room(extent, shared, {track: _take(pools[track], each.num_own(extent)) for track, each in tracks})
            for _ in range(num_rows)
        ]

    def tables(self, room: Room, chunk: range | None = None) -> dict[int, list[int]]:
        """By track: for the step that prefills `chunk`, or else for every step of decoding."""
        return {
            track: each.table(room.extent, room.shared[track], room.own[track], chunk)
            for track, each in self._tracks.items()
        }

    def spread(self, rooms: list[Room]) -> None:
        """Give a prompt's rows the partial page and the state that prefill left with the first of them."""
        extent = rooms[0].extent
        for track, each in self._tracks.items():
            if each.starts_from_own(extent):
                memory, units = self._pools[track].memory, [room.own[track][0] for room in rooms]
                if extent.num_prefilled:
                    memory.copy(units[0], units[1:])
                else:
                    memory.zero(units)


def _take(pool: Pool, count: int) -> list[int]:
    units = [unit for _ in range(count) if (unit := pool.allocate()) is not None]
    assert len(units) == count
    return units
