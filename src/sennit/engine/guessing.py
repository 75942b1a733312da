"""Decides when a drafter runs, and how far each of its drafts goes."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from sennit.engine.drafter import Drafter
from sennit.engine.policy import MAX_PLAIN_ROWS, Odds, Plan, Policy
from sennit.engine.request import Sequence
from sennit.engine.scheduler import Chunk
from sennit.load.drafter import DRAFTER_ROWS

# A backlog up to this long joins a round's first pass. A longer one gets passes of its own.
_SHORT_BACKLOG = DRAFTER_ROWS // MAX_PLAIN_ROWS
# A reply is expected to go on for as long as it has so far, and at least for this many tokens.
_LEAST_HORIZON = 128
# The share of the time that goes to finding out whether a drafter that doesn't pay has begun to.
_PROBING_SHARE = 0.02
# What is assumed of a new drafter. A sequence starts from the drafter's record on all of them.
_FIRST_CHANCE, _FIRST_WEIGHT, _SEQUENCE_WEIGHT = 0.7, 4, 12
_ENGINE_MEMORY, _SEQUENCE_MEMORY = 0.99, 0.95
_CONFIDENCE_LEVELS = 10

# Whether the sequence is greedy, and the drafter's confidence in tenths.
_Level = tuple[bool, int]


@dataclass(slots=True)
class _Draft:
    chunk: Chunk
    room: int
    chance: float  # of a token that hasn't been guessed yet
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    levels: list[_Level] = field(default_factory=list)


def judge(guessed: list[int], sampled: list[int]) -> tuple[int, int]:
    """Hits and misses. Guesses after a miss, or beyond what was sampled, count as neither."""
    for index, (guess, token) in enumerate(zip(guessed, sampled, strict=False)):
        if guess != token:
            return index, 1
    return min(len(guessed), len(sampled)), 0


class Guesser:
    def __init__(self, drafter: Drafter, policy: Policy, max_step_seconds: float | None) -> None:
        self.drafter, self._policy, self._max_step_seconds = drafter, policy, max_step_seconds
        self.cost = 0.0  # of the latest round's passes
        self._overall = Odds(_ENGINE_MEMORY)
        self._by_level: defaultdict[_Level, Odds] = defaultdict(lambda: Odds(_ENGINE_MEMORY))
        self._by_sequence: WeakKeyDictionary[Sequence, Odds] = WeakKeyDictionary()
        self._unjudged: dict[int, tuple[list[int], list[_Level]]] = {}  # by seat
        self._allowance = 0.0  # for probing

    def draft(self, rivals: list[tuple[Chunk, int, Plan]], num_rows: int) -> dict[int, list[int]]:
        """By seat, the drafts that replace the proposer's. Each chunk comes with its room and the proposer's plan."""
        self.cost, self._unjudged = 0.0, {}
        policy, rate = self._policy, self._policy.rate(num_rows)
        drafts = self._ready(self._choose(rivals, rate, num_rows))
        guess_cost, active = policy.guess.cost(), drafts

        def plan(draft: _Draft, room: int) -> int:
            others = sum(len(other.tokens) for other in drafts) - len(draft.tokens)
            share = guess_cost / max(len(active), 1)
            return policy.plan(rate, num_rows + others, room, draft.chance, draft.chances, share).length

        while active:
            self.cost += guess_cost
            active = self._guess(active)
            active = [draft for draft in active if plan(draft, draft.room) > len(draft.tokens)]
        self._unjudged = {draft.chunk.seat: (draft.tokens, draft.levels) for draft in drafts}
        return {draft.chunk.seat: draft.tokens[: plan(draft, len(draft.tokens))] for draft in drafts}

    def observe(self, chunk: Chunk, sampled: list[int]) -> None:
        """Guesses are judged whether or not they were verified."""
        if chunk.seat not in self._unjudged:
            return
        tokens, levels = self._unjudged.pop(chunk.seat)
        hits, misses = judge(tokens, sampled) if tokens else (0, 1)
        self._overall.add(hits, misses)
        self._by_sequence[chunk.sequence].add(hits, misses)
        for index, level in enumerate(levels[: hits + misses]):
            self._by_level[level].add(index < hits, index == hits)

    def _choose(self, rivals: list[tuple[Chunk, int, Plan]], rate: float, num_rows: int) -> list[_Draft]:
        """The sequences for which it beats the proposer by enough to pay for its backlog, or else one to probe."""
        policy, chosen, declined = self._policy, [], []
        guess_cost, prefill_cost = policy.guess.cost(), policy.prefill.cost()
        for chunk, room, rival in rivals:
            if (room := min(room, self.drafter.room(chunk))) <= 0:
                continue
            chance = self._chance(chunk.sequence)
            plan = policy.plan(rate, num_rows, room, chance, guess_cost=guess_cost / len(rivals))
            backlog_cost = (self.drafter.backlog(chunk) - 1) * prefill_cost
            num_steps = _horizon(chunk) / (1 + chance * plan.length)
            if (plan.profit - rival.profit) * num_steps > rate * backlog_cost:
                chosen.append(_Draft(chunk, room, chance))
            elif not rival.length:
                declined.append((backlog_cost + guess_cost, _Draft(chunk, 1, chance)))
        if declined and not chosen:
            self._allowance += _PROBING_SHARE * policy.rows.by_rows[num_rows]
            cost, draft = min(declined, key=lambda pair: pair[0])
            if cost <= self._allowance:
                self._allowance -= min(cost, guess_cost + DRAFTER_ROWS * prefill_cost)
                return [draft]
        return chosen

    def _ready(self, drafts: list[_Draft]) -> list[_Draft]:
        """Those that have a short backlog, after one long pass at most, so that no stream stalls."""
        drafter, policy = self.drafter, self._policy
        if behind := next((each for each in drafts if drafter.backlog(each.chunk) > _SHORT_BACKLOG), None):
            max_rows, started = DRAFTER_ROWS, time.perf_counter()
            if self._max_step_seconds and (unit := policy.rows.unit_seconds):
                max_rows = max(int(self._max_step_seconds / (unit * policy.prefill.cost())), _SHORT_BACKLOG)
            if (count := drafter.catch_up(behind.chunk, max_rows)) >= _SHORT_BACKLOG:
                policy.prefill.observe((time.perf_counter() - started) / count)
        return [
            each
            for each in drafts
            if drafter.room(each.chunk) and drafter.backlog(each.chunk) <= _SHORT_BACKLOG
        ]

    def _guess(self, drafts: list[_Draft]) -> list[_Draft]:
        """Add a token to each draft. Returns those that got one."""
        started = time.perf_counter()
        guesses = self.drafter.guess([draft.chunk for draft in drafts], [draft.tokens for draft in drafts])
        self._policy.guess.observe(time.perf_counter() - started)
        overall = self._overall.chance(_FIRST_CHANCE, _FIRST_WEIGHT)
        for draft, guess in zip(drafts, guesses, strict=True):
            if guess is None:
                continue
            is_greedy = draft.chunk.sequence.request.params.temperature == 0
            level = is_greedy, min(int(guess.confidence * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1)
            # Confidence is worth what it has been worth so far, and at first lifts or lowers the usual chance.
            chance = self._by_level[level].chance(min(overall * (0.5 + guess.confidence), 1), _FIRST_WEIGHT)
            draft.tokens.append(guess.token)
            draft.levels.append(level)
            draft.chances.append(chance * min(draft.chance / overall, 1))
        return [draft for draft, guess in zip(drafts, guesses, strict=True) if guess is not None]

    def _chance(self, sequence: Sequence) -> float:
        odds = self._by_sequence.setdefault(sequence, Odds(_SEQUENCE_MEMORY))
        return odds.chance(self._overall.chance(_FIRST_CHANCE, _FIRST_WEIGHT), _SEQUENCE_WEIGHT)


def _horizon(chunk: Chunk) -> int:
    request = chunk.sequence.request
    return min(request.max_length - chunk.end, max(chunk.end - request.num_prompt_tokens, _LEAST_HORIZON))
