"""Bounds a step by time while sequences are decoding, so that a long prefill doesn't freeze their streams."""

import itertools

from sennit.engine.scheduler import Chunk, Scheduler
from sennit.program.program import Work

# A prefill always advances by this much, however slow the machine.
_MIN_PREFILL_TOKENS = 8
_SMOOTHING = 0.3


class Pacer:
    """Predicts a step's time from its arithmetic, at the rate of recent steps that held a prefill."""

    def __init__(self, work: Work, seconds: float) -> None:
        self._work, self._seconds = work, seconds
        self._flop_rate = 0.0
        self._decode_seconds = 0.0

    def limit(self, scheduler: Scheduler, max_tokens: int) -> int:
        decoding = [sequence for sequence in scheduler.running if sequence.is_decoding]
        if not decoding:
            return max_tokens
        # A waiting prompt may resume anywhere, so count its last token's cost.
        depths = [
            len(sequence.tokens) for sequence in itertools.islice(scheduler.waiting, _MIN_PREFILL_TOKENS)
        ]
        depths += [
            lease.num_computed + _MIN_PREFILL_TOKENS
            for sequence, lease in scheduler.running.items()
            if not sequence.is_decoding
        ]
        if not depths:
            return max_tokens
        # Where decoding alone takes longer than the bound, the prefill gets as much time as it does.
        flops = self._flop_rate * max(self._seconds, 2 * self._decode_seconds)
        flops -= sum(
            self._work.token_flops(len(sequence.tokens)) + self._work.head_flops for sequence in decoding
        )
        token_flops = self._work.token_flops(max(depths)) + self._scoring_flops(scheduler)
        return min(max_tokens, len(decoding) + max(int(flops / token_flops), _MIN_PREFILL_TOKENS))

    def observe(self, chunks: list[Chunk], num_outputs: int, seconds: float) -> None:
        if sum(chunk.end - chunk.start for chunk in chunks) == len(chunks):
            self._decode_seconds = (
                seconds if self._decode_seconds == 0 else min(seconds, 1.1 * self._decode_seconds)
            )
            return
        flops = sum(
            (chunk.end - chunk.start) * self._work.token_flops((chunk.start + chunk.end) // 2)
            for chunk in chunks
        )
        rate = (flops + num_outputs * self._work.head_flops) / seconds
        self._flop_rate += (rate - self._flop_rate) * (_SMOOTHING if self._flop_rate else 1)

    def _scoring_flops(self, scheduler: Scheduler) -> float:
        sequences = (*scheduler.running, *itertools.islice(scheduler.waiting, _MIN_PREFILL_TOKENS))
        return (
            self._work.head_flops if any(sequence.first_unscored is not None for sequence in sequences) else 0
        )
