"""`sennit generate`"""

from contextlib import closing
from typing import Annotated

import typer

from sennit.cli.options import EngineFlags, Model, SamplingFlags
from sennit.cli.streams import stdin_lines
from sennit.errors import InvalidArgumentError


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text, or - to read stdin without its last line break.")],
    engine: EngineFlags,
    sampling: SamplingFlags,
    chat: Annotated[bool, typer.Option("--chat", help="Send the whole prompt as one user message.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message, which implies --chat.")] = None,
) -> None:
    """Continue a prompt, or reply to it with --chat.

    Sampling flags default to the model's generation_config.
    """
    if prompt == "-":
        prompt = "\n".join(stdin_lines())
    messages = [] if system is None else [{"role": "system", "content": system}]
    if chat or messages:
        if not prompt.strip():
            raise InvalidArgumentError("the prompt is empty; expected a message")
        messages.append({"role": "user", "content": prompt})
    with engine.load(model) as llm, closing(llm.stream(messages or prompt, sampling.params(llm))) as deltas:
        for delta in deltas:
            print(delta.text, end="", flush=True)
        print()
