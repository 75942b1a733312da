"""What `extract` and `batch` share: their flags, progress and exit status."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sennit.cli.streams import print_error
from sennit.errors import InvalidArgumentError

if TYPE_CHECKING:
    from sennit.jobs.prompting import Prompting
    from sennit.jobs.readers import Input
    from sennit.jobs.run import Engines, Job, Output, Tally
    from sennit.jobs.worker import Outcome

ROWS_FAILED = 3  # the exit status of a job that ran to its end; 1 and 2 mean that it did not

InputPath = Annotated[
    Path,
    typer.Argument(
        metavar="INPUT", help="Text, JSON, JSON Lines, CSV, Parquet or Arrow, or a data set's folder."
    ),
]


@dataclass(frozen=True)
class JobFlags:
    input_format: Annotated[
        str | None, typer.Option(help="text, jsonl, csv or table. By default, from the input's name.")
    ] = None
    input_encoding: Annotated[
        str | None, typer.Option(help="Such as cp1252, for text that is not UTF-8 or UTF-16.")
    ] = None
    prompt_column: Annotated[
        str | None, typer.Option(help="The column that holds the prompt. The others are then data.")
    ] = None
    template: Annotated[
        str | None, typer.Option(help="Makes the prompt from columns, such as 'Review: {text}'.")
    ] = None
    system: Annotated[str | None, typer.Option(help="A system message for each row. Implies --chat.")] = None
    chat: Annotated[bool, typer.Option("--chat", help="Send each text as a user's message.")] = False

    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on Ray: local, auto or the head's HOST:PORT.")
    ] = None
    ray_actors: Annotated[
        int | None, typer.Option(min=1, help="The number of engines. Each reserves --threads CPUs.")
    ] = None

    def prompting(self) -> "Prompting":
        from sennit.jobs.prompting import Prompting

        return Prompting(self.prompt_column, self.template, self.system, chat=self.chat)

    def run(self, job: "Job", source: "Input", output: "Output") -> None:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        from sennit.jobs.run import run_job

        console = Console(stderr=True, soft_wrap=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        progress = Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal)

        def report(tally: "Tally", outcome: "Outcome | None") -> None:
            if outcome is None:
                for warning in source.survey.warnings:
                    print("warning:", *warning.splitlines(), file=sys.stderr)
                if tally.first_new_row is not None:
                    print(
                        f"warning: another build of Sennit wrote the {tally.num_kept:,} rows that are kept, so the "
                        f"new rows, from row {tally.first_new_row} on, may differ in their last bits from what it "
                        f"would give; {output.manifest_path} lists them",
                        file=sys.stderr,
                    )
                progress.add_task("Rows", total=tally.num_rows, completed=tally.num_kept)
                progress.start()
                return
            progress.advance(progress.task_ids[0])
            if outcome.error is not None:
                print_error(f"{source.path}, {outcome.row.place}: {outcome.error}")
            elif progress.disable and tally.num_finished % max(tally.num_rows // 20, 100) == 0:
                print(f"{tally.num_finished:,} of {tally.num_rows:,} rows", file=sys.stderr)

        try:
            tally = run_job(job, source, output, self._engines(), report)
        finally:
            if progress.live.is_started:
                progress.stop()
        summary = f"{tally.num_rows - tally.num_failed:,} of {tally.num_rows:,} rows done in {output.path}"
        summary += f"; {tally.num_failed:,} failed" if tally.num_failed else ""
        summary += f"; {tally.num_kept:,} kept from an earlier run" if tally.num_kept else ""
        print(summary, file=sys.stderr)
        if tally.num_failed:
            raise typer.Exit(ROWS_FAILED)

    def _engines(self) -> "Engines":
        from sennit.jobs import connection
        from sennit.jobs.run import LocalEngine

        if self.ray is None:
            if self.ray_actors is not None:
                raise InvalidArgumentError("--ray-actors needs a cluster; add --ray local or --ray ADDRESS")
            return LocalEngine()
        connection.prepare(self.ray)
        from sennit.jobs.cluster import ClusterEngines

        return ClusterEngines(self.ray, self.ray_actors)
