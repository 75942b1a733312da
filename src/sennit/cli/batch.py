"""`sennit batch`"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from sennit.cli.jobs import InputPath, JobFlags
from sennit.cli.options import EngineFlags, Model, SamplingFlags
from sennit.errors import InvalidArgumentError


def batch(
    model: Model,
    input_path: InputPath,
    out: Annotated[
        Path, typer.Option(help="The file for the replies: JSON Lines, or by its name .csv or .parquet.")
    ],
    job: JobFlags,
    engine: EngineFlags,
    sampling: SamplingFlags,
    json_schema: Annotated[
        str | None, typer.Option(help="A JSON Schema for every reply, or the file that holds it.")
    ] = None,
    truncate_prompt_tokens: Annotated[
        int | None, typer.Option(help="Cut prompts to this many tokens, or with -1 to what fits.")
    ] = None,
) -> None:
    """Run a file of prompts, or of requests in OpenAI's batch format.

    Sampling flags apply to the rows that don't set them. An embedding model gives each row a vector. Run it
    again to resume. The exit status is 3 if some rows failed.
    """
    from sennit.jobs.batch import BatchTask, make_record
    from sennit.jobs.readers import Input
    from sennit.jobs.records import RecordFile
    from sennit.jobs.reply_table import ReplyTable, is_reply_table
    from sennit.jobs.run import Job, Output

    defaults = sampling.overrides()
    if truncate_prompt_tokens is not None:
        defaults["truncate_prompt_tokens"] = truncate_prompt_tokens
    task = BatchTask(defaults, None if json_schema is None else _read_schema(json_schema))
    source = Input(
        input_path, task.keys, job.input_format, job.input_encoding, job.prompting(), task.warnings
    )
    output: Output
    if is_reply_table(out):
        output = ReplyTable(out, source, RecordFile(out, make_record, suffix=".records.jsonl"))
    else:
        output = RecordFile(out, make_record)
    job.run(Job(model, engine.options(), task, source.prompting), source, output)


def _read_schema(given: str) -> dict[str, Any]:
    try:
        is_inline = given.lstrip().startswith(("{", "["))
        schema = json.loads(given if is_inline else Path(given).expanduser().read_bytes())
    except OSError as error:
        problem = f"can't be read ({error.strerror})"
    except (ValueError, RecursionError) as error:
        problem = f"is not JSON ({error})"
    else:
        if isinstance(schema, dict):
            return schema
        problem = "is not an object"
    raise InvalidArgumentError(
        f"--json-schema {given!r:.80} {problem}; expected a JSON Schema, or the file that holds one"
    )
