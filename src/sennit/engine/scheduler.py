"""Decides which tokens each step computes: continuous batching, chunked prefill, admission, preemption."""

from collections import deque
from itertools import islice
from typing import NamedTuple

from sennit.cache.key import Provenance
from sennit.cache.manager import MIN_SHARED_TOKENS, CacheManager, Lease, OptionalRows
from sennit.cache.tree import common_length
from sennit.engine.request import Request, Sequence
from sennit.program.formats import Array

# Tokens between the snapshots of a long prompt.
_SNAPSHOT_INTERVAL = 2048
_NO_POSITIONS = range(0)


class Chunk(NamedTuple):
    """Tokens `start` to `end` of a sequence, which one step computes. The lease has room for them and the draft."""

    sequence: Sequence
    lease: Lease
    seat: int
    is_first: bool  # of this lease, so the sequence is new to its seat
    start: int
    end: int
    scored: range  # the positions whose logits give a logprob of the prompt
    samples: bool  # it reaches the sequence's last token, and a reply is wanted
    draft: tuple[int, ...] = ()  # guesses at the tokens from `end` on
    # Under a grammar: a row of bits for the next token, and one after each guess.
    allowed: Array | None = None


def _chunk(sequence: Sequence, lease: Lease, end: int, *, is_first: bool) -> Chunk:
    request, unscored = sequence.request, sequence.first_unscored
    scored = _NO_POSITIONS if unscored is None else range(unscored, min(end, request.num_prompt_tokens - 1))
    samples = request.generates and end == len(sequence.tokens)
    return Chunk(sequence, lease, sequence.seat, is_first, lease.num_computed, end, scored, samples)


def _reusable(sequence: Sequence) -> int:
    """The most tokens that the cache may supply. It holds no logits, so the last one is always computed."""
    unscored = sequence.first_unscored
    return len(sequence.tokens) - 1 if unscored is None else unscored


def _least_gain(first: Sequence, second: Sequence) -> int:
    """The fewest tokens that are worth sharing between two sequences."""
    return 1 if first.request is second.request else MIN_SHARED_TOKENS + 1


class Scheduler:
    """First come, first served. When memory runs out, the newest running sequence goes back to the queue.

    An unfinished sequence is either waiting or running, and a running one has a lease and a seat of its own.
    Every chunk that `schedule` returns must be run and committed before anything else is called. It works on
    integers, and leaves requests' outputs to its caller.
    """

    def __init__(
        self, cache: CacheManager, provenance: Provenance, max_num_seqs: int, *, prefix_caching: bool
    ) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, Lease] = {}  # oldest first
        self.num_preemptions = 0
        self.num_cached_tokens = 0
        self._provenance = provenance
        self._max_num_seqs = max_num_seqs
        self._free_seats: list[int] = []  # with the running sequences', all from 0 to the highest ever taken
        self._prefix_caching = prefix_caching
        self._is_full = False  # the queue's head didn't fit, and nothing has left since

    def add(self, request: Request) -> None:
        request.cache_key = request.key_under(self._provenance, is_shared=self._prefix_caching)
        self.waiting.extend(request.sequences)

    def schedule(self, max_tokens: int) -> list[Chunk]:
        """The next step. Sequences that wait for their connector sit it out."""
        chunks: list[Chunk] = []
        for sequence, lease in self.running.copy().items():
            if not max_tokens or sequence.lease is None:
                break
            if sequence.is_held:
                continue
            start, length = lease.num_computed, len(sequence.tokens)
            end = length
            if length > start + 1:  # one token always fits
                end = min(length, start + max_tokens, start + sequence.request.max_chunk_tokens)
            while sequence.lease is not None and not self.cache.reserve(lease, end, length):
                self.preempt(next(reversed(self.running)))
            if sequence.lease is not None:
                chunks.append(_chunk(sequence, lease, end, is_first=False))
                max_tokens -= end - start
        if self.waiting and not (self._is_full and self.running):
            self._admit(chunks, max_tokens)
        for chunk in chunks:  # last, so that a snapshot never takes memory that a sequence needs
            if self.waiting and chunk.start < chunk.sequence.request.num_prompt_tokens:
                self._mark_forks(chunk)
            if chunk.lease.snapshot_points:
                self.cache.plan_snapshots(chunk.lease, chunk.end)
        return chunks

    def commit(self, chunk: Chunk, num_accepted: int = 0) -> None:
        in_prompt = chunk.start < chunk.sequence.request.num_prompt_tokens
        self.cache.commit(chunk.lease, chunk.end + num_accepted, publish=in_prompt)

    def preempt(self, sequence: Sequence) -> None:
        self._stop(sequence, keep=True)
        self.waiting.appendleft(sequence)
        self.num_preemptions += 1
        self._is_full = True

    def finish(self, sequence: Sequence) -> None:
        """Remove a sequence, running or waiting. What it computed stays cached."""
        request = sequence.request
        if sequence.lease is None:
            self.waiting.remove(sequence)
        else:
            self._stop(sequence, keep=self._prefix_caching)
        self._is_full = False
        request.num_unfinished -= 1
        if not request.num_unfinished and not self._prefix_caching:
            self.cache.drop(request.cache_key)

    def forget(self, provenance: Provenance) -> None:
        """Drop all computed state, for new weights. Running sequences start over from their tokens."""
        for sequence in reversed(self.running):
            sequence.lease = None
            self.waiting.appendleft(sequence)
        self.running.clear()
        self._free_seats.clear()
        self.cache.reset()
        self._provenance = provenance
        for sequence in self.waiting:
            sequence.request.cache_key = sequence.request.key_under(
                provenance, is_shared=self._prefix_caching
            )

    def _stop(self, sequence: Sequence, *, keep: bool) -> None:
        self.cache.close(self.running.pop(sequence), keep=keep)
        self._free_seats.append(sequence.seat)
        sequence.lease = None

    def _admit(self, chunks: list[Chunk], max_tokens: int) -> None:
        deferred: list[Sequence] = []
        num_following = 0  # deferred sequences that keep a place, since they start soon
        self._is_full = False
        while self.waiting and max_tokens and len(self.running) + num_following < self._max_num_seqs:
            sequence = self.waiting[0]
            if sequence.is_held:
                deferred.append(self.waiting.popleft())
                continue
            limit = _reusable(sequence)
            lease = self._open(sequence, limit)
            if self._follows_another(sequence, lease.num_computed, limit):
                self.cache.close(lease, keep=False)
                deferred.append(self.waiting.popleft())
                num_following += 1
                continue
            end = self._place(sequence, lease, max_tokens)
            if end is None and not self.running:
                # Cached units can lie so scattered that they pin the budget. An empty cache always has room.
                self.cache.evict_all()
                lease = self._open(sequence, 0)
                end = self._place(sequence, lease, max_tokens)
                assert end is not None
            if end is None:
                self._is_full = True
                break
            self._begin(self.waiting.popleft(), lease)
            chunks.append(_chunk(sequence, lease, end, is_first=True))
            max_tokens -= end - lease.num_computed
        self.waiting.extendleft(reversed(deferred))

    def _open(self, sequence: Sequence, limit: int) -> Lease:
        asked = OptionalRows() if sequence.stream is None else sequence.stream.remaining()
        return self.cache.open(sequence.tokens, sequence.request.cache_key, limit, asked)

    def _place(self, sequence: Sequence, lease: Lease, max_tokens: int) -> int | None:
        """Reserve a first chunk and return its end, or else close the lease."""
        length = len(sequence.tokens)
        end = min(length, lease.num_computed + min(max_tokens, sequence.request.max_chunk_tokens))
        if self.cache.could_fit(lease, self.running.values(), length) and self.cache.reserve(
            lease, end, length
        ):
            return end
        self.cache.close(lease, keep=False)
        return None

    def _begin(self, sequence: Sequence, lease: Lease) -> None:
        request = sequence.request
        if not sequence.has_started:
            sequence.start()
            if sequence.index == 0:
                request.num_cached_tokens = lease.num_computed
                self.num_cached_tokens += lease.num_computed
        lease.tokens = sequence.tokens
        sequence.seat = self._free_seats.pop() if self._free_seats else len(self.running)
        sequence.lease = self.running[sequence] = lease
        if self._prefix_caching:
            length, boundaries = request.num_prompt_tokens, request.prompt.boundaries
            for point in (
                *range(_SNAPSHOT_INTERVAL, length, _SNAPSHOT_INTERVAL),
                *boundaries[1:],
                length - 1,
            ):
                lease.snapshot_points.setdefault(point, False)
            lease.snapshot_points.update(dict.fromkeys(boundaries[:1], True))

    def _follows_another(self, sequence: Sequence, num_cached: int, limit: int) -> bool:
        """Whether a running sequence is about to compute more of this one's prefix, so that it should wait."""
        request, tokens = sequence.request, sequence.tokens
        for other, lease in self.running.items():
            if (
                lease.num_computed >= other.request.num_prompt_tokens
                or other.request.cache_key != request.cache_key
            ):
                continue
            needed = max(num_cached + _least_gain(sequence, other), lease.num_computed + 1)
            if needed <= limit and not other.is_held and tokens[:needed] == other.tokens[:needed]:
                return True
        return False

    def _mark_forks(self, chunk: Chunk) -> None:
        """Ask for a snapshot wherever one of the next waiting sequences parts from this chunk."""
        leader, start = chunk.sequence, chunk.start
        request, run = leader.request, leader.tokens[start : chunk.end + 1]
        for follower in islice(self.waiting, self._max_num_seqs):
            if follower.request.cache_key != request.cache_key:
                continue
            end = min(chunk.end + 1, _reusable(follower))
            fork = start + common_length(follower.tokens[start:end], run)
            earliest = max(start + 1, request.num_cached_tokens + _least_gain(leader, follower))
            if earliest <= fork <= chunk.end and follower.tokens[:start] == leader.tokens[:start]:
                chunk.lease.snapshot_points[fork] = True
