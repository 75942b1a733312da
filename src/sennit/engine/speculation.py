"""Chooses each sequence's draft, from the proposer or the drafter, and keeps a faulty proposer from doing harm."""

import logging
import operator
import traceback
from dataclasses import dataclass, field
from itertools import islice
from weakref import WeakKeyDictionary, WeakSet

from sennit.engine.caching_drafter import CachingDrafter
from sennit.engine.drafter import Assistant, Drafter
from sennit.engine.guessing import Guesser, judge
from sennit.engine.policy import MAX_PLAIN_ROWS, Odds, Plan, Policy
from sennit.engine.request import Request, Sequence
from sennit.engine.scheduler import Chunk
from sennit.load.loader import LoadedModel
from sennit.program.limits import MAX_DRAFT_ROWS
from sennit.proposers import DraftContext, Proposer

# With the token before them, 12 rows: whole tiles on every instruction set.
MAX_DRAFT_TOKENS = 11
# The weight that a proposer's record on a sequence keeps after each draft.
_MEMORY = 0.8
_NO_PLAN = Plan(0, 0.0)

_log = logging.getLogger("sennit")


@dataclass(slots=True)
class _Record:
    context: DraftContext
    odds: Odds
    proposed: list[int] = field(default_factory=list)  # in this step; it is judged even if it isn't verified


class Speculator:
    """A step calls `draft`, then `observe` for each chunk, and then `end_step`."""

    def __init__(self, proposer: Proposer, model: LoadedModel) -> None:
        self.num_drafted = self.num_accepted = 0
        self.policy = Policy(model.work, model.drafter.work if model.drafter else None)
        self.guesser = None
        if model.drafter is not None:
            drafter: Drafter
            if model.drafter.num_target_outputs:
                drafter = Assistant(model.drafter)
            else:
                drafter = model.cache.guest = CachingDrafter(model.drafter, model.cache)
            self.guesser = Guesser(drafter, self.policy, model.options.max_step_seconds)
        self._proposer, self._cache = proposer, model.cache
        self._vocab_size, self._max_model_len = model.decoder.vocab_size, model.limits.max_model_len
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        self._barred: WeakSet[Request] = WeakSet()
        self._only_decodes = False  # this step, and with few enough rows for drafts
        self._accepted_before = 0

    def draft(self, chunks: list[Chunk], max_tokens: int) -> list[Chunk]:
        """The chunks, with drafts for those that decode, from the rows and the memory that the step can spare."""
        num_rows = sum(chunk.end - chunk.start for chunk in chunks)
        self._only_decodes, self._accepted_before = 0 < num_rows <= MAX_PLAIN_ROWS, self.num_accepted
        if not self._only_decodes:
            return chunks
        spare, rate = min(max_tokens - num_rows, MAX_DRAFT_ROWS), self.policy.rate(num_rows)
        drafts: dict[int, list[int]] = {}  # by seat
        rivals, num_proposed = [], 0
        for chunk in chunks:
            request = chunk.sequence.request
            room = min(
                spare, MAX_DRAFT_TOKENS, request.max_length - chunk.end - 1, request.max_chunk_tokens - 1
            )
            if not chunk.sequence.is_decoding:
                self._only_decodes = False
            elif room > 0 and request not in self._barred:
                drafts[chunk.seat], plan = self._proposal(chunk.sequence, rate, num_rows + num_proposed, room)
                rivals.append((chunk, room, plan))
                num_proposed += plan.length
        if self.guesser is not None and self._only_decodes:  # a prompt's first token never waits for it
            drafts |= {seat: draft for seat, draft in self.guesser.draft(rivals, num_rows).items() if draft}
        drafted = []
        for chunk in chunks:
            draft = drafts.get(chunk.seat, [])[:spare]
            if draft and self._cache.reserve_draft(chunk.lease, chunk.end + len(draft)):
                chunk = chunk._replace(draft=tuple(draft))
            drafted.append(chunk)
            spare -= len(chunk.draft)
        return drafted

    @property
    def is_observing(self) -> bool:
        """Whether `observe` can learn anything from this step."""
        return self._only_decodes or bool(self._records)

    def observe(self, chunk: Chunk, num_accepted: int) -> None:
        """Learn from a chunk whose tokens have been appended."""
        if not self.is_observing:
            return
        self.num_drafted += len(chunk.draft)
        self.num_accepted += num_accepted
        chunk.sequence.request.num_drafted_tokens += len(chunk.draft)
        chunk.sequence.request.num_accepted_tokens += num_accepted
        sampled = chunk.sequence.tokens[chunk.end :]
        if (record := self._records.get(chunk.sequence)) is not None and record.proposed:
            record.odds.add(*judge(record.proposed, sampled))
            record.proposed = []
        if self.guesser is not None and self._only_decodes:
            self.guesser.observe(chunk, sampled)

    def end_step(self, chunks: list[Chunk], seconds: float) -> None:
        """`seconds` are those of the target's programs."""
        if self.guesser is not None:
            self.guesser.drafter.end_step(chunks)
        if not self._only_decodes or seconds <= 0:
            return
        num_drafted = sum(len(chunk.draft) for chunk in chunks)
        batch = [(chunk.sequence.output.index, chunk.sequence.request.output.request_id) for chunk in chunks]
        self.policy.rows.observe(batch, len(chunks) + num_drafted, seconds)
        guessing = 0.0 if self.guesser is None else self.guesser.cost
        self.policy.observe(len(chunks), num_drafted, self.num_accepted - self._accepted_before, guessing)

    def _proposal(self, sequence: Sequence, rate: float, num_rows: int, room: int) -> tuple[list[int], Plan]:
        """As much of the proposer's draft as pays."""
        if (record := self._records.get(sequence)) is None:
            context = DraftContext(sequence.request.output.request_id, sequence.index, [])
            record = self._records[sequence] = _Record(context, Odds(_MEMORY))
        chance = record.odds.chance(0.5, 1)
        plan = self.policy.plan(rate, num_rows, room, chance)
        proposed = record.proposed = self._propose(sequence, record.context, max(plan.length, 1))
        if len(proposed) < plan.length:
            plan = self.policy.plan(rate, num_rows, len(proposed), chance) if proposed else _NO_PLAN
        return proposed[: plan.length], plan

    def _propose(self, sequence: Sequence, context: DraftContext, limit: int) -> list[int]:
        room = self._max_model_len - len(sequence.tokens)
        try:
            # The proposer gets a copy of the tokens, so that it can't change the request.
            context.token_ids += sequence.tokens[len(context.token_ids) :]
            context.limit = limit
            draft = [operator.index(token) for token in islice(self._proposer.propose(context), room + 1)]
            if len(draft) > room or not all(0 <= token < self._vocab_size for token in draft):
                raise ValueError(f"its draft {draft!r:.60} leaves the vocabulary or the context")
        except BaseException as error:  # even SystemExit, which would stop the engine for all requests
            _log.warning(
                "the proposer failed, so request %s goes on without drafts: %s",
                sequence.request.output.request_id,
                traceback.format_exception_only(error)[-1].strip(),
            )
            self._barred.add(sequence.request)
            return []
        return draft[:limit]
