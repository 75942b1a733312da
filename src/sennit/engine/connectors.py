"""Where hidden states go: the protocol that connectors follow, and the one that returns arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from sennit import validation as check

Rows = NDArray[np.float32]
NORMED = "norm"  # as a layer: the final norm's output, which the head reads


@dataclass(frozen=True)
class RowsHeader:
    """What one sample's rows will be."""

    request_id: str
    index: int  # of the sample
    layers: tuple[int | str, ...]  # in the order asked for, with no negative id
    hidden_size: int
    dtype: str  # the model's; the rows are always float32
    num_prompt_tokens: int


class RowWriter(Protocol):
    """Gets `write` calls in token order, and then one `finish` or `abort`. `abort` also follows any error."""

    def write(self, rows: Rows) -> None:
        """[tokens, layers, hidden], which the writer may keep."""

    def finish(self, token_ids: list[int]) -> Any:
        """There is a token for each row. The result becomes the sample's `hidden_states`."""

    def abort(self) -> None: ...


@runtime_checkable
class Connector(Protocol):
    """All calls come from one thread, which is not the engine's. An error fails that request alone."""

    def open(self, header: RowsHeader) -> RowWriter: ...


@dataclass(frozen=True, kw_only=True)
class HiddenStatesParams:
    """Layer k is the residual stream after k blocks, so 0 is the embedding and -1 precedes the final norm."""

    layers: Sequence[int | str] = (-1,)
    include_output_tokens: bool = False  # all but the last, which never passes through the model
    pooling: str | None = None  # "last" or "mean", for [layers, hidden] in place of [tokens, layers, hidden]
    connector: Connector | None = None  # by default, the result is an array

    def __post_init__(self) -> None:
        check.flag("include_output_tokens", self.include_output_tokens)
        check.choice("pooling", self.pooling, (None, "last", "mean"))
        if not isinstance(self.connector, Connector | None):
            raise check.refuse("connector", self.connector, "an object with the method open(header)")
        if self.pooling and self.connector is not None:
            raise check.refuse("pooling", self.pooling, "none, since a connector receives every row")


@dataclass(frozen=True)
class ArrayConnector:
    pooling: str | None = None

    def open(self, header: RowsHeader) -> RowWriter:
        return _Arrays() if self.pooling is None else _Pooled(self.pooling)


class _Arrays:
    def __init__(self) -> None:
        self._parts: list[Rows] = []

    def write(self, rows: Rows) -> None:
        self._parts.append(rows)

    def finish(self, token_ids: list[int]) -> Rows:
        return self._parts[0] if len(self._parts) == 1 else np.concatenate(self._parts)

    def abort(self) -> None:
        self._parts.clear()


class _Pooled:
    """Keeps the "first" or the "last" row, or the rows' "mean" or "max"."""

    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._kept: list[NDArray[Any]] = []  # one row, once there is any

    def write(self, rows: Rows) -> None:
        joined = np.concatenate([*self._kept, rows])
        if self._mode == "mean":
            # NumPy adds along this axis in order, so the sum doesn't depend on the chunks.
            self._kept = [joined.sum(axis=0, dtype=np.float64, keepdims=True)]
        elif self._mode == "max":
            self._kept = [joined.max(axis=0, keepdims=True)]
        else:
            self._kept = [joined[[0 if self._mode == "first" else -1]]]

    def finish(self, token_ids: list[int]) -> Rows:
        pooled = self._kept[0][0] / (len(token_ids) if self._mode == "mean" else 1)
        return np.asarray(pooled, np.float32)

    def abort(self) -> None:
        self._kept.clear()
