"""Decides which tokens each step computes: continuous batching, chunked prefill, admission, preemption."""

from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from sennit.cache.archive import Archive
from sennit.cache.key import Provenance
from sennit.cache.manager import MIN_SHARED_TOKENS, CacheManager, Lease, OptionalRows
from sennit.cache.tree import common_length
from sennit.engine.queue import Queue, Share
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


class _Outcome(Enum):
    """Of trying to admit a waiting sequence."""

    ADMITTED = auto()
    HELD = auto()  # by its connector
    FOLLOWS = auto()  # another is computing its prefix, or that is on its way from the disk
    NO_ROOM = auto()


def _count_tokens(chunks: list[Chunk]) -> int:
    return sum(chunk.end - chunk.start for chunk in chunks)


def _chunk(sequence: Sequence, lease: Lease, end: int, *, is_first: bool) -> Chunk:
    request, start = sequence.request, lease.num_computed
    unscored = sequence.first_unscored if start < request.num_prompt_tokens else None
    scored = _NO_POSITIONS if unscored is None else range(unscored, min(end, request.num_prompt_tokens - 1))
    samples = request.generates and end == len(sequence.tokens)
    fields = sequence, lease, sequence.seat, is_first, start, end, scored, samples, (), None
    return tuple.__new__(Chunk, fields)  # in half the constructor's time


def _reusable(sequence: Sequence) -> int:
    """The most tokens that the cache may supply. It holds no logits, so the last one is always computed."""
    unscored = sequence.first_unscored
    return len(sequence.tokens) - 1 if unscored is None else unscored


def _least_gain(first: Sequence, second: Sequence) -> int:
    """The fewest tokens that are worth sharing between two sequences."""
    return 1 if first.request is second.request else MIN_SHARED_TOKENS + 1


def _num_uncomputed(sequence: Sequence) -> int:
    return len(sequence.tokens) - (0 if sequence.lease is None else sequence.lease.num_computed)


def _share_size(sequence: Sequence) -> int:
    return sequence.request.share.num_running


class Scheduler:
    """First come, first served, within each share. Between shares, seats and memory are evened out.

    A step takes a token from each sequence that decodes. Up to half of the rest may go to one sequence out
    of turn, so that a short prompt passes a long one. The others go to prompts in order, and then to the queue.
    The oldest running sequence never gives way to another, so some request always advances.

    An unfinished sequence is either waiting or running, and a running one has a lease and a seat of its own.
    Every chunk that `schedule` returns must be run and committed before anything else is called. It works on
    integers, and leaves requests' outputs to its caller.
    """

    def __init__(
        self,
        cache: CacheManager,
        provenance: Provenance,
        max_num_seqs: int,
        *,
        prefix_caching: bool,
        archive: Archive | None = None,
    ) -> None:
        self.cache = cache
        self.waiting = Queue()
        self.running: dict[Sequence, Lease] = {}  # oldest first
        self.num_preemptions = 0
        self.num_cached_tokens = 0
        self._archive = archive
        self._provenance = provenance
        self._max_num_seqs = max_num_seqs
        self._free_seats: list[int] = []  # with the running sequences', all from 0 to the highest ever taken
        self._prefix_caching = prefix_caching
        self._is_full = False  # the queue's head didn't fit, and nothing has come or left since
        self._has_newcomers = False  # that no step has tried to admit yet

    def add(self, request: Request, share: Share | None = None) -> None:
        request.share = share or Share([request])
        request.cache_key = request.key_under(self._provenance, is_shared=self._prefix_caching)
        for sequence in request.sequences:
            self.waiting.append(sequence)
        self._is_full, self._has_newcomers = False, True

    def schedule(self, max_tokens: int) -> list[Chunk]:
        """The next step. Sequences that wait for their connector, or for memory for their grammar, sit it out."""
        if self._archive is not None:
            self._is_full &= not self._archive.is_awaited
            self._archive.collect()
        chunks: list[Chunk] = []
        prefills: list[Sequence] = []
        turn = None  # the lexer of the oldest reply that needs one
        for sequence, lease in self.running.copy().items():
            if sequence.lease is None or (sequence.stream is not None and sequence.is_held):
                continue
            length = len(sequence.tokens)
            if length > lease.num_computed + 1:
                prefills.append(sequence)
                continue
            if (constraint := sequence.constraint) is not None and constraint.needs_turn:
                turn = turn or constraint.lexer
                if constraint.lexer is not turn:
                    constraint.leave_spent_lexer()
                    continue
            if len(chunks) < max_tokens and (
                self.cache.reserve(lease, length, length) or self._make_room(sequence, lease, length, chunks)
            ):
                chunks.append(_chunk(sequence, lease, length, is_first=False))
        if prefills or (self.waiting.length and not (self._is_full and self.running)):
            self._fill(chunks, prefills, max_tokens)
        for chunk in chunks:  # last, so that a snapshot never takes memory that a sequence needs
            if self.waiting.length and chunk.start < chunk.sequence.request.num_prompt_tokens:
                self._mark_forks(chunk)
            if chunk.lease.snapshot_points:
                self.cache.plan_snapshots(chunk.lease, chunk.end)
        return chunks

    def commit(self, chunk: Chunk, num_accepted: int = 0) -> None:
        in_prompt = chunk.start < chunk.sequence.request.num_prompt_tokens
        self.cache.commit(chunk.lease, chunk.end + num_accepted, publish=in_prompt)

    def preempt(self, sequence: Sequence, *, keep: bool = True) -> None:
        self._stop(sequence, keep=keep)
        self.waiting.put_back(sequence)
        self.num_preemptions += 1
        self._is_full = not self._has_newcomers

    def finish(self, sequence: Sequence) -> None:
        """Remove a sequence, running or waiting. What it computed stays cached."""
        request = sequence.request
        if sequence.lease is None:
            self._end_wait(sequence)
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
            sequence.request.share.num_running = 0
            self.waiting.put_back(sequence)
        self.running.clear()
        self._free_seats.clear()
        self.cache.reset()
        self._provenance = provenance
        for sequence in self.waiting:
            sequence.request.cache_key = sequence.request.key_under(
                provenance, is_shared=self._prefix_caching
            )

    def _end_wait(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        if self._archive is not None:
            self._archive.end_wait(sequence)

    def _stop(self, sequence: Sequence, *, keep: bool) -> None:
        self.cache.close(self.running.pop(sequence), keep=keep)
        self._free_seats.append(sequence.seat)
        sequence.lease = None
        sequence.request.share.num_running -= 1

    def _fill(self, chunks: list[Chunk], prefills: list[Sequence], max_tokens: int) -> None:
        """Give the tokens that decoding leaves to prompts, running or waiting."""
        may_admit = not (self._is_full and self.running)
        if may_admit:
            self._is_full = self._has_newcomers = False
        favoured = self._out_of_turn(prefills, may_admit=may_admit)
        if favoured is not None and (half := (max_tokens - len(chunks)) // 2):
            if favoured.lease is not None:
                prefills.remove(favoured)
                self._continue(favoured, chunks, half)
            else:
                self._admit(favoured, chunks, half)
        for sequence in prefills:
            self._continue(sequence, chunks, max_tokens - _count_tokens(chunks))
        if may_admit:
            self._admit_in_turn(chunks, max_tokens)

    def _out_of_turn(self, prefills: list[Sequence], *, may_admit: bool) -> Sequence | None:
        """The shortest prompt that would otherwise wait for another share's."""
        rivals = list(prefills)
        if may_admit and self.waiting.length:
            rivals.append(self.waiting.first())
            if (brief := self.waiting.first_brief()) is not None and self._has_seat_for_brief():
                rivals.append(brief)
        others = [rival for rival in rivals if rival.request.share is not rivals[0].request.share]
        return min(
            others, key=lambda rival: (not rival.request.share.is_brief, _num_uncomputed(rival)), default=None
        )

    def _has_seat_for_brief(self) -> bool:
        """Brief calls get up to half the seats out of turn, so that a flood of them stops nobody."""
        num_brief = sum(sequence.request.share.is_brief for sequence in self.running)
        return 2 * (num_brief + 1) <= self._max_num_seqs

    def _continue(self, sequence: Sequence, chunks: list[Chunk], max_tokens: int) -> None:
        if (lease := sequence.lease) is None or not max_tokens:
            return
        length = len(sequence.tokens)
        end = min(length, lease.num_computed + min(max_tokens, sequence.request.max_chunk_tokens))
        if self.cache.reserve(lease, end, length) or self._make_room(sequence, lease, end, chunks):
            chunks.append(_chunk(sequence, lease, end, is_first=False))

    def _make_room(self, sequence: Sequence, lease: Lease, end: int, chunks: list[Chunk]) -> bool:
        """Preempt the newest of the largest share until the sequence reaches `end`, or is itself preempted."""
        while True:
            if len(self.running) == 1:
                # What is cached can pin the budget, and resuming from it may only lead back to this point.
                sequence.needs_empty_cache = lease.num_computed <= sequence.stalled_at
                sequence.stalled_at = lease.num_computed
            self._withdraw(max(reversed(self.running), key=_share_size), chunks)
            if sequence.lease is None:
                return False
            if self.cache.reserve(lease, end, len(sequence.tokens)):
                return True

    def _withdraw(self, sequence: Sequence, chunks: list[Chunk]) -> None:
        """Preempt a sequence that may have a chunk in this step. If that is its first, it has nothing to keep."""
        is_new = any(chunk.is_first for chunk in chunks if chunk.sequence is sequence)
        chunks[:] = [chunk for chunk in chunks if chunk.sequence is not sequence]
        self.preempt(sequence, keep=not is_new)

    def _displace_for(self, sequence: Sequence, chunks: list[Chunk]) -> bool:
        """Preempt one that has less claim to run than this waiting sequence, if there is any."""
        share = sequence.request.share
        arrivals = {chunk.sequence for chunk in chunks if chunk.is_first}
        is_favoured = share.is_brief and self._has_seat_for_brief()
        candidates = [
            other
            for other in islice(self.running, 1, None)
            if other not in arrivals
            and (
                _share_size(other) > share.num_running + 1
                or (is_favoured and not other.request.share.is_brief)
            )
        ]
        if candidates:
            self._withdraw(max(reversed(candidates), key=_share_size), chunks)
        return bool(candidates)

    def _admit_in_turn(self, chunks: list[Chunk], max_tokens: int) -> None:
        deferred: list[Sequence] = []
        num_following = 0  # deferred sequences that keep a place, since they start soon
        num_spare = max_tokens - _count_tokens(chunks)
        while self.waiting.length and num_spare:
            if num_following and len(self.running) + num_following >= self._max_num_seqs:
                self._is_full = False
                break
            sequence = self.waiting.first()
            outcome = self._admit(sequence, chunks, num_spare)
            self._is_full = outcome is _Outcome.NO_ROOM and not deferred
            if outcome is _Outcome.NO_ROOM:
                break
            if outcome is _Outcome.ADMITTED:
                num_spare -= chunks[-1].end - chunks[-1].start
            else:
                self.waiting.remove(sequence)
                deferred.append(sequence)
                num_following += outcome is _Outcome.FOLLOWS
        for sequence in reversed(deferred):
            self.waiting.put_back(sequence)

    def _admit(self, sequence: Sequence, chunks: list[Chunk], max_tokens: int) -> _Outcome:
        if sequence.is_held:
            return _Outcome.HELD
        if self.running and (sequence.needs_empty_cache or next(iter(self.running)).needs_empty_cache):
            return _Outcome.NO_ROOM
        limit, end = _reusable(sequence), None
        while end is None and not sequence.needs_empty_cache:
            lease = self._open(sequence, limit)
            follows = self._follows_another(sequence, lease.num_computed, limit)
            if follows or self._fetch(sequence, lease, limit):
                self.cache.close(lease, keep=False)
                return _Outcome.FOLLOWS
            end = self._place(sequence, lease, max_tokens)
            if end is None and not self.running and not (self._archive and self._archive.restoring_bytes):
                break
            if end is None and not self._displace_for(sequence, chunks):
                return _Outcome.NO_ROOM
        if end is None:
            # Cached units can lie so scattered that they pin the budget. An empty cache always has room.
            self.cache.evict_all()
            lease = self._open(sequence, 0)
            lease.is_private = sequence.needs_empty_cache
            end = self._place(sequence, lease, max_tokens)
            assert end is not None
        self._end_wait(sequence)
        self._begin(sequence, lease)
        chunks.append(_chunk(sequence, lease, end, is_first=True))
        return _Outcome.ADMITTED

    def _open(self, sequence: Sequence, limit: int) -> Lease:
        asked = OptionalRows() if sequence.stream is None else sequence.stream.remaining()
        return self.cache.open(sequence.tokens, sequence.request.cache_key, limit, asked)

    def _fetch(self, sequence: Sequence, lease: Lease, limit: int) -> bool:
        """Whether to wait for the disk. That has no hidden states, so a sequence that wants them never does."""
        if self._archive is None or sequence.stream is not None:
            return False
        forks = sequence.request.prompt.boundaries[:1]
        return self._archive.fetch(sequence, lease, limit, has_room=self._has_room(lease), forks=forks)

    def _has_room(self, lease: Lease) -> bool:
        return len(self.running) < self._max_num_seqs and self.cache.could_fit(
            lease, self.running.values(), len(lease.tokens)
        )

    def _place(self, sequence: Sequence, lease: Lease, max_tokens: int) -> int | None:
        """Reserve a first chunk and return its end, or else close the lease."""
        length = len(sequence.tokens)
        end = min(length, lease.num_computed + min(max_tokens, sequence.request.max_chunk_tokens))
        if self._has_room(lease) and self.cache.reserve(lease, end, length):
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
        request.share.num_running += 1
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
            if lease.num_computed >= other.request.num_prompt_tokens or other.tokens[0] != tokens[0]:
                continue
            if other.request.cache_key != request.cache_key:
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
