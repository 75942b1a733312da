"""DeepSpeed's request, sampling and batch types, and their padding rules. DeepSpeed needn't be installed."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from sennit import validation as check
from sennit.checkpoint.files import one_line
from sennit.engine.params import MAX_SAMPLES, SamplingParams
from sennit.errors import InvalidArgumentError
from sennit.ops.arrays import Tensor, indices, like, on_host
from sennit.rollout.waves import Completion

_MASK = "prompt_attention_mask"


@dataclass
class SamplingConfig:
    """DeepSpeed's fields in its order, then two that TRL has."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 or less is greedy
    top_p: float = 1.0
    top_k: int = -1  # 0 or less is off
    n_samples_per_prompt: int = 1
    continuous_batch_size: int | None = None  # the most rows in a wave
    min_p: float = 0.0
    repetition_penalty: float = 1.0


@dataclass
class RolloutRequest:
    prompt_ids: Tensor  # [prompts, width], padded on the left
    prompt_attention_mask: Tensor  # the same shape, with 1 at real tokens


@dataclass
class RolloutBatch:
    """Row `b * n + j` is sample `j` of prompt `b`."""

    input_ids: Tensor  # [rows, prompt width + longest reply]
    attention_mask: Tensor
    response_start_idx: Tensor  # [rows]: the prompt width
    logprobs: Tensor  # [rows, longest reply], with 0 at padding

    @property
    def batch_size(self) -> int:
        return int(self.input_ids.shape[0])

    @property
    def seq_len(self) -> int:
        return int(self.input_ids.shape[1])


def deepspeed_types() -> Any:
    """DeepSpeed's module of these types, if the caller has imported it."""
    return sys.modules.get("deepspeed.runtime.rollout.base")


def read_sampling(sampling: Any) -> tuple[SamplingParams, int | None]:
    """The parameters, and the most rows in a wave. Fields that the object lacks have their defaults."""
    if not hasattr(sampling, "max_new_tokens"):
        raise check.refuse("sampling", sampling, "a SamplingConfig")

    def read(name: str) -> Any:
        return getattr(sampling, name, getattr(SamplingConfig, name))

    params = SamplingParams(
        n=check.integer("n_samples_per_prompt", read("n_samples_per_prompt"), 1, MAX_SAMPLES),
        max_tokens=check.integer("max_new_tokens", sampling.max_new_tokens, 1),
        temperature=max(check.number("temperature", read("temperature"), -math.inf, math.inf), 0),
        top_p=read("top_p"),
        top_k=max(check.integer("top_k", read("top_k"), -check.MAX_COUNT), 0),
        min_p=read("min_p"),
        repetition_penalty=read("repetition_penalty"),
        logprobs_mode="processed_logprobs",
    )
    max_rows = read("continuous_batch_size")
    return params, None if max_rows is None else check.integer("continuous_batch_size", max_rows, 1)


class PaddedPrompts:
    """A request's prompts without their padding, and the way back."""

    def __init__(self, request: Any) -> None:
        if not (hasattr(request, "prompt_ids") and hasattr(request, _MASK)):
            raise check.refuse("request", request, "a RolloutRequest")
        self._request = request
        self._ids = indices("prompt_ids", on_host(request.prompt_ids), ("prompts", "width"))
        try:
            self._mask = mask = np.asarray(on_host(getattr(request, _MASK)))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidArgumentError(
                f"{_MASK} can't be read ({one_line(error)}); expected integers on the CPU", _MASK
            ) from error
        if mask.shape != self._ids.shape:
            raise InvalidArgumentError(
                f"{_MASK} has shape {list(mask.shape)}; expected that of prompt_ids, {list(self._ids.shape)}",
                _MASK,
            )
        self.prompts: list[list[int]] = []
        for index, (ids, row) in enumerate(zip(self._ids, mask, strict=True)):
            num_padded = int((row == 0).sum())
            if not (row[num_padded:] == 1).all():
                raise InvalidArgumentError(
                    f"row {index} of {_MASK} has a hole, padding on the right or a value other than 0 and 1; "
                    "expected zeros and then ones, as padding_side='left' gives",
                    _MASK,
                )
            self.prompts.append(ids[num_padded:].tolist())

    def batch(self, completions: list[Completion], pad_id: int) -> Any:
        """The batch is DeepSpeed's own if the request was, and its tensors are of the request's kind."""
        num_rows, width = len(completions), self._ids.shape[1]
        longest = max(len(completion.token_ids) for completion in completions)
        ids = np.full((num_rows, width + longest), pad_id, np.int64)
        mask = np.zeros_like(ids)
        logprobs = np.zeros((num_rows, longest), np.float32)
        ids[:, :width] = self._ids.repeat(num_rows // len(self._ids), axis=0)
        mask[:, :width] = self._mask.repeat(num_rows // len(self._ids), axis=0)
        for row, completion in enumerate(completions):
            length = len(completion.token_ids)
            ids[row, width : width + length] = completion.token_ids
            mask[row, width : width + length] = 1
            logprobs[row, :length] = completion.logprobs
        arrays = (ids, mask, np.full(num_rows, width, np.int64), logprobs)
        batch = RolloutBatch(*(like(self._request.prompt_ids, array) for array in arrays))
        if (deepspeed := deepspeed_types()) is None or not isinstance(
            self._request, deepspeed.RolloutRequest
        ):
            return batch
        theirs = deepspeed.RolloutBatch(batch.input_ids, batch.attention_mask, batch.response_start_idx)
        theirs.logprobs = batch.logprobs
        return theirs
