"""A caller's past and present buffers, and the lengths that say which of their rows a step fills."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sennit.errors import InvalidArgumentError
from sennit.ops.arrays import Shape, Tensor, floats, indices
from sennit.program.formats import Array
from sennit.validation import integer, refuse


class Span(NamedTuple):
    """The new tokens of one row of the batch lie at positions `start` to `end`."""

    row: int
    start: int
    end: int


class Lengths(NamedTuple):
    spans: list[Span]
    width: int  # of a row, padding included
    num_tokens: int  # that are new, in all rows
    longest: int
    total: int
    is_first_prompt: bool

    @classmethod
    def read(
        cls, shape: tuple[int, ...], seqlens_k: Tensor, total: Tensor, query_seqlens: Tensor | None = None
    ) -> "Lengths":
        """`shape` is the batch size and the number of new tokens in a row, padding included."""
        batch, width = shape
        if hasattr(total, "__dlpack__"):
            [total] = _per_row("total_sequence_length", total, 1)
        total = integer("total_sequence_length", total, 1)
        lasts = _per_row("seqlens_k", seqlens_k, batch)
        if min(lasts) < 0:
            raise refuse("seqlens_k", lasts, "each row's length less one, which can't be negative")
        ends = [last + 1 for last in lasts]
        is_first_prompt = query_seqlens is None and width == total
        if query_seqlens is not None:
            counts = _per_row("query_seqlens", query_seqlens, batch)
            if not all(0 <= count <= min(width, end) for count, end in zip(counts, ends, strict=True)):
                raise refuse("query_seqlens", counts, f"counts from 0 to {width}, and at most seqlens_k + 1")
        elif is_first_prompt:
            counts = ends
            if max(ends) > width:
                raise refuse("seqlens_k", lasts, f"at most {width - 1}, as total_sequence_length is {total}")
        else:
            counts = [width] * batch
            if min(ends) < width:
                raise refuse("seqlens_k", lasts, f"at least {width - 1}, as {width} tokens are new")
            if width > 1 and batch > 1 and set(ends) != {total}:  # a short row's padding could be anywhere
                raise refuse(
                    "seqlens_k", lasts, f"{total - 1} throughout a later prompt; run the rows one at a time"
                )
        spans = [Span(row, end - counts[row], end) for row, end in enumerate(ends)]
        return cls(spans, width, sum(counts), max(ends), total, is_first_prompt)

    def new_tokens_mask(self) -> Array | None:
        """[batch, width], and false on padding. None if there is no padding."""
        if self.num_tokens == len(self.spans) * self.width:
            return None
        return np.arange(self.width) < np.array([[span.end - span.start] for span in self.spans])


def _per_row(name: str, value: Tensor, batch: int) -> list[int]:
    array = indices(name, value, None)
    if array.shape not in ((batch,), (batch, 1), (1, batch)) and (array.ndim or batch > 1):
        raise InvalidArgumentError(f"{name} has shape {list(array.shape)}; expected [{batch}]", name)
    values: list[int] = array.reshape(-1).tolist()
    return values


def rotary_tables(cos_cache: Tensor, sin_cache: Tensor, head_size: int, length: int) -> tuple[Array, Array]:
    """The two tables, known to fit a head and to have `length` rows."""
    cos = floats("cos_cache", cos_cache, ("positions", "pairs"))
    sin = floats("sin_cache", sin_cache, cos.shape)
    if len(cos) < length or not 0 < 2 * cos.shape[1] <= head_size:
        raise InvalidArgumentError(
            f"the rotary tables have shape {list(cos.shape)}; "
            f"expected at least {length} rows, and 1 to {head_size // 2} columns",
            "cos_cache",
        )
    return cos, sin


class BoundBuffer:
    """One layer's keys or values for one call. Making it checks everything and writes nothing.

    With a `window`, the buffer keeps its capacity and holds only the newest positions, from row 0 on.
    """

    def __init__(
        self,
        name: str,
        past: Tensor | None,
        present: Tensor | None,
        lengths: Lengths,
        head_shape: tuple[int, int],
        dtype: np.dtype[np.generic],
        window: int = 0,
    ) -> None:
        batch, (heads, size) = len(lengths.spans), head_shape
        past = np.empty((batch, heads, 0, size), dtype) if past is None else past
        # A shape without names is quicker to check, and a decode step is short enough for that to show.
        fits = isinstance(past, np.ndarray) and past.shape[:2] + past.shape[3:] == (batch, heads, size)
        self._past = _of_dtype(name, past, None if fits else (batch, heads, "length", size), dtype)
        self._spans, self._window = lengths.spans, window
        self._staged: dict[int, Array] = {}
        past_length = self._past.shape[2]
        self._capacity = past_length if window else max(lengths.total, past_length)
        if past_length < window:
            raise InvalidArgumentError(
                f"{name} has room for {past_length} tokens; expected at least the window, {window}"
            )
        for span in lengths.spans:
            if span.end > (limit := lengths.total if window else self._capacity):
                raise refuse("seqlens_k", span.end - 1, f"less than the present length, {limit}")
            if span.start > past_length and not window:
                raise InvalidArgumentError(
                    f"seqlens_k is {span.end - 1}, which implies {span.start} past tokens, "
                    f"but {name} holds {past_length}",
                    "seqlens_k",
                )
        shape = (batch, heads, self._capacity, size)
        if present is None:
            try:
                self.present = np.zeros(shape, dtype)
            except MemoryError:
                raise refuse("total_sequence_length", lengths.total, "a length that fits in memory") from None
        elif present is past and past_length < self._capacity:
            raise InvalidArgumentError(
                f"the present buffer of {name} has shape {list(self._past.shape)}, and can't grow in place; "
                f"give it room for at least {self._capacity} tokens"
            )
        else:
            self.present = _of_dtype(f"the present buffer of {name}", present, shape, dtype)
            if not self.present.flags.carray:
                raise InvalidArgumentError(
                    f"the present buffer of {name} is read-only or strided; expected a writable C-ordered array"
                )
        self._is_given = present is not None
        self._is_shared = self._is_given and (
            present is past or self.present.__array_interface__ == self._past.__array_interface__
        )

    @staticmethod
    def require_separate(buffers: Sequence["BoundBuffer"]) -> None:
        """What is written may overlap nothing but its own past, and that only exactly."""
        written = [buffer.present for buffer in buffers if buffer._is_given]
        if len(written) > 2:  # then only neighbours in memory need comparing
            written.sort(key=lambda array: array.ctypes.data)
        read = [buffer._past for buffer in buffers if not buffer._is_shared]
        pairs = (*itertools.pairwise(written), *itertools.product(written, read))
        if any(itertools.starmap(np.may_share_memory, pairs)):
            raise InvalidArgumentError(
                "two cache buffers overlap; give each key and each value its own array"
            )

    def open(self) -> None:
        """Put the past tokens where the kernels will look for them: at their positions."""
        _, heads, _, size = self.present.shape
        for span in self._spans:
            if span.end > self._capacity:  # only the rows that are touched cost memory
                self._staged[span.row] = np.empty((heads, span.end, size), self.present.dtype)
            elif self._is_shared:
                continue
            count = self._resident(span.start)
            self._positions(span.row)[:, span.start - count : span.start] = self._past[span.row, :, :count]

    def rows(self, row: int) -> Array:
        """One row of the batch as `Batch.bind` takes it."""
        return self._positions(row).reshape(-1, self.present.shape[3])

    def close(self) -> None:
        for row, staged in self._staged.items():
            count = self._resident(staged.shape[1])
            self.present[row, :, :count] = staged[:, -count:]

    def _positions(self, row: int) -> Array:
        return self._staged[row] if row in self._staged else self.present[row, ...]

    def _resident(self, length: int) -> int:
        """How many of `length` positions the buffer holds. A full one drops all that the window doesn't need."""
        if length <= self._capacity:
            return length
        return self._window + (length - self._window) % (self._capacity - self._window + 1)


def _of_dtype(name: str, value: Tensor, shape: Shape | None, dtype: np.dtype[np.generic]) -> Array:
    array = floats(name, value, shape)
    if array.dtype != dtype:
        raise InvalidArgumentError(f"{name} holds {array.dtype}; expected {dtype}", name)
    return array
