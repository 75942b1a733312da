"""Samples rows in waves that fit the static cache: reserve, prefill each prompt once, decode in a loop."""

from collections.abc import Callable
from dataclasses import dataclass, field

from sennit.cache.reservations import Extent
from sennit.cache.static import LayerCache, Room, StaticCache
from sennit.errors import GenerationError, InvalidArgumentError
from sennit.load.loader import LoadedModel
from sennit.program.step import Sampler, Status, StepInput

# The decode loop returns this often, so that Ctrl-C is seen.
_STEPS_PER_CALL = 8


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # with the end token, if there was one
    logprobs: list[float]  # of each token, under the distribution that it was sampled from


@dataclass
class RolloutStats:
    """What one call took."""

    num_waves: int = 0
    num_prefill_tokens: int = 0
    num_decode_steps: int = 0
    num_decode_tokens: int = 0
    reserved_bytes: int = 0  # by the largest wave
    layers: tuple[LayerCache, ...] = ()  # that wave's room in each layer, at its longest row


@dataclass
class _Group:
    """A wave's rows that have the same prompt."""

    prompt: list[int]
    extent: Extent
    rows: list[int] = field(default_factory=list)
    rooms: list[Room] = field(default_factory=list)


class Waves:
    """One call's rows. All of its waves are planned, and so known to fit, before anything is computed."""

    def __init__(
        self, model: LoadedModel, prompts: list[list[int]], max_new_tokens: int, max_rows: int
    ) -> None:
        self.stats = RolloutStats()
        self._executor, self._cache = model.executors["main"], StaticCache(model.cache)
        self._step_tokens = model.options.max_num_batched_tokens
        self._max_new_tokens = max_new_tokens
        self._waves = self._plan(prompts, min(max_rows, self._step_tokens))

    def run(self, make_sampler: Callable[[int], Sampler], /) -> list[Completion]:
        """`make_sampler` is given each row's number."""
        completions: dict[int, Completion] = {}
        for wave in self._waves:
            self._reserve(wave)
            self._prefill(wave)
            completions |= self._decode(wave, make_sampler)
        return [completions[row] for row in range(len(completions))]

    def _plan(self, prompts: list[list[int]], max_rows: int) -> list[list[_Group]]:
        rows_by_prompt: dict[tuple[int, ...], list[int]] = {}
        for row, prompt in enumerate(prompts):
            rows_by_prompt.setdefault(tuple(prompt), []).append(row)
        cache, limit = self._cache, self._cache.budget.limit_bytes
        waves: list[list[_Group]] = []
        units: list[int] = []  # of the last wave
        num_rows = max_rows
        for rows in rows_by_prompt.values():
            prompt = prompts[rows[0]]
            # Each row computes the prompt's last token itself, in the step that samples its first.
            extent = Extent(len(prompt) - 1, len(prompt) + self._max_new_tokens, self._step_tokens)
            first, further = (cache.count_units(extent, is_first=is_first) for is_first in (True, False))
            if (needed := cache.bytes_for(first)) > limit:
                raise InvalidArgumentError(
                    f"row {rows[0]} needs {needed} bytes of cache for {extent.num_tokens} tokens, and the "
                    f"budget is {limit}; raise cache_memory or lower max_new_tokens"
                )
            for row in rows:
                is_first = row == rows[0]
                units = [sum(pair) for pair in zip(units, first if is_first else further, strict=False)]
                if num_rows == max_rows or cache.bytes_for(units) > limit:
                    waves.append([])
                    units, num_rows, is_first = first, 0, True
                if is_first:
                    waves[-1].append(_Group(prompt, extent))
                waves[-1][-1].rows.append(row)
                num_rows += 1
        return waves

    def _reserve(self, wave: list[_Group]) -> None:
        cache, stats = self._cache, self.stats
        cache.clear()
        for group in wave:
            group.rooms = cache.reserve(group.extent, len(group.rows))
        stats.num_waves += 1
        if (num_bytes := cache.budget.live_slabs * cache.budget.slab_bytes) > stats.reserved_bytes:
            longest = max(wave, key=lambda group: len(group.prompt))
            stats.reserved_bytes = num_bytes
            stats.layers = cache.layer_shapes(sum(len(group.rows) for group in wave), longest.extent)

    def _prefill(self, wave: list[_Group]) -> None:
        """Prompts are packed into full steps, and written into the room of their first row."""
        step = StepInput.empty()
        for group in wave:
            start, total = 0, group.extent.num_prefilled
            while start < total:
                end = min(start + self._step_tokens - len(step.tokens), total)
                seat = len(step.seats)
                step.add_arrival(seat, self._cache.tables(group.rooms[0], range(start, end)))
                step.add_sequence(seat, group.prompt[start:end], start)
                start = end
                if len(step.tokens) == self._step_tokens:
                    self._executor.run(step)
                    step = StepInput.empty()
            self.stats.num_prefill_tokens += total
        if step.tokens:
            self._executor.run(step)
        for group in wave:
            self._cache.spread(group.rooms)

    def _decode(self, wave: list[_Group], make_sampler: Callable[[int], Sampler]) -> dict[int, Completion]:
        step = StepInput.empty()
        rows: list[int] = []  # by seat
        for group in wave:
            for row, room in zip(group.rows, group.rooms, strict=True):
                seat = len(rows)
                step.add_arrival(seat, self._cache.tables(room), make_sampler(row))
                step.add_output(
                    step.add_sequence(seat, group.prompt[-1:], group.extent.num_prefilled), num_top=0
                )
                rows.append(row)
        loop = self._executor.decode_loop(step, self._max_new_tokens)
        while loop.run(_STEPS_PER_CALL):
            pass
        self.stats.num_decode_steps += loop.num_steps
        self.stats.num_decode_tokens += loop.num_computed_tokens
        completions = {}
        for row, reply in zip(rows, loop.replies(), strict=True):
            if reply.status is not Status.OK:
                raise GenerationError(
                    f"the logits of row {row} are NaN or infinite; check the weights' scale"
                )
            completions[row] = Completion(reply.tokens, reply.logprobs)
        return completions
