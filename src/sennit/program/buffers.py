"""The memory that ops name. None of it exists until a back end compiles the program."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from sennit.program.formats import DType


@dataclass(frozen=True, eq=False)
class Storage:
    """Rows that start as zeros. Programs that name the same storage share it."""

    name: str
    rows: int
    width: int
    dtype: DType


@dataclass(frozen=True)
class Buffer:
    """Columns `first` to `first + width` of a storage. Unless an op says otherwise, a row is a token."""

    storage: Storage
    first: int
    width: int

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    def columns(self, start: int, stop: int | None = None) -> Buffer:
        stop = self.width if stop is None else stop
        if not 0 <= start <= stop <= self.width:
            raise ValueError(f"a buffer of {self.width} columns has none from {start} to {stop}")
        return Buffer(self.storage, self.first + start, stop - start)

    def split(self, widths: Iterable[int]) -> list[Buffer]:
        edges = itertools.accumulate(widths, initial=0)
        return [self.columns(start, stop) for start, stop in itertools.pairwise(edges)]


@dataclass(frozen=True)
class CacheSlice:
    """The same bytes of every unit in one pool. A sequence's table for `track` names its own units."""

    track: int
    offset: int
    num_bytes: int

    def split(self, num_bytes: int) -> tuple[CacheSlice, CacheSlice]:
        """The first `num_bytes`, and the rest."""
        rest = CacheSlice(self.track, self.offset + num_bytes, self.num_bytes - num_bytes)
        return CacheSlice(self.track, self.offset, num_bytes), rest


@dataclass(frozen=True)
class Bound:
    """In place of pages: the caller's own keys and values, at this index of a sequence's bindings."""

    index: int
