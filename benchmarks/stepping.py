"""Steps that go straight to a model's executor, at any position, with no prompt to compute first."""

from pathlib import Path
from typing import Any

from sennit.load.loader import LoadedModel
from sennit.load.opening import open_and_load
from sennit.options import EngineOptions
from sennit.program.limits import PAGE_TOKENS
from sennit.program.step import Sampler, StepInput


def load(model: str | Path, **options: Any) -> LoadedModel:
    return open_and_load(model, EngineOptions.parse(**options))[1]


def step_after(model: LoadedModel, context: int, rows: int, *, samples: bool = True) -> StepInput:
    """One sequence's step of `rows` tokens, whose pages hold zeros. The model must have only attention layers."""
    pages = list(range(-(-(context + rows) // PAGE_TOKENS)))
    tables = {}
    for track in model.cache.layout.required_tracks:
        model.cache.memories[track].zero(pages)  # untouched pages would all be one page of memory
        tables[track] = pages
    step = StepInput.empty()
    step.add_arrival(0, tables, Sampler(tokens=[1] * (context + 1), num_prompt_tokens=context))
    step.add_sequence(0, list(range(1, rows + 1)), context)
    for row in range(rows if samples else 0):
        step.add_output(row)
    return step
