"""Decides how many tokens to draft for each sequence, and keeps a faulty proposer from doing harm."""

import logging
import math
import operator
import traceback
from dataclasses import dataclass
from itertools import islice
from weakref import WeakKeyDictionary, WeakSet

from sennit.cache.manager import CacheManager
from sennit.engine.request import Request, Sequence
from sennit.engine.scheduler import Chunk
from sennit.program.limits import MAX_DRAFT_ROWS
from sennit.program.program import Work
from sennit.proposers import DraftContext, Proposer

# With the token before them, 12 rows: whole tiles on every instruction set.
MAX_DRAFT_TOKENS = 11
# The chance of being accepted at which a drafted token pays for its row. It grows with the batch, as the
# step turns from reading weights to multiplying, and passes 1 at 13 sequences.
_BASE_CHANCE, _CHANCE_PER_SEQUENCE = 0.12, 0.07
# The weight that a sequence's record keeps after each draft.
_MEMORY = 0.8

_log = logging.getLogger("sennit")


@dataclass(slots=True)
class _Record:
    context: DraftContext
    guess: int | None = None  # the draft's first token, which is judged even when it isn't verified
    hits: float = 0.0
    misses: float = 0.0

    def draft_length(self, least_chance: float) -> int:
        chance = (self.hits + 0.5) / (self.hits + self.misses + 1)
        return int(math.log(least_chance) / math.log(chance))


class Speculator:
    def __init__(
        self, proposer: Proposer, cache: CacheManager, work: Work, vocab_size: int, max_model_len: int
    ) -> None:
        self.num_drafted = self.num_accepted = 0
        self._proposer, self._cache = proposer, cache
        self._vocab_size, self._max_model_len = vocab_size, max_model_len
        # Another row reads other experts, so that share of the weights isn't free for it.
        self._routed_share = work.routed_bytes / work.weight_bytes
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        self._barred: WeakSet[Request] = WeakSet()

    def draft(self, chunks: list[Chunk], max_tokens: int) -> list[Chunk]:
        """The chunks, with drafts for those that decode, from the rows and the memory that the step can spare."""
        num_rows = sum(chunk.end - chunk.start for chunk in chunks)
        if (chance := self._least_chance(num_rows)) >= 1:
            return chunks
        spare = min(max_tokens - num_rows, MAX_DRAFT_ROWS)
        drafted = []
        for chunk in chunks:
            draft = self._draft(chunk, spare, chance)
            drafted.append(chunk._replace(draft=tuple(draft)) if draft else chunk)
            spare -= len(draft)
        return drafted

    def observe(self, chunk: Chunk, num_accepted: int) -> None:
        """Learn from a chunk whose tokens have been appended."""
        record = self._records.get(chunk.sequence)
        if record is None or record.guess is None or len(chunk.sequence.tokens) <= chunk.end:
            return
        hits = num_accepted if chunk.draft else int(chunk.sequence.tokens[-1] == record.guess)
        record.hits = _MEMORY * record.hits + hits
        record.misses = _MEMORY * record.misses + (hits < max(len(chunk.draft), 1))
        record.guess = None
        self.num_drafted += len(chunk.draft)
        self.num_accepted += num_accepted

    def _draft(self, chunk: Chunk, spare_rows: int, least_chance: float) -> list[int]:
        sequence, request = chunk.sequence, chunk.sequence.request
        room = min(
            spare_rows, MAX_DRAFT_TOKENS, request.max_length - chunk.end - 1, request.max_chunk_tokens - 1
        )
        if room <= 0 or not sequence.is_decoding or request in self._barred:
            return []
        if (record := self._records.get(sequence)) is None:
            context = DraftContext(request.output.request_id, sequence.index, [])
            record = self._records[sequence] = _Record(context)
        length = min(room, record.draft_length(least_chance))
        draft = self._propose(sequence, record.context, max(length, 1))
        record.guess = draft[0] if draft else None
        if length and draft and self._cache.reserve_draft(chunk.lease, chunk.end + len(draft)):
            return draft
        return []

    def _least_chance(self, num_rows: int) -> float:
        chance = _BASE_CHANCE + _CHANCE_PER_SEQUENCE * num_rows
        return chance + self._routed_share * (1 - chance)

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
