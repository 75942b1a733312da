"""Models from the Hugging Face hub.

Importing the hub's client takes as long as loading a small model. So its answer is noted in Sennit's own cache
folder, and it is asked again only when a file has gone or another revision has arrived.
"""

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path

from sennit.checkpoint.files import cache_folder, read_json
from sennit.errors import CheckpointError

_NOTE_VERSION = 2
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HOME")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(:[\w.-]+)?", re.ASCII)
_ADDRESS = re.compile(r"(https?|hf)://|(www\.)?(hf|huggingface)\.co/", re.IGNORECASE)


def is_address(name: str) -> bool:
    return _ADDRESS.match(name) is not None


def is_on_hub(name: str) -> bool:
    """Whether a name that is no path could be the hub's. `models/a.gguf` is taken for a mistyped path."""
    return is_address(name) or (_HUB_ID.fullmatch(name) is not None and not name.lower().endswith(".gguf"))


def fetch(name: str, revision: str | None, *, config_only: bool, scratch: Path | None = None) -> Path:
    """The model's folder or GGUF file in the hub's cache, after downloading whatever it lacks.

    With `scratch`, quantized weights that it lacks aren't downloaded: the model is put there, with their headers.
    """
    note = _note_path(name, revision)
    if path := _recall(note):
        return path

    from sennit.checkpoint.download import Address, obtain

    copy = obtain(Address.parse(name, revision), config_only=config_only, scratch=scratch)
    if copy.is_whole:
        with contextlib.suppress(OSError):
            revisions = copy.snapshot.parent
            content = {
                "path": str(copy.path),
                "files": [str(copy.snapshot / file) for file in copy.files],
                "revisions": [str(revisions), revisions.stat().st_mtime_ns],
            }
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps(content))
    return copy.path


def _note_path(name: str, revision: str | None) -> Path:
    values = [os.environ.get(variable) for variable in _CACHE_VARIABLES]
    places = [value and os.path.abspath(os.path.expandvars(os.path.expanduser(value))) for value in values]
    key = json.dumps([_NOTE_VERSION, name, revision, places])
    return cache_folder() / "hub" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _recall(note: Path) -> Path | None:
    """A note that is absent, half written or out of date counts as none."""
    with contextlib.suppress(CheckpointError, OSError, ValueError, TypeError):
        match read_json(note):
            case {"path": str(path), "files": list(files), "revisions": [str(revisions), int(changed)]}:
                if os.stat(revisions).st_mtime_ns == changed and all(map(os.path.exists, [path, *files])):
                    return Path(path)
    return None
