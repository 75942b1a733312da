"""A step as values: what the host asks of an executor, and what it gets back."""

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sennit.program.formats import Array

NO_UNIT = -1  # in a table: a page that is gone, or a state that starts from zeros
NO_TOKEN = -1  # as a target: sample one; as a result: see the status
ALL_TOKENS = -1  # as the number of top logprobs


def state_table(source: int, stores: Iterable[tuple[int, int]]) -> list[int]:
    """A sequence's table for a recurrent track.

    The step starts from the state in slot `source`. For each (count, slot) of `stores`, in rising order, it
    leaves in that slot the state after the first `count` of its rows. Only the last may overwrite the source.
    """
    table = [source]
    for store in stores:
        table += store
    return table


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """How one sequence draws its tokens. A draw is a hash of `seed`, `sample_index` and the position."""

    tokens: Sequence[int]  # so far; an executor extends its own copy with the tokens of later steps
    num_prompt_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    sample_index: int = 0
    processed_logprobs: bool = False  # report the distribution that was sampled, not that of the raw logits
    min_tokens: int = 0  # end tokens are forbidden until the reply has this many
    end_tokens: frozenset[int] = frozenset()
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def allows_a_token(self, length: int, allowed: Array | None, vocab_size: int) -> bool:
        """Whether any token could follow `length` tokens, whatever the logits."""
        bits = np.ones(vocab_size, np.uint8)
        if allowed is not None:
            bits = np.unpackbits(allowed.view(np.uint8), bitorder="little")[:vocab_size]
        banned = {token for token, bias in self.logit_bias.items() if bias == -np.inf}
        if length < self.num_prompt_tokens + self.min_tokens:
            banned |= self.end_tokens
        return not banned.issuperset(np.flatnonzero(bits).tolist())


class StepInput(NamedTuple):
    """One step, in flat lists of integers. A row is a token, and the rows of a sequence lie together.

    A running sequence has a seat in the executor, where its tables and its sampler stay from step to step.
    So a step holds only what has changed. The executor applies `arrivals`, `table_changes` and `copies`, in
    that order, and then computes. Two sequences of a step never share a seat, or write to the same unit.
    """

    tokens: list[int]  # by row
    row_starts: list[int]  # by sequence, and then the number of rows
    positions: list[int]  # by sequence: of its first row
    seats: list[int]  # by sequence
    arrivals: dict[int, Sampler | None]  # seats that have a new sequence, whose tables start empty
    table_changes: list[int]  # runs of seat, track, first, count and `count` entries, which end the table
    copies: list[int]  # triples of track, source unit and target unit
    taps: list[int]  # pairs of a sequence and the track of a tap that stores its rows
    picked_rows: list[int]  # for `GatherPicked`
    output_rows: list[int]  # whose logits are wanted, in rising order
    output_targets: list[int]  # by output: the token to score, or NO_TOKEN to sample one
    num_top: dict[int, int]  # for the outputs that want logprobs: how many beside their own token's
    allowed: dict[int, Array]  # for the outputs that have a grammar: int32 words with a bit for each token
    bindings: list[list[tuple[Array, Array]]]  # by sequence, if ops are `Bound`: each layer's keys and values
    last_tap: int | None = None  # a track: nothing after its tap is needed

    @classmethod
    def empty(cls, last_tap: int | None = None) -> "StepInput":
        """A step for the `add` methods to fill. Nothing changes it once it has been run."""
        return cls([], [0], [], [], {}, [], [], [], [], [], [], {}, {}, [], last_tap)

    def add_sequence(self, seat: int, tokens: list[int], position: int) -> int:
        """Returns the row of its first token."""
        first_row = len(self.tokens)
        self.tokens.extend(tokens)
        self.row_starts.append(len(self.tokens))
        self.positions.append(position)
        self.seats.append(seat)
        return first_row

    def add_table_change(self, seat: int, track: int, first: int, entries: list[int]) -> None:
        self.table_changes.extend((seat, track, first, len(entries), *entries))

    def add_arrival(self, seat: int, tables: Mapping[int, list[int]], sampler: Sampler | None = None) -> None:
        """Seat a sequence with whole tables, by track."""
        self.arrivals[seat] = sampler
        for track, table in tables.items():
            self.add_table_change(seat, track, 0, table)

    def add_output(
        self, row: int, target: int = NO_TOKEN, num_top: int | None = None, allowed: Array | None = None
    ) -> None:
        if num_top is not None:
            self.num_top[len(self.output_rows)] = num_top
        if allowed is not None:
            self.allowed[len(self.output_rows)] = allowed
        self.output_rows.append(row)
        self.output_targets.append(target)

    def each_table_change(self) -> Iterator[tuple[int, int, int, list[int]]]:
        """The arguments of each `add_table_change`."""
        start = 0
        while start < len(self.table_changes):
            seat, track, first, count = self.table_changes[start : start + 4]
            start += 4 + count
            yield seat, track, first, self.table_changes[start - count : start]


class Status(enum.Enum):
    OK = enum.auto()
    NOT_FINITE = enum.auto()  # the logits hold NaN or infinity
    NOTHING_ALLOWED = enum.auto()  # by the grammar, min_tokens and logit_bias together


OK = Status.OK  # for code that runs in every step: Python looks an enum's members up slowly


class Logprobs(NamedTuple):
    values: Array  # float32: the token's, then those of the top tokens or of the whole vocabulary
    ids: Array  # int32: the token, its rank, then the top tokens


class StepResult(NamedTuple):
    """By output, in the order of `StepInput.output_rows`. One output's failure leaves the others valid."""

    tokens: list[int]  # sampled or scored; NO_TOKEN unless the status is OK
    statuses: list[Status]
    logprobs: dict[int, Logprobs]  # for the outputs that wanted them
    seconds: float  # spent computing


class Reply(NamedTuple):
    """What a decode loop sampled for one sequence."""

    tokens: list[int]
    logprobs: list[float]
    status: Status
