"""From a model's name to its files, its loaded weights and its tokenizer."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from sennit.cache.folder import prepare_folder
from sennit.checkpoint import Checkpoint, Config, TensorSource
from sennit.checkpoint.adapter import Adapter
from sennit.checkpoint.quantized import SavedQuantization
from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.load.drafter import DraftSource, blaming
from sennit.load.kept import KeptWeights
from sennit.load.loader import LoadedModel, design, load_model
from sennit.load.merging import require_floats, weights_identity
from sennit.load.progress import show_progress
from sennit.options import EngineOptions
from sennit.text import Tokenizer

_COMPARED_TOKENS = 1000


def open_and_load(
    model: str | os.PathLike[str], options: EngineOptions
) -> tuple[Checkpoint, LoadedModel, Tokenizer | None]:
    chat_template = None
    if options.chat_template is not None:
        from sennit.text.template import given_template  # plain prompts don't pay for importing Jinja

        chat_template = given_template(options.chat_template)
    if options.prefix_cache_dir is not None:
        prepare_folder(str(options.prefix_cache_dir))
    if options.adapter is not None:
        Adapter(Path(options.adapter))  # a bad one is refused before a long download
    checkpoint = Checkpoint.open(model, revision=options.revision)
    if options.adapter is not None:
        require_floats(checkpoint)
    stored = {}
    if options.load_format != "dummy":
        refuse_rounding_again(checkpoint, options)
        stored = checkpoint.tensors()
    drafts = _find_drafter(checkpoint, stored, options)
    with ThreadPoolExecutor(1) as executor:
        parsing = executor.submit(Tokenizer.load, checkpoint.tokenizer_source, chat_template)
        loaded = _load_kept(checkpoint, stored, options, drafts) or _load(
            checkpoint, checkpoint.config, stored, options, drafts
        )
        return checkpoint, loaded, parsing.result()


def _find_drafter(
    checkpoint: Checkpoint, stored: Mapping[str, TensorSource], options: EngineOptions
) -> DraftSource | None:
    if options.speculation is False or options.device != "cpu":
        return None
    if options.draft_model is None:
        return DraftSource(None, stored)
    with blaming(f"the draft model {options.draft_model}"):
        drafter = Checkpoint.open(options.draft_model)
        if (theirs := Tokenizer.load(drafter.tokenizer_source)) and (
            ours := Tokenizer.load(checkpoint.tokenizer_source)
        ):
            _require_same_tokens(theirs, ours)
    return DraftSource(drafter, {})


def _require_same_tokens(drafter: Tokenizer, model: Tokenizer) -> None:
    """A sample is enough. Relatives differ in their special tokens, which costs only a few guesses."""
    sizes = [each.backend.get_vocab_size() for each in (drafter, model)]
    for token in range(0, min(sizes), min(sizes) // _COMPARED_TOKENS + 1):
        found, expected = drafter.token_bytes(token), model.token_bytes(token)
        if (
            found
            and expected
            and found != expected
            and not (drafter.is_special(token) or model.is_special(token))
        ):
            raise CheckpointError(
                f"its token {token} of {sizes[0]} is {found!r:.40}, and the model's of {sizes[1]} is "
                f"{expected!r:.40}; use a drafter with the model's vocabulary"
            )


def refuse_rounding_again(checkpoint: Checkpoint, options: EngineOptions) -> None:
    """Also for weights that no kernel format holds, which reach the loader as floats."""
    if options.quantization and (stored := checkpoint.quantized_type()):
        raise InvalidArgumentError(
            f"quantization is {options.quantization!r}, but the model is already quantized to {stored}, "
            "and is never rounded again; leave it out",
            "quantization",
        )


def _load(
    checkpoint: Checkpoint,
    config: Config,
    stored: Mapping[str, TensorSource],
    options: EngineOptions,
    drafts: DraftSource | None,
) -> LoadedModel:
    with show_progress("Loading") as on_progress:
        return load_model(config, stored, options, weights_identity(checkpoint, options), on_progress, drafts)


def _load_kept(
    checkpoint: Checkpoint,
    stored: Mapping[str, TensorSource],
    options: EngineOptions,
    drafts: DraftSource | None,
) -> LoadedModel | None:
    """The first start loads from the cache too, so that no start differs from the next."""
    config = checkpoint.config
    if not (options.quantization and options.keep_quantized and stored) or SavedQuantization.of(config):
        return None
    blueprint = design(config, stored, options)
    blueprint.limits()  # a budget that is too small is refused before the long part
    if (kept := KeptWeights.of(checkpoint, blueprint)) is None:
        return None
    del blueprint
    if (tensors := kept.read()) is None:
        kept.write(config, stored, options)
        tensors = kept.read()
    with suppress(CheckpointError):  # another process may remove the entry while it is read
        return _load(checkpoint, kept.config(config), tensors, options, drafts) if tensors else None
    return None
