"""`sennit generate`"""

from contextlib import closing
from typing import Annotated

import typer

from sennit.cli.options import EngineFlags, Model, SamplingFlags
from sennit.cli.streams import stdin_lines


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text, or - to read stdin without its last line break.")],
    engine: EngineFlags,
    sampling: SamplingFlags,
) -> None:
    """Continue a prompt, with no chat template.

    Sampling flags default to the model's generation_config.
    """
    if prompt == "-":
        prompt = "\n".join(stdin_lines())
    with engine.load(model) as llm, closing(llm.stream(prompt, sampling.params(llm))) as deltas:
        for delta in deltas:
            print(delta.text, end="", flush=True)
        print()
