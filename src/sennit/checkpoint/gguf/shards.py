"""A model that is split over files named NAME-00001-of-00003.gguf. The first holds the keys."""

import re
from pathlib import Path

from sennit.checkpoint.gguf.header import Header, read_header
from sennit.errors import CheckpointError

_NUMBERED = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE | re.DOTALL)


def read_shards(path: Path) -> tuple[list[Path], Header]:
    """All files of the model that `path` is a part of, and their headers as one."""
    given = read_header(path)
    count = given.metadata.integer("split.count", 1, minimum=0)
    if count <= 1:  # a file that was merged again says 0
        return [path], given
    if not (match := _NUMBERED.fullmatch(path.name)):
        raise CheckpointError(
            f"{path} is one of {count} shards, but its name doesn't lead to the others. "
            f"Name them like model-00001-of-{count:05}.gguf."
        )
    paths: list[Path] = []
    headers = []
    for index in range(count):
        shard = path.with_name(f"{match[1]}-{index + 1:05}-of-{count:05}{match[2]}")
        if not shard.is_file():
            raise CheckpointError(f"The shard {shard} is missing. Put all {count} in one folder.")
        header = given if shard == path else read_header(shard)
        for key, expected in (("split.no", index), ("split.count", count)):
            if header.metadata.integer(key, minimum=0) != expected:
                raise header.metadata.refuse(key, f"{expected}, as the file's name says")
        paths.append(shard)
        headers.append(header)
    return paths, _joined(headers)


def _joined(headers: list[Header]) -> Header:
    joined = Header(headers[0].metadata, {})
    for header in headers:
        for name, tensor in header.tensors.items():
            if (first := joined.tensors.setdefault(name, tensor)) is not tensor:
                raise CheckpointError(
                    f"The tensor {name!r:.100} is in both {first.path} and {tensor.path}; expected one copy. "
                    "Download the shards again."
                )
    if joined.metadata.integer("split.tensors.count", minimum=0) != len(joined.tensors):
        raise joined.metadata.refuse("split.tensors.count", f"{len(joined.tensors)}, as the shards hold")
    return joined
