"""From chunks to a step's input, and from its result to what each chunk gained. Nothing here changes its arguments."""

from collections.abc import Sequence

from sennit.engine.scheduler import Chunk
from sennit.program.step import NO_TOKEN, OK, Status, StepInput, StepResult


def count_accepted(draft: Sequence[int], sampled: Sequence[int]) -> int:
    """How many drafted tokens are just what the model sampled in their place, up to the first that isn't."""
    count = 0
    while count < len(draft) and draft[count] == sampled[count]:
        count += 1
    return count


def build_step(chunks: Sequence[Chunk], feed_track: int | None = None) -> StepInput:
    """On `feed_track`, every sequence stores rows for a draft head."""
    step = StepInput.empty(_last_tap(chunks))
    for index, chunk in enumerate(chunks):
        sequence, lease, seat, is_first, start, end, scored, samples, draft, allowed = chunk
        if is_first:
            step.arrivals[seat] = sequence.sampler()
        tokens = sequence.tokens[start:end]
        if draft:
            tokens += draft
        first_row = step.add_sequence(seat, tokens, start)
        for track, holding in lease.holdings.items():
            if holding.num_sent < len(holding.table):
                step.add_table_change(seat, track, holding.num_sent, holding.table[holding.num_sent :])
            if holding.copy is not None:
                step.copies.extend((track, *holding.copy))
        for track in lease.asked.tracks:
            step.taps.extend((index, track))
        if feed_track is not None:
            step.taps.extend((index, feed_track))
        if scored or draft or allowed is not None:
            _add_outputs(step, chunk, first_row)
        elif samples:
            step.add_output(first_row + len(tokens) - 1, NO_TOKEN, sequence.request.params.logprobs)
    return step


def _last_tap(chunks: Sequence[Chunk]) -> int | None:
    deepest = 0
    for chunk in chunks:
        if chunk.sequence.request.last_tap is None:
            return None
        deepest = max(deepest, chunk.sequence.request.last_tap)
    return deepest


def _add_outputs(step: StepInput, chunk: Chunk, first_row: int) -> None:
    request = chunk.sequence.request
    for position in chunk.scored:
        target = request.prompt.token_ids[position + 1]
        step.add_output(first_row + position - chunk.start, target, request.params.prompt_logprobs)
    if not chunk.samples:
        return
    last_row = first_row + chunk.end - chunk.start - 1
    allowed = chunk.allowed
    step.add_output(last_row, NO_TOKEN, request.params.logprobs, None if allowed is None else allowed[0])
    if chunk.draft:
        for index in range(1, 1 + len(chunk.draft)):
            step.picked_rows.append(last_row + index)
            bits = None if allowed is None else allowed[index]
            step.add_output(last_row + index, NO_TOKEN, request.params.logprobs, bits)


def count_gained(chunk: Chunk, result: StepResult, first_output: int) -> tuple[int, Status]:
    """How many sampled tokens extend the sequence: the accepted part of its draft, and then one more.

    Unless the status is OK, the sequence fails after those.
    """
    first = first_output + len(chunk.scored)
    if chunk.scored and any(status is not OK for status in result.statuses[first_output:first]):
        return 0, Status.NOT_FINITE
    if not chunk.samples:
        return 0, OK
    count = count_accepted(chunk.draft, result.tokens[first : first + len(chunk.draft)]) if chunk.draft else 0
    status = result.statuses[first + count]
    return (count + 1 if status is OK else count), status


def build_acceptance(chunks: Sequence[Chunk], accepted: Sequence[int]) -> StepInput:
    """The acceptance program's step, which brings recurrent state past each chunk's accepted tokens."""
    step = StepInput.empty()
    journal_row = 0
    for chunk, count in zip(chunks, accepted, strict=True):
        if count:
            tables = {
                track: holding.acceptance_table(count) for track, holding in chunk.lease.holdings.items()
            }
            step.add_arrival(chunk.seat, tables)
            step.add_sequence(chunk.seat, list(chunk.draft[:count]), chunk.end)
            step.picked_rows.extend(range(journal_row, journal_row + count))
        journal_row += len(chunk.draft)
    return step
