"""Runs rows through one engine, with enough of them in flight to fill its steps and no more."""

import itertools
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

from sennit import machine
from sennit.engine.engine import Engine
from sennit.engine.outputs import RequestOutput
from sennit.engine.request import Request
from sennit.errors import InvalidArgumentError, SennitError
from sennit.jobs.readers import Row
from sennit.llm import LLM
from sennit.options import EngineOptions


@dataclass(frozen=True)
class Work:
    """One row's requests, and what makes its result of their outputs."""

    requests: Sequence[Request]
    finish: Callable[[list[RequestOutput]], Any]


@dataclass(frozen=True)
class Outcome:
    row: Row
    result: Any = None
    error: str | None = None


Begin = Callable[[Row], Work]


class Task(Protocol):
    """What a job does with each row. It is sent to every worker."""

    def settings(self, engine: Engine) -> dict[str, Any]:
        """Checks the task against the model, and returns what the results depend on."""

    def bind(self, engine: Engine, model_name: str, input_digest: str) -> Begin: ...


def locate(model: str) -> str:
    """The model's name for a worker, which has a working directory and a home of its own."""
    path = Path(os.path.expanduser(model))
    return str(path.absolute()) if model and os.path.exists(path) else model


def load_pinned(model: str | os.PathLike[str], isa: str | None, options: Mapping[str, Any]) -> LLM:
    """Load a model on the instruction set `isa`, which then holds for the whole process."""
    if isa is not None:
        if isa not in (available := machine.available_isas()):
            raise InvalidArgumentError(
                f"the job is pinned to the instruction set {isa}, and this CPU has {', '.join(available)}; "
                "run it on another machine, or start a new job"
            )
        os.environ["SENNIT_ISA"] = isa
    return LLM(model, **options)


def window_rows(options: Mapping[str, Any]) -> int:
    """A full batch, and as many rows again waiting to take its places."""
    return 2 * int(options.get("max_num_seqs", EngineOptions.max_num_seqs))


def run_rows(
    engine: Engine, begin: Begin, rows: Iterable[Row], window: int
) -> Generator[Outcome, None, None]:
    """Outcomes in the order of finishing. A row fails alone; a failure of the engine or the disk is raised."""
    pending, running = iter(rows), dict[int, tuple[Row, Work]]()
    finished: SimpleQueue[int] = SimpleQueue()
    try:
        while True:
            while len(running) < window and finished.empty() and (row := next(pending, None)) is not None:
                try:
                    if row.problem is not None:
                        raise InvalidArgumentError(row.problem)
                    work = begin(row)
                except SennitError as error:
                    yield Outcome(row, error=str(error))
                    continue
                running[row.index] = row, work
                _notify(work.requests, finished, row.index)
                engine.submit(list(work.requests))
            if not running:
                return
            yield _conclude(engine, *running.pop(finished.get()))
    finally:
        engine.abort(request for _, work in running.values() for request in work.requests)


def _notify(requests: Sequence[Request], finished: SimpleQueue[int], index: int) -> None:
    """Put `index` in the queue once all the requests are done."""
    num_done, total = itertools.count(1), len(requests)
    if not requests:
        finished.put(index)
    for request in requests:
        request.future.add_done_callback(lambda _: finished.put(index) if next(num_done) == total else None)


def _conclude(engine: Engine, row: Row, work: Work) -> Outcome:
    try:
        return Outcome(row, work.finish([request.future.result() for request in work.requests]))
    except SennitError as error:
        if engine.failure is not None or isinstance(error, OSError):
            raise
        return Outcome(row, error=str(error))
