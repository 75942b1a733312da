"""Which of the GGUF files in a folder or a repository is the model."""

import re
from collections.abc import Collection

from sennit.checkpoint.export import EXPORT_FILE
from sennit.checkpoint.quantized import MANIFEST_FILE
from sennit.checkpoint.weights import INDEX_FILE, SINGLE_FILE
from sennit.errors import CheckpointError

_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_COMPANIONS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")


def has_only_gguf(names: Collection[str]) -> bool:
    """Other weights come first, if a model has both."""
    others = (SINGLE_FILE, INDEX_FILE, MANIFEST_FILE, EXPORT_FILE)
    return not any(name in names for name in others) and any(name.lower().endswith(".gguf") for name in names)


def gguf_models(names: Collection[str]) -> list[str]:
    """One file for each model, in order: no later shards, vision projectors or drafters."""

    def is_model(name: str) -> bool:
        filename = name.rpartition("/")[2]
        if not filename.lower().endswith(".gguf") or filename.startswith("."):
            return False
        shard = _SHARD.fullmatch(filename)
        return not any(word in filename for word in _COMPANIONS) and (not shard or int(shard[2]) == 1)

    return sorted(filter(is_model, names))


def listed(models: list[str]) -> str:
    return ", ".join(models[:30]) + ", ..." * (len(models) > 30)


def choose_gguf(repo: str, names: Collection[str], tag: str | None) -> str:
    """The file that llama.cpp's -hf takes: the first that has the tag as a word, in any case."""
    if not (models := gguf_models(names)):
        raise CheckpointError(f"{repo} has no GGUF model{f'; leave out :{tag}' if tag else ''}.")
    for word in [tag] if tag else _DEFAULT_TAGS:
        pattern = re.compile(rf"(^|[-./]){re.escape(word)}[.-]", re.IGNORECASE)
        if found := next(filter(pattern.search, models), None):
            return found
    if tag:
        raise CheckpointError(f"{repo} has no GGUF file for {tag}. It has {listed(models)}.")
    return models[0]


def all_shards(repo: str, names: Collection[str], name: str) -> list[str]:
    """The files of the model that `name` is part of, first to last."""
    shards = [name]
    if match := _SHARD.fullmatch(name):
        stem, _, count, suffix = match.groups()
        shards = [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or shards
    if absent := next((shard for shard in shards if shard not in names), None):
        raise CheckpointError(
            f"{repo} has no file {absent}. It has {listed(gguf_models(names)) or 'no GGUF model'}."
        )
    return shards
