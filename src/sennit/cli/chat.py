"""`sennit chat`"""

import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from sennit.cli.options import EngineFlags, Model, SamplingFlags
from sennit.cli.streams import print_error, stdin_lines
from sennit.errors import SennitError

if TYPE_CHECKING:
    from sennit.cli.dialogue import Dialogue


def chat(
    model: Model,
    engine: EngineFlags,
    sampling: SamplingFlags,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
) -> None:
    """Talk with a model.

    In a terminal, /help lists the keys and commands. Piped input is one line a turn, and output is then plain.
    Sampling flags default to the model's generation_config.
    """
    from sennit.cli.dialogue import Dialogue

    with engine.load(model) as llm:
        dialogue = Dialogue(llm.engine, sampling.params(llm), system)
        if all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stdout)):
            from sennit.cli.terminal import Terminal

            Terminal(dialogue, model).run()
        elif not _answer_lines(dialogue):
            raise typer.Exit(1)


def _answer_lines(dialogue: "Dialogue") -> bool:
    """Returns whether every turn succeeded."""
    all_succeeded = True
    for line in filter(str.strip, stdin_lines()):
        try:
            reply = dialogue.ask(line)
            if reply.notice:
                print("note:", reply.notice, file=sys.stderr)
            with suppress(KeyboardInterrupt), closing(reply.pieces()) as pieces:
                for text, _ in pieces:
                    print(text, end="", flush=True)
            print()
        except SennitError as error:
            print_error(str(error))
            all_succeeded = False
    return all_succeeded
