"""The steps of an encoder. A text goes through in one step, beside as many others as fit, and leaves no state."""

import time
from collections.abc import Callable

import numpy as np

from sennit.engine.connectors import NORMED, ArrayConnector, HiddenStatesParams
from sennit.engine.core import EngineCore
from sennit.engine.request import Sequence
from sennit.engine.taps import Courier, TapPlanner, Taps
from sennit.errors import InvalidArgumentError
from sennit.load.loader import LoadedModel
from sennit.models.encoder import HIDDEN, PLACEMENTS, Encoder
from sennit.program.step import StepInput

_BACKLOG_WAIT_SECONDS = 0.01


class EncoderTapPlanner(TapPlanner):
    """Rows come straight from the program's output, so they need no track and no budget."""

    def plan(self, params: HiddenStatesParams, num_prompt_tokens: int, max_length: int) -> Taps:
        layers = self.resolve(params.layers)
        if not {self.num_layers, NORMED}.issuperset(layers):
            raise InvalidArgumentError(
                f"layers is {list(layers)}; an encoder gives only its last layer, so ask for -1", "layers"
            )
        return Taps(
            layers=layers,
            tracks=(0,) * len(layers),
            skips_layers=False,
            num_rows=num_prompt_tokens,
            max_chunk_tokens=max_length,
            connector=params.connector or ArrayConnector(params.pooling),
            hidden_size=self.hidden_size,
            dtype=self.dtype,
        )


class _Immediate(Courier):
    """Pooling takes less time than handing rows to another thread."""

    def send(self, call: Callable[[], object], num_bytes: int = 0) -> None:
        call()


class EncoderCore(EngineCore):
    """Its sequences only ever wait: each is taken from the queue and finished within one step."""

    def __init__(self, model: LoadedModel) -> None:
        super().__init__(model)
        assert isinstance(model.decoder, Encoder)
        self._encoder = model.decoder
        self._array_courier = _Immediate()

    def step(self, max_tokens: int | None = None) -> None:
        if self._courier.is_behind:
            return self._courier.wait(_BACKLOG_WAIT_SECONDS)
        started = time.perf_counter()
        sequences = self._take(max_tokens or self.model.options.max_num_batched_tokens)
        try:
            self._encode(sequences)
        except BaseException:
            for sequence in sequences:  # so that the engine's thread finds them, and fails them
                self.scheduler.waiting.append(sequence)
            raise
        self._num_steps += 1
        self._step_seconds += time.perf_counter() - started

    def _take(self, max_tokens: int) -> list[Sequence]:
        """Calls take turns. A text that is longer than a step has one to itself."""
        waiting, taken = self.scheduler.waiting, list[Sequence]()
        while waiting and len(taken) < self.model.options.max_num_seqs:
            sequence = waiting.first()
            max_tokens -= len(sequence.tokens)
            if taken and max_tokens < 0:
                break
            waiting.remove(sequence)
            waiting.send_back(sequence.request.share)
            taken.append(sequence)
        return taken

    def _encode(self, sequences: list[Sequence]) -> None:
        step = StepInput.empty()
        for seat, sequence in enumerate(sequences):
            step.add_arrival(seat, {})
            step.add_sequence(seat, sequence.tokens, 0)
        spans = list(map(slice, step.row_starts, step.row_starts[1:]))
        placements = np.empty((len(step.tokens), self._encoder.hidden_size), np.float32)
        for sequence, span in zip(sequences, spans, strict=True):
            self._encoder.placements(sequence.tokens, sequence.request.prompt.token_types, placements[span])
        self._executor.write(PLACEMENTS, placements)
        self._native_seconds += self._executor.run(step).seconds
        self._num_computed_tokens += len(step.tokens)
        hidden = self._executor.read(HIDDEN, len(step.tokens))
        for sequence, span in zip(sequences, spans, strict=True):
            request, stream = sequence.request, sequence.stream
            assert stream is not None and request.taps is not None
            stream.send(hidden[span, None].repeat(len(request.taps.layers), axis=1))
            stream.finish(sequence.tokens)
            sequence.emit("", [], None, "length")
            request.num_unfinished -= 1
            if not request.num_unfinished:
                stream.courier.send(request.succeed)
