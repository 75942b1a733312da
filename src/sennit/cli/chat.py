"""`sennit chat`"""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from sennit.cli.options import EngineFlags, Model, SamplingFlags
from sennit.cli.streams import print_error, stdin_lines
from sennit.errors import SennitError

if TYPE_CHECKING:
    from sennit.engine.params import SamplingParams
    from sennit.llm import LLM


def chat(
    model: Model,
    engine: EngineFlags,
    sampling: SamplingFlags,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
) -> None:
    """Talk with a model, one line a turn.

    Ctrl-C stops a reply, and Ctrl-D leaves. Sampling flags default to the model's generation_config.
    """
    interactive = sys.stdin is not None and sys.stdin.isatty()
    messages = [] if system is None else [{"role": "system", "content": system}]
    any_turn_failed = False
    with engine.load(model) as llm:
        params = sampling.params(llm)
        for line in _typed_lines() if interactive else stdin_lines():
            if not line.strip():
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = _print_reply(llm, asked, params)
            except SennitError as error:
                print_error(str(error))
                any_turn_failed = True
            else:
                messages = [*asked, {"role": "assistant", "content": reply}]
    if any_turn_failed and not interactive:
        raise typer.Exit(1)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives input() editing and history)

    print("Ctrl-C stops a reply, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            yield input(">>> ")
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def _print_reply(llm: "LLM", messages: list[dict[str, str]], params: "SamplingParams") -> str:
    """Returns the reply, or as much of it as came before Ctrl-C."""
    pieces = []
    with suppress(KeyboardInterrupt), closing(llm.stream(messages, params)) as deltas:
        for delta in deltas:
            pieces.append(delta.text)
            print(delta.text, end="", flush=True)
    print()
    return "".join(pieces)
