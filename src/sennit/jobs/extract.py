"""The job of `sennit extract`: each row's hidden states to a file of its own."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError, safe_open

from sennit import validation as check
from sennit.engine.connectors import NORMED, HiddenStatesParams
from sennit.engine.engine import Engine
from sennit.engine.params import SamplingParams
from sennit.errors import SennitError
from sennit.extract import SafetensorsConnector
from sennit.info import describe
from sennit.jobs.prompts import PROMPT_KEYS, TEMPLATE_KEYS, engine_prompt
from sennit.jobs.readers import Row
from sennit.jobs.run import DONE, changed_output
from sennit.jobs.worker import Begin, Outcome, Work

_MANIFEST = "sennit-manifest.json"
_LEAST_BUDGET_BYTES = 256 << 20
_SHORT_ROW_TOKENS, _SHORT_ROWS_PER_STEP = 16, 32


@dataclass(frozen=True)
class ExtractTask:
    layers: tuple[int | str, ...]
    folder: Path
    pooling: str | None = None
    keys: ClassVar = (*PROMPT_KEYS, *TEMPLATE_KEYS)

    def __post_init__(self) -> None:
        check.choice("--pooling", self.pooling, (None, "last", "mean"))

    def settings(self, engine: Engine) -> dict[str, Any]:
        if not (self.folder / _MANIFEST).exists():
            raise SennitError(f"{self.folder} is not the job's folder; put --out on storage that nodes share")
        layers = set(engine.resolve_layers(self.layers))
        ordered = sorted(layers, key=lambda layer: (layer == NORMED, layer))
        return {"job": "extract", "layers": ordered, **({"pooling": self.pooling} if self.pooling else {})}

    def bind(self, engine: Engine, model_name: str, input_digest: str) -> Begin:
        stems: dict[str, str] = {}  # by request, until its file is opened
        connector = SafetensorsConnector(
            self.folder, model_name, lambda header: stems.pop(header.request_id), pooling=self.pooling
        )
        wanted = HiddenStatesParams(layers=self.layers, connector=connector)
        params = SamplingParams(max_tokens=0, detokenize=False, hidden_states=wanted)

        def begin(row: Row) -> Work:
            path = _row_path(self.folder, row.index)
            if _is_whole(path):  # from a worker that died before reporting it
                return Work([], lambda _: None)
            request = engine.prepare(engine_prompt(engine, row.fields, add_generation_prompt=False), params)
            stems[request.output.request_id] = path.stem
            return Work([request], lambda _: None)

        return begin


@dataclass(frozen=True)
class StatesFolder:
    """A row is finished when its file is whole. Failed rows are tried on every run."""

    path: Path

    @property
    def manifest_path(self) -> Path:
        return self.path / _MANIFEST

    @property
    def rows_path(self) -> Path:
        return self.path

    def has_rows(self) -> bool:
        return next(self._indices(), None) is not None

    def recover(self, num_rows: int) -> bytearray:
        states = bytearray(num_rows)
        for index in self._indices():
            if index < num_rows and _is_whole(_row_path(self.path, index)):
                states[index] = DONE
        return states

    def add(self, outcome: Outcome) -> None:
        """The worker has written the file."""

    def complete(self, states: bytes) -> None:
        for index, state in enumerate(states):
            if state == DONE and not _is_whole(path := _row_path(self.path, index)):
                raise changed_output(path)

    def _indices(self) -> Iterator[int]:
        with os.scandir(self.path) as entries:
            for entry in entries:
                if match := re.fullmatch(r"hs_(0|[1-9][0-9]*)\.safetensors", entry.name):
                    yield int(match[1])


def _row_path(folder: Path, index: int) -> Path:
    return folder / f"hs_{index}.safetensors"


def _is_whole(path: Path) -> bool:
    """A file appears whole, but a copy may since have cut it short. This reads only its header."""
    try:
        # A file that can't be opened may be whole, so that error must come out as itself.
        with path.open("rb"), safe_open(path, framework="numpy", backend="pread"):
            return True
    except (FileNotFoundError, SafetensorError):
        return False


def small_budget(model: str, max_row_tokens: int, options: Mapping[str, Any]) -> int:
    """A cache for the longest row, or for a step of short ones. More would only fill with finished rows."""
    usual = describe(model, **options)

    def row_bytes(num_tokens: int) -> int:
        return int(describe(model, min(num_tokens, usual["max_model_len"]), **options)["bytes_per_sequence"])

    needed = max(2 * row_bytes(max_row_tokens), _SHORT_ROWS_PER_STEP * row_bytes(_SHORT_ROW_TOKENS))
    return min(max(needed, _LEAST_BUDGET_BYTES), int(usual["cache_budget_bytes"]))
