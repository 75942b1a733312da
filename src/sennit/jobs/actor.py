"""An engine inside a Ray actor."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from sennit.engine.outputs import CompletionOutput, RequestOutput
from sennit.engine.params import SamplingParams
from sennit.errors import InvalidArgumentError
from sennit.jobs.prompts import PROMPT_KEYS, TEMPLATE_KEYS, engine_prompt
from sennit.jobs.readers import Row
from sennit.jobs.shapes import CONVERSATION_KEYS, standard_fields, without_nulls
from sennit.jobs.worker import Work, load_pinned, run_rows, window_rows
from sennit.llm import LLM

_COLUMNS = (*PROMPT_KEYS, *CONVERSATION_KEYS, *TEMPLATE_KEYS, "seed")


def load_reserved(model: str | os.PathLike[str], isa: str | None, options: Mapping[str, Any]) -> LLM:
    """Load a model in a Ray worker, with a thread for each CPU that the worker reserved."""
    threads = max(int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)), 1)
    if options.get("threads") not in (None, threads):
        raise InvalidArgumentError(
            f"threads is {options['threads']}, but the actor reserved {threads} CPUs; set num_cpus instead"
        )
    return load_pinned(model, isa, {**options, "threads": threads})


class EngineActor:
    """A class for Ray Data's `map_batches`. Each actor loads one `LLM`, which is its attribute `llm`.

    It reads the column `input_ids`, `messages`, `text` or `prompt`, and adds `generated_text`,
    `generated_tokens`, `finish_reason` and `error`; also `hidden_states`, if the parameters ask for them.
    `isa` pins an instruction set, which makes nodes of different kinds give the same bits.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        sampling_params: SamplingParams | None = None,
        *,
        isa: str | None = None,
        **llm_options: Any,
    ) -> None:
        if sampling_params is not None and sampling_params.n != 1:
            raise InvalidArgumentError(f"n is {sampling_params.n}; expected 1, so repeat the rows instead")
        self.llm = load_reserved(model, isa, llm_options)
        self._params = sampling_params or self.llm.default_sampling_params()
        self._window = window_rows(llm_options)

    def __call__(self, batch: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        """A row's value in a column `seed` replaces the parameters' seed."""
        columns = {key: batch[key] for key in _COLUMNS if key in batch}
        num_rows = len(next(iter(batch.values())))
        rows = (
            Row(index, "", {key: _plain(column[index]) for key, column in columns.items()})
            for index in range(num_rows)
        )
        added = {"generated_text": "text", "generated_tokens": "token_ids", "finish_reason": "finish_reason"}
        if self._params.hidden_states is not None:
            added["hidden_states"] = "hidden_states"
        results: dict[str, list[Any]] = {name: [None] * num_rows for name in (*added, "error")}
        for outcome in run_rows(self.llm.engine, self._begin, rows, self._window):
            results["error"][outcome.row.index] = outcome.error
            for name, attribute in added.items() if outcome.error is None else ():
                results[name][outcome.row.index] = getattr(outcome.result, attribute)
        return {**batch, **results}

    def _begin(self, row: Row) -> Work:
        params, fields = self._params, standard_fields(without_nulls(row.fields))
        if (seed := fields.get("seed")) is not None:
            is_whole = isinstance(seed, float) and seed.is_integer()  # as in a column with gaps
            params = dataclasses.replace(params, seed=int(seed) if is_whole else seed)
        prompt = engine_prompt(self.llm.engine, fields, add_generation_prompt=params.max_tokens != 0)
        return Work([self.llm.engine.prepare(prompt, params)], _only_sample)


def _only_sample(outputs: list[RequestOutput]) -> CompletionOutput:
    return outputs[0].outputs[0]


def _plain(value: Any) -> Any:
    """Ray hands over every list as an array, at any depth."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value
