"""Which of the GGUF files in a folder or a repository is the model."""

import re
from collections.abc import Collection

from sennit.checkpoint.export import EXPORT_FILE
from sennit.checkpoint.quantized import MANIFEST_FILE
from sennit.checkpoint.weights import INDEX_FILE, SINGLE_FILE

_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_COMPANIONS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")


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
