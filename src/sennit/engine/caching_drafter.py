"""A drafter that has a cache of its own: a small model, an MTP head or EAGLE-3."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sennit.cache.manager import CacheManager, Lease
from sennit.cache.tree import common_length
from sennit.engine.drafter import Drafter, add_rows
from sennit.engine.scheduler import Chunk
from sennit.load.drafter import DRAFTER_ROWS, LoadedDrafter
from sennit.program.limits import PAGE_TOKENS
from sennit.program.step import StepInput


@dataclass(eq=False, slots=True)
class _Follower:
    """The drafter's cache for one running sequence."""

    lease: Lease
    has_run: bool = False
    guesses: list[int] = field(default_factory=list)  # whose rows lie past the lease's end


class CachingDrafter(Drafter):
    """It follows a sequence only when asked, so it may be any number of tokens behind.

    Its leases lie in the target's budget and prefix tree, under keys of their own, and give way whenever the
    target needs room. Row t of a small model holds token t. Row t of a head holds token t + 1, beside the
    target's hidden state for token t.
    """

    def __init__(self, model: LoadedDrafter, host: CacheManager) -> None:
        super().__init__(model)
        self._host = host
        self._shift = 0 if model.feed_track is None else 1
        # A head's rows are made again from true hidden states, and a recurrent state never takes in a guess.
        self._keeps_guesses = model.feed_track is None and not model.is_recurrent
        self.forget()

    def room(self, chunk: Chunk) -> int:
        if (
            chunk.is_first or chunk.lease in self._dismissed
        ):  # a first chunk's last page is still to be copied
            return 0
        return self._model.max_positions - chunk.end

    def backlog(self, chunk: Chunk) -> int:
        follower = self._followers.get(chunk.lease) or self._open(chunk)
        lease = follower.lease
        lease.tokens += chunk.sequence.tokens[len(lease.tokens) + self._shift :]
        if follower.guesses:
            if num_right := common_length(follower.guesses, lease.tokens[lease.num_computed : -1]):
                self._cache.commit(lease, lease.num_computed + num_right, publish=False)
            follower.guesses = []
        return len(lease.tokens) - lease.num_computed

    def catch_up(self, chunk: Chunk, max_rows: int) -> int:
        if not self._followers[chunk.lease].has_run:  # another sequence may have computed its prompt since
            self._cache.close(self._followers.pop(chunk.lease).lease, keep=False)
        count = min(self.backlog(chunk) - 1, max_rows, DRAFTER_ROWS)
        return count if count and self._follow([chunk], count) else 0

    def end_lease(self, lease: Lease) -> None:
        self._dismissed.discard(lease)
        if (follower := self._followers.pop(lease, None)) is not None:
            self._cache.close(follower.lease, keep=follower.has_run and not follower.lease.is_private)

    def give_way(self) -> bool:
        if not self._followers:
            return False
        self._dismiss(next(reversed(self._followers)))
        return True

    def forget(self) -> None:
        self._cache = self._host.beside(self._model.layout)
        self._followers: dict[Lease, _Follower] = {}  # by the target's lease
        self._dismissed: set[Lease] = set()  # for lack of memory, so a new start would only be lost again

    def _open(self, chunk: Chunk) -> _Follower:
        request, tokens, shift = chunk.sequence.request, chunk.sequence.tokens, self._shift
        key = request.cache_key
        weights = f"drafter {tokens[:shift]} {key.provenance.weights}"
        key = replace(key, provenance=replace(key.provenance, weights=weights))
        lease = self._cache.open(tokens[shift:], key, len(tokens) - shift - 1)
        lease.is_private = chunk.lease.is_private or key.request_id is not None
        boundaries = request.prompt.boundaries
        for point in (*boundaries, request.num_prompt_tokens - 1):
            lease.snapshot_points.setdefault(point - shift, point in boundaries[:1])
        follower = self._followers[chunk.lease] = _Follower(lease)
        return follower

    def _dismiss(self, lease: Lease) -> None:
        self._cache.close(self._followers.pop(lease).lease, keep=False)
        self._dismissed.add(lease)

    def _follow(self, chunks: Sequence[Chunk], max_rows: int = DRAFTER_ROWS) -> dict[int, int]:
        step, rows, ends = StepInput.empty(), {}, []
        for chunk in chunks:
            follower = self._followers[chunk.lease]
            lease, start = follower.lease, follower.lease.num_computed
            end = min(len(lease.tokens), start + max_rows)
            if not self._cache.reserve(lease, end, end):
                self._dismiss(chunk.lease)
                continue
            self._cache.plan_snapshots(lease, end)
            follower.has_run = True
            ends.append((lease, end, start < chunk.sequence.request.num_prompt_tokens))
            rows[chunk.seat] = add_rows(step, chunk.seat, lease, lease.tokens[start:end], start)
            for track, holding in lease.holdings.items():
                if holding.copy is not None:
                    step.copies.extend((track, *holding.copy))
            step.picked_rows.extend(self._stored_rows(chunk, start, end))
        self._pass("first", step, rows)
        for lease, end, in_prompt in ends:
            self._cache.commit(lease, end, publish=in_prompt)
        return rows

    def _extend(self, chunks: Sequence[Chunk], drafts: Sequence[list[int]]) -> dict[int, int]:
        """It leaves the leases where they are."""
        step, rows = StepInput.empty(), {}
        for chunk, draft in zip(chunks, drafts, strict=True):
            follower = self._followers[chunk.lease]
            position = follower.lease.num_computed + len(draft) - 1
            if not self._cache.reserve_guess(follower.lease, position):
                continue
            rows[chunk.seat] = add_rows(step, chunk.seat, follower.lease, draft[-1:], position)
            if self._model.feed_track is not None:
                step.picked_rows.append(self._last_rows[chunk.seat])
            if self._keeps_guesses:
                follower.guesses = list(draft)
        self._pass("later", step, rows)
        return rows

    def _stored_rows(self, chunk: Chunk, start: int, end: int) -> list[int]:
        """Where the target keeps its hidden states for these positions."""
        if self._model.feed_track is None:
            return []
        pages = chunk.lease.holdings[self._model.feed_track].table
        return [pages[row // PAGE_TOKENS] * PAGE_TOKENS + row % PAGE_TOKENS for row in range(start, end)]
