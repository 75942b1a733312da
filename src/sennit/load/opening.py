"""From a model's name to its files, its loaded weights and its tokenizer."""

import os
from concurrent.futures import ThreadPoolExecutor

from sennit.checkpoint import Checkpoint
from sennit.load.loader import LoadedModel, load_model
from sennit.options import EngineOptions
from sennit.text import Tokenizer


def open_and_load(
    model: str | os.PathLike[str], options: EngineOptions
) -> tuple[Checkpoint, LoadedModel, Tokenizer | None]:
    checkpoint = Checkpoint.open(model, revision=options.revision)
    stored = {} if options.load_format == "dummy" else checkpoint.tensors()
    with ThreadPoolExecutor(1) as executor:
        parsing = executor.submit(Tokenizer.load, checkpoint.tokenizer_source)
        loaded = load_model(checkpoint.config, stored, options, checkpoint.identity())
        return checkpoint, loaded, parsing.result()
