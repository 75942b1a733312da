"""Carries calls to the engine's thread, and their deltas back to the event loop with one wake-up a step."""

import asyncio
import time
import weakref
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from sennit.engine.constraint import Constraint
from sennit.engine.engine import Engine
from sennit.engine.outputs import Delta, RequestOutput
from sennit.server.call import Call
from sennit.server.hidden import remove_files
from sennit.server.metrics import Metrics
from sennit.server.settings import memory_share
from sennit.server.wire import ApiError

# Unfinished calls may hold this much, plus half the size of the weights.
# Medium calls may take that to twice as much, so large ones can't shut them out. A small call always passes.
_QUEUE_BYTES = 24 << 20
_SMALL_CALL_BYTES, _MEDIUM_CALL_BYTES = 16 << 10, 1 << 20
# Replies under way may hold as much again as the queue, and a large one waits for room. A small one never waits.
_SMALL_REPLY_BYTES = 1 << 20
_SPARE_SHARE = 16  # one place in so many is added for calls of one sequence


@dataclass(eq=False)
class Ticket:
    """A call in the engine, as the event loop sees it. The engine never waits for its reader."""

    call: Call
    arrival_time: float
    num_unfinished: int  # requests
    deltas: deque[tuple[int, Delta]] = field(default_factory=deque)  # unread, with their request's position
    error: ApiError | None = None
    is_abandoned: bool = False
    news: asyncio.Event = field(default_factory=asyncio.Event)
    token_times: dict[tuple[int, int], float] = field(default_factory=dict)  # each choice's latest

    @property
    def is_over(self) -> bool:
        return not self.num_unfinished or self.error is not None or self.is_abandoned


class Relay:
    """Its public methods are for the event loop's thread."""

    def __init__(self, engine: Engine, max_sequences: int, metrics: Metrics) -> None:
        self._engine, self._max_sequences, self._metrics = engine, max_sequences, metrics
        self._num_sequences = self._num_bytes = 0
        weight_bytes = engine.token_cost(1).weight_bytes
        self._max_bytes = int(memory_share(weight_bytes) * _QUEUE_BYTES + weight_bytes / 2)
        self._constraints: Counter[Constraint] = Counter()  # calls share them, and each is counted once
        self._tickets: set[Ticket] = set()
        self._deferred: deque[Ticket] = deque()  # not yet in the engine, for lack of room for their replies
        metrics.deferred.set_function(self._deferred.__len__)
        self._large_replies: set[Ticket] = set()  # being computed or sent
        self._inbox: deque[tuple[Ticket, int, Delta | None]] = deque()  # None when a request is done
        self._is_wake_due = False

    def check_engine(self) -> None:
        if self._engine.failure is not None:
            raise ApiError(503, f"{self._engine.failure}; restart the server")

    def check_room(self, num_sequences: int) -> None:
        self.check_engine()
        spare = self._max_sequences // _SPARE_SHARE if num_sequences == 1 else 0
        if self._num_sequences + num_sequences > self._max_sequences + spare:
            raise ApiError(
                429,
                f"the queue holds {self._num_sequences} sequences, and its limit is {self._max_sequences}; try again later",
                code="queue_full",
            )

    def open(self, call: Call, arrival_time: float) -> Ticket:
        num_sequences = sum(request.params.n for request in call.requests)
        self.check_room(num_sequences)
        self._hold(call)
        self._num_sequences += num_sequences
        self._loop = asyncio.get_running_loop()
        ticket = Ticket(call, arrival_time, len(call.requests))
        self._tickets.add(ticket)
        for position, request in enumerate(call.requests):
            request.on_delta = partial(self._on_delta, ticket, position)
            # A future keeps its callbacks, and a cycle would keep the outputs until a collection.
            request.future.add_done_callback(partial(self._on_done, weakref.ref(ticket), position))
        if call.num_reply_bytes <= _SMALL_REPLY_BYTES:
            self._engine.submit(call.requests)
        else:
            self._deferred.append(ticket)
            self._submit_deferred()
        return ticket

    def close(self, ticket: Ticket) -> None:
        """Its reply is sent or abandoned, which makes room for others."""
        self._large_replies.discard(ticket)
        self._submit_deferred()

    def is_in_the_way(self, ticket: Ticket) -> bool:
        """Whether a call waits for room, and this one has some."""
        return bool(self._deferred) and ticket in self._large_replies

    def abandon(self, ticket: Ticket) -> None:
        """Nobody will read the rest of the reply."""
        if ticket.is_abandoned:
            return
        ticket.is_abandoned = True
        ticket.deltas.clear()
        ticket.news.set()
        if ticket.num_unfinished:
            self._metrics.aborted.inc()
            if ticket in self._deferred:
                self._cancel_deferred(ticket)
            else:
                self._engine.abort(ticket.call.requests)
        else:
            self._discard(ticket)

    def abort_all(self) -> None:
        """Each unfinished call ends with an error."""
        submitted = self._tickets - set(self._deferred)
        while self._deferred:
            self._cancel_deferred(self._deferred[0])
        self._engine.abort(request for ticket in submitted for request in ticket.call.requests)

    def _submit_deferred(self) -> None:
        """In order of arrival. A reply that is larger than all the room has it to itself."""
        num_bytes = sum(ticket.call.num_reply_bytes for ticket in self._large_replies)
        while self._deferred:
            ticket = self._deferred[0]
            num_bytes += ticket.call.num_reply_bytes
            if self._large_replies and num_bytes > self._max_bytes:
                return
            self._large_replies.add(self._deferred.popleft())
            self._engine.submit(ticket.call.requests)

    def _cancel_deferred(self, ticket: Ticket) -> None:
        self._deferred.remove(ticket)
        for request in ticket.call.requests:
            request.fail(None)

    def _hold(self, call: Call) -> None:
        constraint = call.requests[0].constraint
        is_new = constraint is not None and constraint not in self._constraints
        num_bytes = call.num_bytes + (constraint.num_bytes if constraint and is_new else 0)
        limit = self._max_bytes * (2 if num_bytes <= _MEDIUM_CALL_BYTES else 1)
        if self._tickets and num_bytes > _SMALL_CALL_BYTES and self._num_bytes + num_bytes > limit:
            raise ApiError(
                429,
                f"the queue's prompts and constraints take {self._num_bytes} bytes, these take {num_bytes}, and "
                f"the limit is {limit}; try again later",
                code="queue_full",
            )
        self._num_bytes += num_bytes
        if constraint is not None:
            self._constraints[constraint] += 1

    def _let_go(self, call: Call) -> None:
        self._num_bytes -= call.num_bytes
        if (constraint := call.requests[0].constraint) is not None:
            self._constraints[constraint] -= 1
            if not self._constraints[constraint]:
                del self._constraints[constraint]
                self._num_bytes -= constraint.num_bytes

    def _on_delta(self, ticket: Ticket, position: int, delta: Delta) -> None:
        self._inbox.append((ticket, position, delta))
        if not self._is_wake_due:
            self._is_wake_due = True
            self._engine.end_of_step().add_done_callback(lambda _: self._wake())

    def _on_done(self, reference: weakref.ref[Ticket], position: int, _: Future[RequestOutput]) -> None:
        if (ticket := reference()) is not None:
            self._inbox.append((ticket, position, None))
            self._wake()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_wake_due = False
        now, metrics = time.perf_counter(), self._metrics
        for _ in range(len(self._inbox)):
            ticket, position, delta = self._inbox.popleft()
            if delta is None:
                self._settle(ticket, position, now)
                continue
            if delta.token_ids:
                if (previous := ticket.token_times.get((position, delta.index))) is None:
                    metrics.first_token.observe(now - ticket.arrival_time)
                    metrics.vllm.first_token.observe(now - ticket.arrival_time)
                else:
                    metrics.token_gap.observe(now - previous)
                    metrics.vllm.token_gap.observe(now - previous)
                ticket.token_times[position, delta.index] = now
            if ticket.call.is_stream and not ticket.is_abandoned:
                ticket.deltas.append((position, delta))
                ticket.news.set()

    def _settle(self, ticket: Ticket, position: int, now: float) -> None:
        request = ticket.call.requests[position]
        request.on_delta = None  # it leads back to the request
        self._num_sequences -= request.params.n
        if not ticket.is_over:
            try:
                self.check_engine()
                self._metrics.vllm.observe(ticket.call.result(request), ticket.arrival_time)
            except ApiError as error:
                ticket.error = error
        ticket.num_unfinished -= 1
        if not ticket.num_unfinished:
            self._tickets.remove(ticket)
            self._let_go(ticket.call)
            if ticket.is_abandoned:
                self._discard(ticket)
            elif ticket.error is None:
                self._metrics.duration.observe(now - ticket.arrival_time)
        ticket.news.set()

    @staticmethod
    def _discard(ticket: Ticket) -> None:
        for request in ticket.call.requests:
            with suppress(OSError):
                remove_files(request)
