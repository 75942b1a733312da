"""What an output was made with. A job goes on only with the same, and only one run at a time."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from sennit import __version__, machine
from sennit.checkpoint import Checkpoint, hub
from sennit.checkpoint.export import is_export
from sennit.errors import InvalidArgumentError
from sennit.llm import LLM

FORMAT_VERSION = 1
# These change how fast a result comes, and none of its bits.
_FREE_OPTIONS = (
    "threads",
    "cache_memory",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_prefix_caching",
    "max_step_seconds",
    "speculation",
)
_EXPORT_FILES = ("*.onnx*", "*.data")
_DIGESTS = {"model": "another model", "input": "another input"}


@dataclass(frozen=True)
class Manifest:
    model_name: str  # as the first run spelled it, since results record it
    settings: dict[str, Any]

    def check(self, settings: Mapping[str, Any], subject: str, advice: str) -> None:
        """Refuse `settings` unless they are the manifest's."""
        now = json.loads(json.dumps(settings))
        for key, before in (dict.fromkeys(now) | json.loads(json.dumps(self.settings))).items():
            if before != now.get(key):
                found = _DIGESTS.get(key) or f"{key} {_show(before)}, not {_show(now.get(key))}"
                raise InvalidArgumentError(f"{subject} was begun with {found}; {advice}")


def engine_settings(llm: LLM, model: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """What the bits that an engine computes depend on."""
    chosen = {name: value for name, value in options.items() if name not in _FREE_OPTIONS}
    return {
        "sennit": __version__,
        "model": _model_digest(Checkpoint.open(model).folder),
        **chosen,
        "dtype": llm.dtype,
        "isa": machine.isa(),
    }


class ManifestFile:
    """The manifest's file is also the job's lock, which the system frees however the process ends."""

    def __init__(self, file: BinaryIO, output: Path) -> None:
        self._file, self._output = file, output

    @classmethod
    @contextlib.contextmanager
    def hold(cls, path: Path, output: Path) -> Iterator["ManifestFile"]:
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_held = os.fstat(file.fileno()).st_nlink > 0  # else the run before has just removed it
            except BlockingIOError:
                is_held = False
            if not is_held:
                raise InvalidArgumentError(
                    f"another run is writing to {output}; wait for it to end, or choose another --out"
                )
            try:
                yield cls(file, output)
            finally:
                if not os.fstat(file.fileno()).st_size:
                    path.unlink(missing_ok=True)

    def read(self) -> Manifest:
        self._file.seek(0)
        try:
            stored = json.load(self._file)
            version = stored.pop("version")
            manifest = (
                Manifest(stored["model_name"], dict(stored["settings"]))
                if version == FORMAT_VERSION
                else None
            )
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InvalidArgumentError(
                f"{self._output} is not empty, and has no readable manifest ({self._file.name}) to say how it "
                "was made; move it away, or choose another --out"
            ) from None
        if manifest is None:
            raise InvalidArgumentError(
                f"{self._file.name} has format version {version}; expected {FORMAT_VERSION}. "
                "Resume with the Sennit that began the job, or choose another --out"
            )
        return manifest

    def write(self, manifest: Manifest) -> None:
        """Only while the output is empty, so a write that is cut short harms nothing."""
        self._file.truncate(0)
        self._file.write(
            json.dumps({"version": FORMAT_VERSION, **asdict(manifest)}, indent=2).encode() + b"\n"
        )
        self._file.flush()
        os.fsync(self._file.fileno())


def _model_digest(folder: Path) -> str:
    """Of the files' contents, so that a model may move, and one that was trained further is another."""
    digest, names = hashlib.sha256(), hub.model_files(folder)
    if is_export(folder):
        found = {path for pattern in _EXPORT_FILES for path in folder.rglob(pattern)}
        names = sorted({*names, *(path.relative_to(folder).as_posix() for path in found if path.is_file())})
    for name in names:
        target = (folder / name).resolve()
        if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
            content = target.name  # the hub's cache names a large file by its SHA-256
        else:
            with target.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        digest.update(f"{name} {content}\n".encode())
    return digest.hexdigest()


def _show(value: Any) -> str:
    return "unset" if value is None else json.dumps(value)
