"""A typed, read-only view of config.json."""

import math
import reprlib
import sys
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, TypeVar, overload

from sennit.errors import CheckpointError

MAX_INTEGER = 2**31 - 1  # sizes reach the kernels as 32-bit integers
_MAX_DEPTH = 64
_REQUIRED: Any = object()
_TAGGED_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}

Default = TypeVar("Default")


class Config:
    """Getters take a key's alternative spellings, and use the first that is present and not null."""

    def __init__(self, mapping: Mapping[str, Any], *, prefix: str = "") -> None:
        self.raw: Mapping[str, Any] = MappingProxyType({k: _untag(v) for k, v in mapping.items()})
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return self.raw.get(key) is not None

    @property
    def model_type(self) -> str:
        return self.text("model_type")

    @overload
    def integer(self, *keys: str, minimum: int = 1) -> int: ...
    @overload
    def integer(self, *keys: str, default: Default, minimum: int = 1) -> int | Default: ...
    def integer(self, *keys: str, default: Any = _REQUIRED, minimum: int = 1) -> Any:
        def accepts(value: Any) -> bool:
            return _is_number(value) and minimum <= value <= MAX_INTEGER and value == int(value)

        return self._get(keys, default, f"an integer from {minimum} to {MAX_INTEGER}", accepts, int)

    @overload
    def number(self, *keys: str) -> float: ...
    @overload
    def number(self, *keys: str, default: Default) -> float | Default: ...
    def number(self, *keys: str, default: Any = _REQUIRED) -> Any:
        return self._get(keys, default, "a number", _is_number, float)

    def positive(self, *keys: str, default: float = _REQUIRED) -> float:
        def accepts(value: Any) -> bool:
            return _is_number(value) and 0 < value < math.inf

        return float(self._get(keys, default, "a positive number", accepts, float))

    @overload
    def flag(self, *keys: str) -> bool: ...
    @overload
    def flag(self, *keys: str, default: Default) -> bool | Default: ...
    def flag(self, *keys: str, default: Any = _REQUIRED) -> Any:
        return self._get(keys, default, "true or false", lambda value: isinstance(value, bool), bool)

    @overload
    def text(self, *keys: str) -> str: ...
    @overload
    def text(self, *keys: str, default: Default) -> str | Default: ...
    def text(self, *keys: str, default: Any = _REQUIRED) -> Any:
        return self._get(keys, default, "a string", lambda value: isinstance(value, str), str)

    @overload
    def items(self, *keys: str) -> list[Any]: ...
    @overload
    def items(self, *keys: str, default: Default) -> list[Any] | Default: ...
    def items(self, *keys: str, default: Any = _REQUIRED) -> Any:
        return self._get(keys, default, "a list", lambda value: isinstance(value, list), list)

    def section(self, *keys: str) -> "Config":
        """A nested object, empty if it is absent."""
        content = self._get(keys, {}, "an object", lambda value: isinstance(value, dict), dict)
        name = next((key for key in keys if key in self), keys[0])
        return Config(content, prefix=f"{self._prefix}{name}.")

    def require(self, settings: Mapping[str, object]) -> None:
        """Refuse a config that gives one of these keys another value."""
        for key, value in settings.items():
            if key in self and self.raw[key] != value:
                raise CheckpointError(f"{key} is {self.raw[key]!r:.60}; Sennit supports only {value!r}")

    def with_defaults(self, **values: Any) -> "Config":
        """Fill the keys that are left out. An explicit null stays, since it often means "off"."""
        return Config({**values, **self.raw}, prefix=self._prefix)

    def text_config(self) -> "Config":
        """The language model's part of a multimodal wrapper, or else this config."""
        if "text_config" not in self:
            return self
        inner = self.section("text_config")
        if "tie_word_embeddings" not in self:
            return inner
        # The wrapper owns the output head, so its word on tying is the one that counts.
        tied = self.flag("tie_word_embeddings")
        return Config({**inner.raw, "tie_word_embeddings": tied}, prefix=inner._prefix)

    def _get(
        self,
        keys: tuple[str, ...],
        default: Any,
        expected: str,
        accepts: Callable[[Any], bool],
        convert: Callable[[Any], Any],
    ) -> Any:
        for key in keys:
            if key in self:
                if accepts(value := self.raw[key]):
                    return convert(value)
                raise CheckpointError(
                    f"The config's {self._prefix}{key} is {reprlib.repr(value)}; expected {expected}. "
                    "Correct config.json."
                )
        if default is _REQUIRED:
            names = " or ".join(self._prefix + key for key in keys)
            raise CheckpointError(f"The config has no {names}; expected {expected}. Add it to config.json.")
        return default


def _is_number(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isnan(value)
    return type(value) is int and abs(value) <= sys.float_info.max


def _untag(value: Any, depth: int = 0) -> Any:
    """Copy a value, decoding the {"__float__": ...} form in which transformers writes infinities."""
    if depth > _MAX_DEPTH:
        raise CheckpointError(f"The config nests deeper than {_MAX_DEPTH} levels. Correct config.json.")
    if isinstance(value, Mapping):
        if len(value) == 1 and isinstance(tag := value.get("__float__"), str) and tag in _TAGGED_FLOATS:
            return _TAGGED_FLOATS[tag]
        return {key: _untag(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_untag(item, depth + 1) for item in value]
    return value
