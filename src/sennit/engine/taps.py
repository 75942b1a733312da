"""Hidden states on their way out: which rows a request stores, and the thread that hands them to connectors."""

import contextlib
import numbers
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from sennit import validation as check
from sennit.cache.manager import Lease, OptionalRows, sequence_bytes
from sennit.cache.pool import Budget
from sennit.cache.specs import CacheLayout
from sennit.engine.connectors import (
    NORMED,
    ArrayConnector,
    Connector,
    HiddenStatesParams,
    Rows,
    RowsHeader,
    RowWriter,
)
from sennit.errors import GenerationError, InvalidArgumentError
from sennit.program.limits import PAGE_TOKENS, count_pages

# While a courier is this far behind, sequences with rows for it wait and the others go on.
MAX_BACKLOG_BYTES = 64 << 20


@dataclass(frozen=True)
class Taps:
    """One request's taps."""

    layers: tuple[int | str, ...]  # in the order asked for
    tracks: tuple[int, ...]  # of each of them
    skips_layers: bool  # some of the model's blocks come after all of them
    num_rows: int  # at most
    max_chunk_tokens: int  # whose rows fit the budget beside the sequence's own state
    connector: Connector
    hidden_size: int
    dtype: str

    @property
    def returns_arrays(self) -> bool:
        return isinstance(self.connector, ArrayConnector)


@dataclass(frozen=True)
class TapPlanner:
    layout: CacheLayout
    tracks: tuple[int, ...]  # by point: each layer id, and then the normed output
    num_layers: int
    budget_bytes: int
    step_tokens: int
    hidden_size: int
    dtype: str

    def resolve(self, layers: Any) -> tuple[int | str, ...]:
        """The layers without negative ids."""
        layers, last = layers.tolist() if hasattr(layers, "tolist") else layers, self.num_layers
        if not isinstance(layers, list | tuple | range) or not 0 < len(layers) <= last + 2:
            raise check.refuse("layers", layers, f"a list of 1 to {last + 2} layer ids")
        for layer in layers:
            is_id = (
                isinstance(layer, numbers.Integral)
                and not isinstance(layer, bool)
                and -last - 1 <= int(layer) <= last
            )
            if not is_id and not (isinstance(layer, str) and layer == NORMED):
                raise InvalidArgumentError(
                    f"layer {layer!r:.40} is out of range; expected 0 to {last}, -1 to {-last - 1} from the end, or {NORMED!r}",
                    "layers",
                )
        return tuple(layer if isinstance(layer, str) else int(layer) % (last + 1) for layer in layers)

    def plan(self, params: HiddenStatesParams, num_prompt_tokens: int, max_length: int) -> Taps:
        layers = self.resolve(params.layers)
        points = tuple(self.num_layers + 1 if isinstance(layer, str) else layer for layer in layers)
        tracks = tuple(self.tracks[point] for point in points)
        budget = Budget(self.budget_bytes)
        page_bytes = sum(self.layout.tracks[track].unit_bytes for track in set(tracks))
        own_bytes = sequence_bytes(self.layout, budget, max_length, self.step_tokens)
        num_pages = (budget.free_bytes - own_bytes) // page_bytes
        if num_pages < 2:  # a chunk can start in the middle of one
            raise InvalidArgumentError(
                f"the cache budget is {self.budget_bytes} bytes, but {max_length} tokens with these layers need "
                f"{own_bytes + budget.round_up(2 * page_bytes)}; raise cache_memory, or ask for fewer layers or tokens",
                "layers",
            )
        num_rows = max_length if params.include_output_tokens else num_prompt_tokens
        connector = ArrayConnector(params.pooling) if params.connector is None else params.connector
        return Taps(
            layers=layers,
            tracks=tracks,
            skips_layers=max(points) < self.num_layers,
            num_rows=num_rows,
            max_chunk_tokens=(num_pages - 1) * PAGE_TOKENS,
            connector=connector,
            hidden_size=self.hidden_size,
            dtype=self.dtype,
        )


class Courier:
    """Runs connectors' calls in order on a thread of its own, which starts with the first."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "sennit-connector")
        self._backlog_bytes = 0
        self._progress = threading.Condition()

    @property
    def is_behind(self) -> bool:
        return self._backlog_bytes > MAX_BACKLOG_BYTES

    def send(self, call: Callable[[], object], num_bytes: int = 0) -> None:
        def settle(_: object) -> None:
            with self._progress:
                self._backlog_bytes -= num_bytes
                self._progress.notify()

        with self._progress:
            self._backlog_bytes += num_bytes
        try:
            self._executor.submit(call).add_done_callback(settle)
        except RuntimeError:  # the interpreter is exiting, and has already joined the thread
            settle(call())

    def wait(self, seconds: float) -> None:
        with self._progress:
            self._progress.wait_for(lambda: not self.is_behind, seconds)


class RowStream:
    """One sequence's rows, from the cache to its writer. The first error ends it."""

    def __init__(self, taps: Taps, header: RowsHeader, courier: Courier) -> None:
        self.error: BaseException | None = None
        self.result: Any = None
        self.courier = courier
        self._taps, self._header = taps, header
        self._num_sent = 0
        self._writer: RowWriter | None = None

    @property
    def must_wait(self) -> bool:
        return self.courier.is_behind and self._num_sent < self._taps.num_rows

    def remaining(self) -> OptionalRows:
        """What a lease must store. After a preemption, that leaves out the rows already sent."""
        taps = self._taps
        if self._num_sent == taps.num_rows:
            return OptionalRows()
        pages = range(self._num_sent // PAGE_TOKENS, count_pages(taps.num_rows))
        return OptionalRows(tuple(sorted(set(taps.tracks))), pages)

    def send_rows(self, lease: Lease, end: int) -> None:
        """Send what the cache holds up to `end`, whether it was computed or found there."""
        taps, start, end = self._taps, self._num_sent, min(end, self._taps.num_rows)
        if end <= start:
            return
        rows: Rows = np.empty((end - start, len(taps.tracks), taps.hidden_size), np.float32)
        for column, track in enumerate(taps.tracks):
            holding = lease.holdings[track]
            for page in range(start // PAGE_TOKENS, count_pages(end)):
                stored = (
                    holding.pool.memory.read(holding.table[page]).view(np.float32).reshape(PAGE_TOKENS, -1)
                )
                first = page * PAGE_TOKENS
                low, high = max(start, first), min(end, first + PAGE_TOKENS)
                rows[low - start : high - start, column] = stored[low - first : high - first]
        self.send(rows)

    def send(self, rows: Rows) -> None:
        self._num_sent += len(rows)

        def write(writer: RowWriter) -> None:
            if not np.isfinite(rows).all():
                raise GenerationError(
                    "the model gave hidden states that are NaN or infinite; check that its weights are whole"
                )
            writer.write(rows)

        self._send(write, rows.nbytes)

    def finish(self, tokens: list[int]) -> None:
        token_ids = tokens[: self._num_sent]

        def finish(writer: RowWriter) -> None:
            self.result, self._writer = writer.finish(token_ids), None

        self._send(finish)

    def abort(self) -> None:
        self.courier.send(self._abort)

    def _send(self, call: Callable[[RowWriter], object], num_bytes: int = 0) -> None:
        def guarded() -> None:
            if self.error is not None:
                return
            try:
                if self._writer is None:
                    self._writer = self._taps.connector.open(self._header)
                call(self._writer)
            except BaseException as error:
                self._abort()  # first, so that whoever sees the error finds nothing left of the rows
                self.error = error

        self.courier.send(guarded, num_bytes)

    def _abort(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(BaseException):  # the request fails anyway, for a reason of its own
                writer.abort()
