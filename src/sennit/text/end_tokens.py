"""The tokens that end a reply."""

from sennit.checkpoint import Checkpoint
from sennit.errors import CheckpointError
from sennit.text.tokenizer import Tokenizer


def end_token_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Every end token that the config, the generation config or the tokenizer names."""
    sources = (
        ("config.json", checkpoint.config.raw),
        ("config.json", checkpoint.config.text_config().raw),
        ("generation_config.json", checkpoint.generation_config),
    )
    ids: set[int] = set()
    for file, settings in sources:
        if (value := settings.get("eos_token_id")) is None:
            continue
        listed = value if isinstance(value, list) else [value]
        if not all(type(item) is int for item in listed):
            raise CheckpointError(f"eos_token_id in {file} is {value!r}; expected an id or a list of ids.")
        ids.update(item for item in listed if item >= 0)  # some configs write -1 for "none"
    if tokenizer is not None and tokenizer.eos_token_id is not None:
        ids.add(tokenizer.eos_token_id)
    return frozenset(ids)
