"""The `sennit` command. Each subcommand imports the engine only when it runs."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from sennit.cli import batch, bench, chat, extract, generate, info, quantize, serve
from sennit.cli.command import Command, Group
from sennit.cli.options import expand_flag_groups
from sennit.cli.streams import print_error
from sennit.errors import SennitError
from sennit.version import __version__

# Plain help, because the Rich form cuts long flag names short at 80 columns.
app = typer.Typer(
    cls=Group,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_EXAMPLES: dict[Callable[..., None], str] = {
    generate.generate: "model.gguf - --chat < document.txt",
    chat.chat: "model.gguf --system 'Answer briefly.' --temperature 0.7",
    serve.serve: "model.gguf --port 8000 --prefix-cache-dir ~/.cache/prefixes",
    batch.batch: "model.gguf questions.csv --prompt-column question --chat --out answers.csv",
    extract.extract: "model.gguf texts.jsonl --layers 2,15,-1 --out states",
    quantize.quantize: "HuggingFaceTB/SmolLM2-135M-Instruct --out smol-int4",
    info.info: "model.gguf --sequence-length 8192",
    bench.bench: "model.gguf --workloads prefill,decode --profile",
}
for command, example in _EXAMPLES.items():
    app.command(cls=Command, epilog=example)(expand_flag_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sennit {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run language models on CPUs, fast and exactly."""


def main() -> None:
    """Runs a command. Typer itself turns Ctrl-C and a closed pipe into a quiet exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Line buffering makes a closed pipe show up inside the command, not at interpreter exit.
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="sennit", standalone_mode=False))
    except typer.TyperException as error:
        print_error(error.format_message())
        sys.exit(error.exit_code)
    except (SennitError, OSError) as error:
        print_error(str(error))
        sys.exit(1)
    except MemoryError:
        print_error("out of memory; use a smaller model or a smaller --cache-memory")
        sys.exit(1)
