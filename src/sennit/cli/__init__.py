"""The `sennit` command. Each subcommand imports the engine only when it runs."""

import io
import sys
from typing import Annotated

import typer

from sennit.cli import batch, bench, chat, extract, generate, info, quantize, serve
from sennit.cli.options import expand_flag_groups
from sennit.cli.streams import print_error
from sennit.errors import SennitError
from sennit.version import __version__

# Plain help, because the Rich form cuts long flag names short at 80 columns.
app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    generate.generate,
    chat.chat,
    serve.serve,
    batch.batch,
    extract.extract,
    quantize.quantize,
    info.info,
    bench.bench,
):
    app.command()(expand_flag_groups(command))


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
