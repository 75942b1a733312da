"""From chunks to a step's input, and from its result to what each chunk gained. Nothing here changes its arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from sennit.engine.scheduler import Chunk
from sennit.program.step import Status, StepInput, StepResult


class Outcome(NamedTuple):
    """One chunk's part of a result. The ranges are of the step's outputs."""

    scored: range  # prompt tokens
    sampled: range  # tokens that extend the sequence: the accepted part of the draft, and then one more
    status: Status  # unless it is OK, the sequence fails after `sampled`


def count_accepted(draft: Sequence[int], sampled: Sequence[int]) -> int:
    """How many drafted tokens are just what the model sampled in their place, up to the first that isn't."""
    count = 0
    while count < len(draft) and draft[count] == sampled[count]:
        count += 1
    return count


def build_step(chunks: Sequence[Chunk]) -> StepInput:
    last_taps = [tap for chunk in chunks if (tap := chunk.sequence.request.last_tap) is not None]
    step = StepInput.empty(max(last_taps) if len(last_taps) == len(chunks) else None)
    for index, chunk in enumerate(chunks):
        sequence, seat = chunk.sequence, chunk.seat
        if chunk.is_first:
            step.arrivals[seat] = sequence.sampler()
        first_row = step.add_sequence(
            seat, [*sequence.tokens[chunk.start : chunk.end], *chunk.draft], chunk.start
        )
        for track, holding in chunk.lease.holdings.items():
            if holding.num_sent < len(holding.table):
                step.add_table_change(seat, track, holding.num_sent, holding.table[holding.num_sent :])
            if holding.copy is not None:
                step.copies.extend((track, *holding.copy))
        for track in chunk.lease.asked.tracks:
            step.taps.extend((index, track))
        _add_outputs(step, chunk, first_row)
    return step


def _add_outputs(step: StepInput, chunk: Chunk, first_row: int) -> None:
    request = chunk.sequence.request
    for position in chunk.scored:
        target = request.prompt.token_ids[position + 1]
        step.add_output(first_row + position - chunk.start, target, request.params.prompt_logprobs)
    if not chunk.samples:
        return
    last_row = first_row + chunk.end - chunk.start - 1
    for index in range(1 + len(chunk.draft)):
        allowed = None if chunk.allowed is None else chunk.allowed[index]
        step.add_output(last_row + index, num_top=request.params.logprobs, allowed=allowed)
        if index:
            step.picked_rows.append(last_row + index)


def read_result(chunks: Sequence[Chunk], result: StepResult) -> list[Outcome]:
    outcomes = []
    next_output = 0
    for chunk in chunks:
        scored = range(next_output, next_output + len(chunk.scored))
        first = next_output = scored.stop
        count, status = 0, Status.OK
        if chunk.samples:
            next_output += 1 + len(chunk.draft)
            count = 1 + count_accepted(chunk.draft, result.tokens[first:next_output])
            status = result.statuses[first + count - 1]  # a failed output is never an accepted one
            if status is not Status.OK:
                count -= 1
        if scored and any(result.statuses[output] is not Status.OK for output in scored):
            count, status = 0, Status.NOT_FINITE
        outcomes.append(Outcome(scored, range(first, first + count), status))
    return outcomes


def build_acceptance(chunks: Sequence[Chunk], counts: Sequence[int]) -> StepInput:
    """The acceptance program's step, which brings recurrent state past each chunk's accepted tokens."""
    step = StepInput.empty()
    journal_row = 0
    for chunk, count in zip(chunks, counts, strict=True):
        if count:
            tables = {
                track: holding.acceptance_table(count) for track, holding in chunk.lease.holdings.items()
            }
            step.add_arrival(chunk.seat, tables)
            step.add_sequence(chunk.seat, list(chunk.draft[:count]), chunk.end)
            step.picked_rows.extend(range(journal_row, journal_row + count))
        journal_row += len(chunk.draft)
    return step
