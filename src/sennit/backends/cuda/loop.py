"""Decoding that feeds itself: a step samples, appends and advances its own tables on the device."""

from collections.abc import Callable

import numpy as np
import torch

from sennit.backends.cuda.device import Device
from sennit.backends.cuda.kernels import records
from sennit.backends.cuda.tables import StepTables
from sennit.program.formats import Array
from sennit.program.step import NO_TOKEN, Reply, Status


class CudaDecodeLoop:
    """A sequence that has finished stays in the step as padding, so every step is the same graph."""

    def __init__(
        self,
        device: Device,
        step: torch.Tensor,
        tables: StepTables,
        num_sequences: int,
        max_tokens: int,
        run_step: Callable[[], None],
    ) -> None:
        self._device, self._run_step, self._steps_left = device, run_step, max_tokens
        self._words = step[: len(tables.words)]
        first = tables.words[records.OUTPUTS.value]
        self._span = slice(first, first + num_sequences * records.OUTPUT_WORDS.value)
        self._outputs = np.array(tables.words[self._span]).reshape(num_sequences, -1)  # as last read
        self._first_lengths = self._outputs[:, records.LENGTH.value]

    @property
    def num_steps(self) -> int:
        return int(self._num_sampled().max())

    @property
    def num_computed_tokens(self) -> int:
        return int(self._num_sampled().sum())

    def run(self, max_steps: int) -> int:
        count = min(max_steps, self._steps_left)
        with self._device.current():
            for _ in range(count):
                self._run_step()
        self._steps_left -= count
        self._outputs = self._read(self._words[self._span]).reshape(self._outputs.shape)
        return int((self._outputs[:, records.TARGET.value] != records.IDLE.value).sum())

    def replies(self) -> list[Reply]:
        words, replies = self._read(self._words), []
        for output, first, count in zip(self._outputs, self._first_lengths, self._num_sampled(), strict=True):
            tokens = words[output[records.HISTORY.value] + first :][:count].tolist()
            logprobs = words[output[records.LOGPROBS.value] :][:count].view(np.float32).tolist()
            has_failed = tokens[-1:] == [NO_TOKEN]
            replies.append(
                Reply([], [], Status.NOT_FINITE) if has_failed else Reply(tokens, logprobs, Status.OK)
            )
        return replies

    def _num_sampled(self) -> Array:
        counts: Array = self._outputs[:, records.LENGTH.value] - self._first_lengths
        return counts

    def _read(self, words: torch.Tensor) -> Array:
        host = self._device.to_host(words)
        self._device.synchronize()
        array: Array = host.numpy()
        return array
