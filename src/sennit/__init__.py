"""Sennit: a fast, exact inference engine for language models on CPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from sennit.errors import CheckpointError, GenerationError, InvalidArgumentError, SennitError
from sennit.version import __version__ as __version__

if TYPE_CHECKING:
    from sennit.engine.connectors import HiddenStatesParams
    from sennit.engine.outputs import CompletionOutput, Delta, Logprob, RequestOutput
    from sennit.engine.params import SamplingParams
    from sennit.engine.structured import StructuredOutputsParams
    from sennit.llm import LLM
    from sennit.proposers import DraftContext, Proposer

__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "Delta",
    "DraftContext",
    "GenerationError",
    "HiddenStatesParams",
    "InvalidArgumentError",
    "Logprob",
    "Proposer",
    "RequestOutput",
    "SamplingParams",
    "SennitError",
    "StructuredOutputsParams",
]

# Imported on first use, so that `sennit --help` doesn't load the engine.
_HOMES = {
    "LLM": "llm",
    "HiddenStatesParams": "engine.connectors",
    "SamplingParams": "engine.params",
    "StructuredOutputsParams": "engine.structured",
    **dict.fromkeys(("DraftContext", "Proposer"), "proposers"),
    **dict.fromkeys(("CompletionOutput", "Delta", "Logprob", "RequestOutput"), "engine.outputs"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sennit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sennit.{_HOMES[name]}"), name)
