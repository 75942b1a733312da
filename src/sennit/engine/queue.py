"""The sequences that wait for a seat, by the call that they belong to."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from sennit.engine.request import Request, Sequence

# A call with at most this many tokens of prompts, and of replies, is over within a few steps.
_BRIEF_PROMPT_TOKENS, _BRIEF_REPLY_TOKENS = 512, 16


class Share:
    """Requests that were submitted together. They count as one when seats and steps are shared out."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self.num_running = 0
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        num_prompt_tokens = num_reply_tokens = 0
        for request in requests:
            num_prompt_tokens += request.num_prompt_tokens
            num_reply_tokens += request.params.n * max(request.max_length - request.num_prompt_tokens, 1)
        self.is_brief = num_prompt_tokens <= _BRIEF_PROMPT_TOKENS and num_reply_tokens <= _BRIEF_REPLY_TOKENS


class Queue:
    """Shares in order of arrival, each with its sequences in order. No method's cost grows with the queue."""

    def __init__(self) -> None:
        self.length = 0
        self._shares: OrderedDict[Share, None] = OrderedDict()  # those with a waiting sequence
        self._brief: OrderedDict[Share, None] = OrderedDict()  # the brief ones among them

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Sequence]:
        for share in self._shares:
            yield from share.waiting

    def append(self, sequence: Sequence) -> None:
        share = sequence.request.share
        share.waiting[sequence] = self._shares[share] = None
        if share.is_brief:
            self._brief[share] = None
        self.length += 1

    def put_back(self, sequence: Sequence) -> None:
        """At the front, since it has already had its turn."""
        self.append(sequence)
        share = sequence.request.share
        share.waiting.move_to_end(sequence, last=False)
        self._shares.move_to_end(share, last=False)

    def send_back(self, share: Share) -> None:
        """The other shares go first."""
        if share.waiting:
            self._shares.move_to_end(share)

    def remove(self, sequence: Sequence) -> None:
        share = sequence.request.share
        del share.waiting[sequence]
        if not share.waiting:
            del self._shares[share]
            self._brief.pop(share, None)
        self.length -= 1

    def first(self) -> Sequence:
        """Of the earliest share among those with the fewest running. The queue must not be empty."""
        poorest = next(iter(self._shares))
        for share in self._shares:
            if share.num_running < poorest.num_running:
                poorest = share
            if not poorest.num_running:  # so this passes at most one share for each seat
                break
        return next(iter(poorest.waiting))

    def first_brief(self) -> Sequence | None:
        return next(iter(next(iter(self._brief)).waiting)) if self._brief else None
