"""What a draft is expected to gain and to cost. It reads a clock, which no output can depend on.

Gains are in tokens, and costs in steps of one row.
"""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

from sennit.program.limits import MAX_DRAFT_ROWS
from sennit.program.program import Work

# A step with more rows than this is bound by arithmetic on most CPUs, and gets no drafts.
MAX_PLAIN_ROWS = 12
# Until they are measured: a further row's share of a step, and a prefilled token's share of a drafter's pass.
_ROW_SHARE, _PREFILL_SHARE = 0.1, 0.2
# The share of a surprise that is believed, and the largest logarithm that it counts as, so that one step that
# lost its core does little harm. Both are for rows that have never been timed, and fall with experience.
_FIRST_TRUST, _LEAST_TRUST = 0.7, 0.15
_FIRST_SURPRISE, _LEAST_SURPRISE = 0.9, 0.25
# A length that seems too dear is never timed again. So estimates move back towards their start this often.
_AGING_STEPS, _MAX_EXPERIENCE = 64, 12
# Drafts of one steady length teach nothing. So some steps go without, at gaps that double up to the longest.
_SHORTEST_GAP, _LONGEST_GAP = 2, 128
_PROHIBITIVE_RATE = 1e9
_NUM_TIMINGS = 9
# The weight that the recent speed keeps after each step.
_SPEED_MEMORY = 0.9


@dataclass(slots=True)
class Odds:
    """How often recent guesses were right."""

    memory: float  # the weight that the counts keep at each `add`
    hits: float = 0.0
    misses: float = 0.0

    def add(self, hits: int, misses: int) -> None:
        self.hits = self.memory * self.hits + hits
        self.misses = self.memory * self.misses + misses

    def chance(self, prior: float, weight: float) -> float:
        """`prior` counts as `weight` guesses."""
        return (self.hits + prior * weight) / (self.hits + self.misses + weight)


class RowCosts:
    """A step's cost by its number of rows.

    Seconds change with the context's length and the machine's load. So it learns only from the ratio of two
    successive steps of the same sequences, and spreads each surprise over the rows by which they differ.
    """

    def __init__(self, work: Work) -> None:
        # Another row reads other experts, so that share of the weights isn't free for it.
        share = _ROW_SHARE + (1 - _ROW_SHARE) * work.routed_bytes / work.weight_bytes
        costs = (1 + share * extra for extra in range(MAX_PLAIN_ROWS + MAX_DRAFT_ROWS))
        self._first_growths = [math.log(larger / smaller) for smaller, larger in itertools.pairwise(costs)]
        self._growths = list(self._first_growths)  # entry i is from i + 1 rows to i + 2
        self._experience = [0.0] * len(self._growths)
        self._previous: tuple[Sequence[object], int, float] | None = None
        self._units: deque[float] = deque(maxlen=_NUM_TIMINGS)
        self._num_steps = self._last_plain = 0
        self._tabulate()

    @property
    def unit_seconds(self) -> float | None:
        """Of a step of one row, once any step has been timed."""
        return median_low(self._units) if self._units else None

    @property
    def wants_plain_step(self) -> bool:
        return self._num_steps - self._last_plain >= max(_SHORTEST_GAP, min(self._last_plain, _LONGEST_GAP))

    def observe(self, batch: Sequence[object], num_rows: int, seconds: float) -> None:
        """`batch` names each sequence of a step that only decodes."""
        if self._previous is not None and self._previous[0] == batch and self._previous[1] != num_rows:
            (few, short), (many, long) = sorted([self._previous[1:], (num_rows, seconds)])
            surprise = math.log(long / short * self.by_rows[few] / self.by_rows[many])
            self._learn(range(few - 1, many - 1), surprise)
        self._previous = batch, num_rows, seconds
        self._units.append(seconds / self.by_rows[num_rows])
        self._num_steps += 1
        if num_rows == len(batch):
            self._last_plain = self._num_steps
        if self._num_steps % _AGING_STEPS == 0:
            for index, first in enumerate(self._first_growths):
                self._growths[index] += (first - self._growths[index]) / (4 + 2 * self._experience[index])
            self._tabulate()

    def _learn(self, rows: range, surprise: float) -> None:
        """The rows that have been timed least take the most of it."""
        doubts = [1 / (1 + self._experience[index]) for index in rows]
        largest, total = max(_FIRST_SURPRISE * max(doubts), _LEAST_SURPRISE), sum(doubts)
        change = max(_FIRST_TRUST * max(doubts), _LEAST_TRUST) * max(-largest, min(surprise, largest))
        for index, doubt in zip(rows, doubts, strict=True):
            self._growths[index] = max(self._growths[index] + change * doubt / total, 0.0)
            self._experience[index] = min(self._experience[index] + doubt / total, _MAX_EXPERIENCE)
        self._tabulate()

    def _tabulate(self) -> None:
        self.by_rows = [0.0, *map(math.exp, itertools.accumulate(self._growths, initial=0.0))]


class Timing:
    """The cost of some work that recurs."""

    def __init__(self, rows: RowCosts, expected: float) -> None:
        self._rows, self._expected = rows, expected
        self._seconds: deque[float] = deque(maxlen=_NUM_TIMINGS)

    def observe(self, seconds: float) -> None:
        self._seconds.append(seconds)

    def cost(self) -> float:
        """The first run is slow, since it touches its memory, so one timing alone isn't trusted."""
        unit = self._rows.unit_seconds
        return self._expected if unit is None or len(self._seconds) < 2 else median_low(self._seconds) / unit


class Plan(NamedTuple):
    length: int
    profit: float  # the tokens expected, less those that its time would have given anyway


class Policy:
    """A token is worth drafting if its chance exceeds the tokens that the engine would make in the time it takes."""

    def __init__(self, work: Work, draft_work: Work | None) -> None:
        self.rows = RowCosts(work)
        share = 0.0 if draft_work is None else draft_work.weight_bytes / work.weight_bytes
        self.guess = Timing(self.rows, share)  # one pass of the drafter
        self.prefill = Timing(self.rows, share * _PREFILL_SHARE)  # one token of a long pass
        self._tokens = self._time = 1.0  # recent means, each as a multiple of a step without drafts

    def rate(self, num_rows: int) -> float:
        """The tokens that the engine makes in a unit of time, where a step has this many rows before its drafts."""
        if self.rows.wants_plain_step:
            return _PROHIBITIVE_RATE
        return max(self._tokens / self._time, 1.0) * num_rows / self.rows.by_rows[num_rows]

    def observe(self, num_rows: int, num_drafted: int, num_accepted: int, guessing: float) -> None:
        """`guessing` is what the drafter's passes cost."""
        costs = self.rows.by_rows
        time = (costs[num_rows + num_drafted] + guessing) / costs[num_rows]
        self._tokens += (1 - _SPEED_MEMORY) * (1 + num_accepted / num_rows - self._tokens)
        self._time += (1 - _SPEED_MEMORY) * (time - self._time)

    def plan(
        self,
        rate: float,
        num_rows: int,
        room: int,
        chance: float,
        known: Sequence[float] = (),
        guess_cost: float = 0.0,
    ) -> Plan:
        """The best draft of up to `room` tokens, for a step that has `num_rows` without it.

        Its first tokens are already `known`, with those chances. Each other has `chance`, and `guess_cost` to pay.
        """
        costs = self.rows.by_rows
        best, survival, gain = Plan(0, 0.0), 1.0, 0.0
        for length in range(1, min(room, len(costs) - 1 - num_rows) + 1):
            survival *= known[length - 1] if length <= len(known) else chance
            gain += survival
            cost = costs[num_rows + length] - costs[num_rows] + guess_cost * max(length - len(known), 0)
            if gain - rate * cost >= best.profit:
                best = Plan(length, gain - rate * cost)
        return best
