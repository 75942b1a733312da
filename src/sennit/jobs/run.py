"""A job from start to end: lock the output, check its manifest, and run the rows that it lacks."""

import contextlib
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from sennit.engine.engine import Engine
from sennit.errors import SennitError
from sennit.jobs.manifest import Manifest, ManifestFile, engine_settings
from sennit.jobs.prompting import Prompting
from sennit.jobs.readers import Input, Row
from sennit.jobs.worker import Outcome, Task, load_pinned, locate, run_rows, window_rows
from sennit.options import EngineOptions

MISSING, DONE, FAILED = range(3)  # a row's state


class Output(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def manifest_path(self) -> Path: ...

    @property
    def rows_path(self) -> Path:
        """Where finished rows are kept, and so what to delete to start again."""

    def has_rows(self) -> bool: ...

    def recover(self, num_rows: int) -> bytearray:
        """Clear away what a crash left half written, and return each row's state."""

    def add(self, outcome: Outcome) -> None: ...

    def complete(self, states: bytes) -> None:
        """Give the output its final form. Raises unless it still holds every row that `states` counts."""


def changed_output(path: Path) -> SennitError:
    return SennitError(f"{path} was changed or removed while the job ran; run the job again to mend it")


@dataclass(frozen=True)
class Job:
    model: str
    options: Mapping[str, Any]  # of `LLM`
    task: Task
    prompting: Prompting = field(default_factory=Prompting)

    def settings(self, engine: Engine) -> dict[str, Any]:
        own = self.task.settings(engine) | self.prompting.settings()
        return own | engine_settings(engine, self.model, self.options)

    def located(self) -> "Job":
        """With paths that hold in a worker whose current folder is another."""
        parsed = EngineOptions.parse(**self.options)
        folders = {name: path for name in ("adapter", "prefix_cache_dir") if (path := getattr(parsed, name))}
        return replace(self, model=locate(self.model), options={**self.options, **folders})


class Engines(Protocol):
    """Where rows run. `start` comes first, and returns the settings that results will depend on."""

    def start(self, job: Job, isa: str | None) -> dict[str, Any]: ...

    def run(
        self, rows: Iterable[Row], num_rows: int, manifest: Manifest
    ) -> Generator[Outcome, None, None]: ...

    def close(self) -> None: ...


@dataclass
class Tally:
    num_rows: int
    num_kept: int  # from earlier runs
    num_finished: int  # those and this run's, failed or not
    num_failed: int
    first_new_row: int | None = None  # if the kept rows are another build's, whose bits may differ


class LocalEngine:
    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()

    def start(self, job: Job, isa: str | None) -> dict[str, Any]:
        self._job = job
        self._engine = self._cleanup.enter_context(load_pinned(job.model, isa, job.options)).engine
        return job.settings(self._engine)

    def run(self, rows: Iterable[Row], num_rows: int, manifest: Manifest) -> Generator[Outcome, None, None]:
        begin = self._job.task.bind(self._engine, manifest.model_name, manifest.settings["input"])
        return run_rows(self._engine, begin, rows, window_rows(self._job.options))

    def close(self) -> None:
        self._cleanup.close()


def run_job(
    job: Job, source: Input, output: Output, engines: Engines, report: Callable[[Tally, Outcome | None], None]
) -> Tally:
    """`report` is called at the start, and for each row once its outcome is stored."""
    num_rows = source.survey.num_rows
    with _writing(output), contextlib.ExitStack() as stack:
        output.manifest_path.parent.mkdir(parents=True, exist_ok=True)
        manifest_file = stack.enter_context(ManifestFile.hold(output.manifest_path, output.path))
        manifest = manifest_file.read() if output.has_rows() else None
        stack.callback(engines.close)
        isa = os.environ.get("SENNIT_ISA") or (manifest.settings.get("isa") if manifest else None)
        settings = engines.start(job.located(), isa) | {"input": source.survey.digest}
        if manifest is None:
            manifest_file.write(manifest := Manifest(job.model, settings))
        manifest.check(settings, str(output.rows_path), "run it as before, delete it, or change --out")
        states = output.recover(num_rows)
        num_kept = num_rows - states.count(MISSING)
        tally = Tally(num_rows, num_kept, num_kept, states.count(FAILED))
        if missing_rows := _missing_ranges(states):
            stored, manifest = manifest, manifest.without_idle_build(missing_rows)
            if not manifest.is_current(settings):
                tally.first_new_row = missing_rows[0][0]
                manifest = manifest.continued(settings, missing_rows)
            if manifest != stored:
                manifest_file.write(manifest)
        report(tally, None)
        if num_kept < num_rows:
            outcomes = engines.run(_missing(source, bytes(states)), num_rows - num_kept, manifest)
            for outcome in stack.enter_context(contextlib.closing(outcomes)):
                if states[outcome.row.index] != MISSING:
                    continue  # Ray ran it again for a worker that it had given up on
                output.add(outcome)
                states[outcome.row.index] = DONE if outcome.error is None else FAILED
                tally.num_finished += 1
                tally.num_failed += outcome.error is not None
                report(tally, outcome)
        if tally.num_finished < num_rows:
            raise SennitError(f"{num_rows - tally.num_finished} rows did not come back; run the job again")
        manifest_file.confirm(manifest)
        output.complete(bytes(states))
    return tally


def _missing_ranges(states: bytearray) -> list[list[int]]:
    """The first and the last row of each run of missing rows."""
    return [[run.start(), run.end() - 1] for run in re.finditer(re.escape(bytes([MISSING])) + b"+", states)]


def _missing(source: Input, states: bytes) -> Iterator[Row]:
    for index, entry in enumerate(source.read_again()):
        if states[index] == MISSING:
            yield source.row(index, entry)


@contextlib.contextmanager
def _writing(output: Output) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, SennitError):
            raise
        raise SennitError(
            f"can't write to {output.path}: {error.strerror or error}. Check the path, its permissions and "
            "the free space; finished rows are kept, and the same command goes on from them"
        ) from None
