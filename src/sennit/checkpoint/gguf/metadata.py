"""A typed view of a GGUF file's keys, which remembers the ones that were asked for."""

import math
import reprlib
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from sennit.checkpoint.config import MAX_INTEGER
from sennit.errors import CheckpointError

_REQUIRED: Any = object()
_LENGTH_BYTES = 8

Default = TypeVar("Default")


@dataclass(frozen=True, eq=False)
class Strings:
    """An array of strings as it is stored, each after its length. A vocabulary is decoded only if it is used."""

    stored: bytes = field(repr=False)
    starts: NDArray[np.int64] = field(repr=False)  # of each length

    def __len__(self) -> int:
        return len(self.starts)

    def find(self, text: str) -> int | None:
        """The index of the first string that equals `text`."""
        encoded = text.encode()
        wanted, position = struct.pack("<Q", len(encoded)) + encoded, -1
        while (position := self.stored.find(wanted, position + 1)) >= 0:
            index = int(np.searchsorted(self.starts, position))
            if index < len(self) and self.starts[index] == position:
                return index
        return None

    def decode(self) -> list[str]:
        """Bytes that aren't UTF-8 become U+FFFD."""
        # Cutting one long text is twice as fast as decoding each string. Each length becomes a NUL to cut at.
        content, is_kept = np.frombuffer(self.stored, np.uint8).copy(), np.ones(len(self.stored), bool)
        content[self.starts] = 0
        for offset in range(1, _LENGTH_BYTES):
            is_kept[self.starts + offset] = False
        texts = content[is_kept].tobytes().decode(errors="replace").split("\0")[1:]
        if len(texts) == len(self):  # so no string has a NUL of its own
            return texts
        stored, starts = self.stored, self.starts.tolist()
        return [
            stored[start + _LENGTH_BYTES : end].decode(errors="replace")
            for start, end in zip(starts, [*starts[1:], len(stored)], strict=False)
        ]


Value = bool | int | float | str | Strings | NDArray[Any]


class Metadata:
    """The keys under one prefix. `name` is how errors call the file."""

    def __init__(self, name: str, values: Mapping[str, Value], prefix: str = "") -> None:
        self.name = name
        self.prefix = prefix
        self._values = values
        self._asked: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self._values

    def section(self, name: str) -> "Metadata":
        return Metadata(self.name, self._values, f"{self.prefix}{name}.")

    def unread(self) -> list[str]:
        """The keys that no getter of this object has been asked for, without the prefix."""
        keys = (key.removeprefix(self.prefix) for key in self._values if key.startswith(self.prefix))
        return [key for key in keys if key not in self._asked]

    def skip(self, *keys: str) -> None:
        """Count keys as read, because they can't change the result."""
        self._asked.update(keys)

    def refuse(self, key: str, expected: str) -> CheckpointError:
        found = self._values.get(self.prefix + key)
        if found is None:
            return CheckpointError(f"{self.name} has no {self.prefix}{key}; expected {expected}.")
        if isinstance(found, Strings):
            shown = f"a list of {len(found)} strings"
        else:
            shown = reprlib.repr(found[:8].tolist() if isinstance(found, np.ndarray) else found)
        return CheckpointError(
            f"In {self.name}, {(self.prefix + key)!r:.100} is {shown}; expected {expected}."
        )

    def require(self, key: str, *allowed: bool | float | str) -> None:
        """Refuse a key that is present with another value."""
        expected = " or ".join(map(repr, allowed)) + ", since Sennit computes nothing else"
        self._get(key, None, expected, lambda value: np.isscalar(value) and value in allowed)

    @overload
    def integer(self, key: str, *, minimum: int = 1) -> int: ...
    @overload
    def integer(self, key: str, default: Default, *, minimum: int = 1) -> int | Default: ...
    def integer(self, key: str, default: Any = _REQUIRED, *, minimum: int = 1) -> Any:
        expected = f"an integer from {minimum} to {MAX_INTEGER}"
        return self._get(key, default, expected, lambda v: type(v) is int and minimum <= v <= MAX_INTEGER)

    @overload
    def number(self, key: str) -> float: ...
    @overload
    def number(self, key: str, default: Default) -> float | Default: ...
    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._get(key, default, "a number", lambda v: type(v) in (int, float) and math.isfinite(v))

    def positive(self, key: str) -> float:
        if (value := self.number(key)) <= 0:
            raise self.refuse(key, "a positive number")
        return value

    def flag(self, key: str, *, default: bool) -> bool:
        return bool(self._get(key, default, "true or false", lambda value: isinstance(value, bool)))

    @overload
    def text(self, key: str) -> str: ...
    @overload
    def text(self, key: str, default: Default) -> str | Default: ...
    def text(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._get(key, default, "a string", lambda value: isinstance(value, str))

    def strings(self, key: str) -> Strings:
        found: Strings = self._get(key, _REQUIRED, "a list of strings", lambda v: isinstance(v, Strings))
        return found

    def numbers(self, key: str, count: int | None = None) -> NDArray[Any] | None:
        """A list of at least `count` numbers, cut to that many."""

        def accepts(value: Value) -> bool:
            return isinstance(value, np.ndarray) and len(value) >= (count or 0)

        found = self._get(key, None, f"a list of {count} numbers" if count else "a list of numbers", accepts)
        return None if found is None else found[:count]

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(self.prefix + key), np.ndarray)

    def _get(self, key: str, default: Any, expected: str, accepts: Callable[[Any], bool]) -> Any:
        self._asked.add(key)
        if key not in self and default is not _REQUIRED:
            return default
        if key not in self or not accepts(value := self._values[self.prefix + key]):
            raise self.refuse(key, expected)
        return value
