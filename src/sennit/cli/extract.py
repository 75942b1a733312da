"""`sennit extract`"""

from pathlib import Path
from typing import Annotated

import typer

from sennit.cli.jobs import InputPath, JobFlags
from sennit.cli.options import EngineFlags, Model, parse_layers


def extract(
    model: Model,
    input_path: InputPath,
    out: Annotated[Path, typer.Option(help="The folder for the files.")],
    layers: Annotated[str, typer.Option(help="Ids, such as 2,15,27,30. 0 is the embedding, -1 the last.")],
    engine: EngineFlags,
    job: JobFlags,
    pooling: Annotated[str | None, typer.Option(help="last or mean: one vector for each layer.")] = None,
) -> None:
    """Save each row's hidden states to a file.

    Row N becomes hs_N.safetensors. Run it again to resume. The exit status is 3 if some rows failed.
    """
    from sennit.jobs.extract import ExtractTask, StatesFolder, small_budget
    from sennit.jobs.readers import Input
    from sennit.jobs.run import Job

    task = ExtractTask(parse_layers("--layers", layers), out.absolute(), pooling)
    source = Input(input_path, task.keys, job.input_format, job.input_encoding, job.prompting())
    options = engine.options()
    if "cache_memory" not in options:
        options["cache_memory"] = small_budget(model, source.survey.max_row_tokens, options)
    job.run(Job(model, options, task, source.prompting), source, StatesFolder(out))
