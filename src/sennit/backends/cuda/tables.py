"""A step as one array of integers, laid out as `kernels/records.py` says.

Its counts are rounded up to a few sizes, so that many steps have one `Shape` and can replay one graph.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise

from triton import next_power_of_2

from sennit.backends.cuda.kernels import records
from sennit.backends.cuda.launch import Shape
from sennit.backends.cuda.seats import SeatedSampler, Seats
from sennit.program.limits import MAX_DRAFT_ROWS
from sennit.program.step import NO_TOKEN, Sampler, StepInput

_CHUNK_ROWS, _IDLE = records.CHUNK_ROWS.value, records.IDLE.value
_SCORING = SeatedSampler(Sampler(tokens=(), num_prompt_tokens=0), 0)


def round_up(count: int, limit: int) -> int:
    """To 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192 and so on."""
    power = next_power_of_2(count) if count else 0
    return int(min(power * 3 // 4 if 32 < count <= power * 3 // 4 else power, limit))


class StepTables:
    """`words` for a step that `seats` has admitted. With `room`, each output can keep so many samples."""

    def __init__(self, step: StepInput, seats: Seats, max_rows: int, num_tracks: int, room: int = 0) -> None:
        self._step, self._seats, self._room = step, seats, room
        self.words = array("i", [0] * records.HEADER_WORDS.value)
        self._no_table = self._add([0])
        self._scoring = self._add(_SCORING.words)
        self._samplers: dict[int, tuple[SeatedSampler, int, int]] = {}  # by sequence, with two addresses
        lengths = [end - start for start, end in pairwise(step.row_starts)]
        num_sequences = round_up(len(lengths), max_rows)
        chunks = [
            word
            for index, length in enumerate(lengths)
            for offset in range(0, length, _CHUNK_ROWS)
            for word in (index, offset)
        ]
        num_rows, num_chunks = round_up(len(step.tokens), max_rows), round_up(len(chunks) // 2, max_rows)
        num_picked = max(len(step.picked_rows), MAX_DRAFT_ROWS) if step.picked_rows else 0
        num_outputs = round_up(len(step.output_rows), max_rows)
        # Padding belongs to one more sequence, which has no rows.
        lists = (
            self._rows(num_rows, idle=num_sequences),
            self._sequences(num_sequences + 1, num_tracks),
            chunks + [num_sequences, 0] * (num_chunks - len(chunks) // 2),
            step.picked_rows + [-1] * (num_picked - len(step.picked_rows)),
            self._outputs(num_outputs),
        )
        header = [*map(self._add, lists), records.TABLES.value + num_tracks]
        self.words[: len(header)] = array("i", header)
        samplers = [sampler for sampler, _, _ in self._samplers.values()]
        self.shape = Shape(
            rows=num_rows,
            sequences=num_sequences,
            chunks=num_chunks,
            chunk_rows=next_power_of_2(min(max(lengths), _CHUNK_ROWS)),
            picked=num_picked,
            outputs=num_outputs,
            taps=frozenset(step.taps[1::2]),
            last_tap=step.last_tap,
            has_top_k=any(sampler.has_top_k for sampler in samplers),
            has_top_p=any(sampler.has_top_p for sampler in samplers),
            has_processed=bool(step.num_top)
            and not room
            and any(sampler.settings.processed_logprobs for sampler in samplers),
        )

    def _add(self, words: Iterable[int]) -> int:
        address = len(self.words)
        self.words.extend(words)
        return address

    def _rows(self, count: int, idle: int) -> list[int]:
        step = self._step
        words: list[int] = []
        for index, (start, end) in enumerate(pairwise(step.row_starts)):
            for position, token in enumerate(step.tokens[start:end], step.positions[index]):
                words += token, position, index
        return words + [0, 0, idle] * (count - len(step.tokens))

    def _sequences(self, count: int, num_tracks: int) -> list[int]:
        step, first_table = self._step, records.TABLES.value
        width = first_table + num_tracks
        words = [0, 0, *[self._no_table] * num_tracks] * count
        for index, (start, end) in enumerate(pairwise(step.row_starts)):
            words[index * width : index * width + first_table] = start, end - start
        required = [(index, track) for index in range(len(step.seats)) for track in self._seats.tracks]
        for index, track in (*required, *zip(step.taps[::2], step.taps[1::2], strict=True)):
            table = self._seats[step.seats[index]].tables.get(track, ())
            words[index * width + first_table + track] = self._add([len(table)])
            self.words.extend(table)
        return words

    def _outputs(self, count: int) -> list[int]:
        step = self._step
        words: list[int] = []
        for index, (row, target) in enumerate(zip(step.output_rows, step.output_targets, strict=True)):
            sequence = bisect_right(step.row_starts, row) - 1
            length = step.positions[sequence] + row - step.row_starts[sequence] + 1
            sampler, history, allowed = self._scoring, 0, 0
            if target == NO_TOKEN:
                _, sampler, history = self._samplers.get(sequence) or self._add_sampler(sequence)
                if index in step.allowed:
                    allowed = self._add(array("i", step.allowed[index].tobytes()))
            reports = bool(self._room) or index in step.num_top
            logprobs = self._add_room()
            words += row, target, length, reports, sampler, history, allowed, length + self._room, logprobs
        return words + [0, _IDLE, 0, 0, self._scoring, 0, 0, 0, 0] * (count - len(step.output_rows))

    def _add_sampler(self, sequence: int) -> tuple[SeatedSampler, int, int]:
        step = self._step
        sampler, position = self._seats[step.seats[sequence]].sampler, step.positions[sequence]
        if sampler is None or position > len(sampler.history):
            raise ValueError(
                f"sequence {sequence} has no sampler that has seen the tokens before position {position}"
            )
        sampler.history[position:] = array(
            "i", step.tokens[step.row_starts[sequence] : step.row_starts[sequence + 1]]
        )
        address, history = self._add(sampler.words), 0
        if sampler.has_penalties or self._room:
            history = self._add(sampler.history)
            self._add_room()
        self._samplers[sequence] = sampler, address, history
        return self._samplers[sequence]

    def _add_room(self) -> int:
        return self._add(array("i", [0]) * self._room) if self._room else 0
