"""Runs a drafter's programs between the target's steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sennit.cache.manager import Lease
from sennit.engine.scheduler import Chunk
from sennit.load.drafter import LoadedDrafter
from sennit.program.step import NO_TOKEN, OK, Sampler, StepInput, StepResult


class Guess(NamedTuple):
    token: int
    confidence: float  # its probability, as the drafter sees it


def add_rows(step: StepInput, seat: int, lease: Lease, tokens: list[int], position: int) -> int:
    """Seat a sequence afresh, since two executors share its tables. Returns its last row."""
    step.add_arrival(seat, {track: holding.table for track, holding in lease.holdings.items()})
    return step.add_sequence(seat, tokens, position) + len(tokens) - 1


class Drafter(ABC):
    """A guess is one pass over some rows of each sequence, and then a sample from the last of them."""

    def __init__(self, model: LoadedDrafter) -> None:
        self.native_seconds = 0.0
        self._model = model
        self._draft_ids = {token: index for index, token in enumerate(model.token_ids or ())}
        self._last_rows: dict[int, int] = {}  # by seat, in the latest pass

    @abstractmethod
    def room(self, chunk: Chunk) -> int:
        """How many tokens it can guess after a chunk that decodes."""

    def backlog(self, chunk: Chunk) -> int:
        """The rows that it must compute for a first guess."""
        return 1

    def catch_up(self, chunk: Chunk, max_rows: int) -> int:
        """Compute part of a long backlog, and never its last row. Returns how many rows that was."""
        return 0

    def end_step(self, chunks: Sequence[Chunk]) -> None:  # noqa: B027
        """The target has run and committed these."""

    def guess(self, chunks: Sequence[Chunk], drafts: Sequence[list[int]]) -> list[Guess | None]:
        """The token after each draft. A round begins with empty drafts and short backlogs, and each later
        call has some of the previous one's chunks. None stands for NaN, or for a lack of memory.
        """
        ready = self._extend(chunks, drafts) if drafts[0] else self._follow(chunks)
        pairs = [(chunk, draft) for chunk, draft in zip(chunks, drafts, strict=True) if chunk.seat in ready]
        guesses = self._sample(pairs) if pairs else {}
        return [guesses.get(chunk.seat) for chunk in chunks]

    @abstractmethod
    def _follow(self, chunks: Sequence[Chunk]) -> dict[int, int]:
        """A pass over the sequences' own tokens. Returns the last row of each that found room, by seat."""

    @abstractmethod
    def _extend(self, chunks: Sequence[Chunk], drafts: Sequence[list[int]]) -> dict[int, int]:
        """The same over each draft's last token."""

    def _pass(self, program: str, step: StepInput, last_rows: dict[int, int]) -> None:
        self._last_rows = last_rows
        if last_rows:
            self._run(program, step)

    def _sample(self, pairs: Sequence[tuple[Chunk, list[int]]]) -> dict[int, Guess]:
        """Its rows have the target's positions, so each draw is the one that the target will make."""
        step, token_ids = StepInput.empty(), self._model.token_ids
        for chunk, draft in pairs:
            if not draft:
                step.arrivals[chunk.seat] = self._sampler(chunk)
            last = self._translated((draft or chunk.sequence.tokens)[-1:])
            row = step.add_sequence(chunk.seat, last, chunk.end + len(draft) - 1)
            step.picked_rows.append(self._last_rows[chunk.seat])
            step.add_output(row, NO_TOKEN, 0)
        result = self._run("sample", step)
        return {
            seat: Guess(token_ids[token] if token_ids else token, math.exp(result.logprobs[index].values[0]))
            for index, (seat, token) in enumerate(zip(step.seats, result.tokens, strict=True))
            if result.statuses[index] is OK
        }

    def _sampler(self, chunk: Chunk) -> Sampler:
        sampler, ids = chunk.sequence.sampler(), self._draft_ids
        assert sampler is not None
        if not ids:
            return replace(sampler, processed_logprobs=True)
        return replace(
            sampler,
            processed_logprobs=True,
            tokens=self._translated(chunk.sequence.tokens),
            end_tokens=frozenset(ids[token] for token in sampler.end_tokens if token in ids),
            logit_bias={ids[token]: bias for token, bias in sampler.logit_bias.items() if token in ids},
        )

    def _translated(self, tokens: list[int]) -> list[int]:
        """For the penalties of a head with a vocabulary of its own. Its first token stands for those that it lacks."""
        ids = self._draft_ids
        return [ids.get(token, 0) for token in tokens] if ids else tokens

    def _run(self, program: str, step: StepInput) -> StepResult:
        result = self._model.executors[program].run(step)
        self.native_seconds += result.seconds
        return result


class Assistant(Drafter):
    """It stores nothing. It reads the target's cache, and the hidden state that the last token was sampled from."""

    def __init__(self, model: LoadedDrafter) -> None:
        super().__init__(model)
        self._outputs: dict[Lease, int] = {}  # of the target's latest step

    def room(self, chunk: Chunk) -> int:
        return self._model.max_positions - chunk.end if chunk.lease in self._outputs else 0

    def end_step(self, chunks: Sequence[Chunk]) -> None:
        self._outputs, count = {}, 0
        for chunk in chunks:
            count += len(chunk.scored)
            if chunk.samples and chunk.sequence.lease is chunk.lease:
                self._outputs[chunk.lease] = count + chunk.lease.num_computed - chunk.end
            count += chunk.samples + len(chunk.draft)
        if count > self._model.num_target_outputs:  # the later ones have overwritten the earlier
            self._outputs = {}

    def _follow(self, chunks: Sequence[Chunk]) -> dict[int, int]:
        return self._read(
            "first", [(each, each.sequence.tokens, self._outputs[each.lease]) for each in chunks]
        )

    def _extend(self, chunks: Sequence[Chunk], drafts: Sequence[list[int]]) -> dict[int, int]:
        pairs = zip(chunks, drafts, strict=True)
        return self._read("later", [(chunk, draft, self._last_rows[chunk.seat]) for chunk, draft in pairs])

    def _read(self, program: str, entries: list[tuple[Chunk, list[int], int]]) -> dict[int, int]:
        """Each entry has tokens, of which the last is read, and the row that holds its state."""
        step, rows = StepInput.empty(), {}
        for chunk, tokens, state_row in entries:
            rows[chunk.seat] = add_rows(step, chunk.seat, chunk.lease, tokens[-1:], chunk.start - 1)
            step.picked_rows.append(state_row)
        self._pass(program, step, rows)
        return rows
