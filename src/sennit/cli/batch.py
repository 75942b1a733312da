"""`sennit batch`"""

from pathlib import Path
from typing import Annotated

import typer

from sennit.cli.jobs import InputPath, JobFlags
from sennit.cli.options import EngineFlags, Model, SamplingFlags


def batch(
    model: Model,
    input_path: InputPath,
    out: Annotated[Path, typer.Option(help="The JSON Lines file for the replies.")],
    job: JobFlags,
    engine: EngineFlags,
    sampling: SamplingFlags,
) -> None:
    """Run a file of prompts, or of requests in OpenAI's batch format.

    Sampling flags apply to the rows that don't set them. Run it again to resume. The exit status is 3 if
    some rows failed.
    """
    from sennit.jobs.batch import BatchTask, make_record
    from sennit.jobs.readers import Input
    from sennit.jobs.records import RecordFile
    from sennit.jobs.run import Job

    task = BatchTask(sampling.overrides())
    source = Input(input_path, task.keys, job.input_format)
    job.run(Job(model, engine.options(), task), source, RecordFile(out, make_record))
