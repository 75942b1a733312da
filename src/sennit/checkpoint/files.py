"""Text and JSON files, however an editor saved them."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from sennit.errors import CheckpointError


def one_line(error: BaseException) -> str:
    """Another library's message, fit to be quoted in ours."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def is_inside(name: str) -> bool:
    """Whether a path that a model's file names stays in its folder.

    Judged by spelling and not by target, since every file in the hub's cache is a link out of its folder.
    """
    relative = PurePosixPath(name)
    return not (relative.is_absolute() or ".." in relative.parts or "\\" in name or "\0" in name)


def read_text(path: str | os.PathLike[str]) -> str:
    """Read UTF-8, UTF-16 or UTF-32 text, without its byte order mark and with LF line ends."""
    try:
        data = Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise CheckpointError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise CheckpointError(
            f"{path} is not UTF-8 or UTF-16 text (at byte {error.start}). Save it as UTF-8."
        ) from error
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Read a JSON object. An optional file that is absent reads as an empty one."""
    if optional and not path.exists():
        return {}
    if not isinstance(content := _parse_json(path), dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__}; expected a JSON object.")
    return content


def read_json_list(path: Path) -> list[Any]:
    if not isinstance(content := _parse_json(path), list):
        raise CheckpointError(f"{path} holds a {type(content).__name__}; expected a JSON list.")
    return content


def _parse_json(path: Path) -> Any:
    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if result.setdefault(key, value) is not value and result[key] != value:
                raise ValueError(f"the key {key!r} has two different values")
        return result

    text = read_text(path)
    try:
        return json.loads(text, object_pairs_hook=build)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is not valid JSON: {one_line(error)}. Correct it or download it again."
        ) from error


def files_identity(paths: Iterable[Path]) -> str:
    """Names the files as they are now, without reading them. A copy has another name, and so has an edit."""
    digest = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        status = path.stat()
        digest.update(f"{path.name!a} {status.st_ino} {status.st_size} {status.st_ctime_ns}\n".encode())
    return digest.hexdigest()


def cache_folder() -> Path:
    """Where Sennit keeps what it can make again."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("SENNIT_CACHE") or f"{home}/sennit")))
