"""What stays on the host between steps: each sequence's tables and sampler. It checks every index in them."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from sennit.backends.cuda.memory import CudaPoolMemory
from sennit.program import ops
from sennit.program.buffers import CacheSlice
from sennit.program.formats import Window
from sennit.program.limits import PAGE_TOKENS, count_pages
from sennit.program.program import Program
from sennit.program.step import NO_TOKEN, NO_UNIT, Sampler, StepInput

_MAX_POSITION = 1 << 30
_GOLDEN, _WORD = 0x9E3779B97F4A7C15, (1 << 64) - 1


def _key(sampler: Sampler) -> int:
    """SplitMix64's finaliser, chained over the seed and the index. The kernel adds the position."""
    state = 0
    for part in (sampler.seed, sampler.sample_index):
        state = (state + part + _GOLDEN) & _WORD
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _WORD
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _WORD
        state ^= state >> 31
    return (state + _GOLDEN) & _WORD


class SeatedSampler:
    """A sampler as the kernels read it, and the tokens that it has seen."""

    def __init__(self, sampler: Sampler, vocab_size: int) -> None:
        self.settings, self.history = sampler, array("i", sampler.tokens)
        ends, biased = sorted(sampler.end_tokens), list(sampler.logit_bias)
        _require_within([*ends, *biased], vocab_size, "token id")
        penalties = sampler.repetition_penalty, sampler.presence_penalty, sampler.frequency_penalty
        top_k = sampler.top_k if 0 < sampler.top_k < vocab_size else 0
        self.has_penalties = penalties != (1, 0, 0)
        self.has_top_k = sampler.temperature > 0 and top_k > 0
        self.has_top_p = sampler.temperature > 0 and sampler.top_p < 1
        with np.errstate(over="ignore"):
            floats = np.array([sampler.temperature, sampler.top_p, sampler.min_p, *penalties], np.float32)
            biases = np.array(list(sampler.logit_bias.values()), np.float32)
        min_length = min(sampler.num_prompt_tokens + sampler.min_tokens, _MAX_POSITION)
        self.words = array("i", floats.tobytes() + struct.pack("=iQ", top_k, _key(sampler)))
        self.words.extend((sampler.processed_logprobs, sampler.num_prompt_tokens, min_length))
        self.words.extend((len(ends), len(biased), *ends, *biased))
        self.words.frombytes(biases.tobytes())


@dataclass
class Seat:
    sampler: SeatedSampler | None
    tables: dict[int, "array[int]"] = field(default_factory=dict)


def _require_within(values: Sequence[int], end: int, name: str, start: int = 0) -> None:
    if values and not start <= min(values) <= max(values) < end:
        wrong = next(value for value in values if not start <= value < end)
        raise ValueError(f"{name} {wrong} is out of range; expected {start} to {end - 1}")


class Seats:
    def __init__(self, program: Program, pools: Sequence[CudaPoolMemory]) -> None:
        self._max_rows, self._pools = program.max_rows, pools
        self._seats: dict[int, Seat] = {}
        self._windows: dict[int, Window] = {}  # by paged track
        self._state_tracks: set[int] = set()
        self._tap_tracks: set[int] = set()
        self._num_embeddings = self._num_positions = _MAX_POSITION
        self._max_picked = self._pickable_rows = program.max_rows
        self.vocab_size = 0
        for op in (*program.body, *program.head):
            match op:
                case ops.Embed(add_positions=True):
                    self._num_positions = op.table.outputs
                case ops.Embed():
                    self._num_embeddings = op.table.outputs
                case ops.Attention(pages=CacheSlice(track=track)):
                    self._windows[track] = op.window
                case ops.WriteCache(pages=CacheSlice(track=track)):
                    self._windows.setdefault(track, Window(sliding=1))
                case ops.Convolve() | ops.DeltaRule() | ops.MambaScan():
                    self._state_tracks.add(op.states.track)
                case ops.Tap():
                    self._tap_tracks.add(op.pages.track)
                case ops.GatherPicked():
                    self._max_picked = min(self._max_picked, op.out.storage.rows)
                    self._pickable_rows = min(self._pickable_rows, op.x.storage.rows)
                case ops.Sample():
                    self.vocab_size = op.logits.width
        self.tracks = sorted(self._windows.keys() | self._state_tracks)  # that every sequence needs

    def __getitem__(self, seat: int) -> Seat:
        if seat not in self._seats:
            raise ValueError(f"no sequence has arrived at seat {seat}")
        return self._seats[seat]

    def admit(self, step: StepInput, num_later_rows: int = 0) -> None:
        """Applies a step's arrivals and table changes, and checks it, and so many decode steps after it."""
        for seat, sampler in step.arrivals.items():
            self._seats[seat] = Seat(None if sampler is None else SeatedSampler(sampler, self.vocab_size))
        for seat, track, first, entries in step.each_table_change():
            self._change_table(self[seat], track, first, entries)
        self._check_lists(step)
        for seat, position, (start, end) in zip(
            step.seats, step.positions, pairwise(step.row_starts), strict=True
        ):
            if end <= start or position < 0 or position + end - start + num_later_rows > self._num_positions:
                raise ValueError(
                    f"a sequence has {end - start} rows at position {position}, which is out of range"
                )
            self._check_pages(self[seat], position, position + end - start + num_later_rows)
            self._check_states(self[seat], end - start)

    def _change_table(self, seat: Seat, track: int, first: int, entries: list[int]) -> None:
        _require_within([track], len(self._pools), "track")
        table = seat.tables.setdefault(track, array("i"))
        if not 0 <= first <= len(table):
            raise ValueError(f"a change from entry {first} leaves a gap in a table of {len(table)}")
        units = entries[first % 2 :: 2] if track in self._state_tracks else entries
        _require_within(units, self._pools[track].num_units, "unit", NO_UNIT)
        self._pools[track].commit(units)
        table[first:] = array("i", entries)

    def _check_lists(self, step: StepInput) -> None:
        num_rows = len(step.tokens)
        if max(num_rows, len(step.output_rows)) > self._max_rows:
            raise ValueError(f"the step has {num_rows} tokens; the program takes {self._max_rows}")
        if (step.row_starts[0], step.row_starts[-1]) != (0, num_rows) or len(
            step.picked_rows
        ) > self._max_picked:
            raise ValueError("the step's lists don't agree in length")
        if step.output_rows and (not self.vocab_size or step.last_tap is not None):
            raise ValueError("outputs need the whole of a program that samples")
        if step.output_rows != sorted(step.output_rows):
            raise ValueError("the outputs must be in rising order")
        _require_within(step.tokens, self._num_embeddings, "token id")
        _require_within(step.output_rows, num_rows, "output row")
        _require_within(step.output_targets, self.vocab_size, "token id", NO_TOKEN)
        _require_within(step.picked_rows, self._pickable_rows, "picked row")
        _require_within(step.taps[::2], len(step.seats), "tapped sequence")
        _require_within(step.copies[::3], len(self._pools), "track")
        for index in range(0, len(step.copies), 3):
            _require_within(
                step.copies[index + 1 : index + 3], self._pools[step.copies[index]].num_units, "unit"
            )
        if unknown := {*step.taps[1::2], step.last_tap} - {*self._tap_tracks, None}:
            raise ValueError(f"the program has no tap on track {unknown.pop()}")
        if any(32 * len(bits) < self.vocab_size for bits in step.allowed.values()):
            raise ValueError("the allowed bits don't cover the vocabulary")

    def _check_pages(self, seat: Seat, start: int, end: int) -> None:
        for track, window in self._windows.items():
            first, last = window.first_key(start) // PAGE_TOKENS, count_pages(end)
            table = seat.tables.get(track)
            if table is None or len(table) < last or NO_UNIT in table[first:last]:
                raise ValueError(f"a sequence of {end} tokens lacks a page on track {track}")

    def _check_states(self, seat: Seat, num_rows: int) -> None:
        for track in self._state_tracks:
            table = seat.tables.get(track)
            if table is None or len(table) % 2 == 0:
                raise ValueError(f"a sequence has no state table on track {track}")
            counts, slots = [1, *table[1::2], num_rows], table[2::2]
            if counts != sorted(counts) or NO_UNIT in slots or table[0] in slots[:-1]:
                raise ValueError(
                    "a sequence must store states in order, within the step, and over its source last"
                )
