"""What an output was made with. A job goes on only with the same settings, and only one run at a time."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from sennit import machine
from sennit.checkpoint import Checkpoint
from sennit.checkpoint.adapter import adapter_files
from sennit.engine.engine import Engine
from sennit.errors import InvalidArgumentError, SennitError
from sennit.fingerprint import build_fingerprint
from sennit.options import EngineOptions
from sennit.version import __version__

FORMAT_VERSION = 1
# The settings that name the build. A job may go on under another, which its manifest then records.
_BUILD_KEYS = ("sennit", "fingerprint")
_DIGESTS = {"model": "another model", "adapter": "another adapter", "input": "another input"}


@dataclass(frozen=True)
class Manifest:
    model_name: str  # as the first run spelled it, since results record it
    settings: dict[str, Any]  # of the first run
    # Each later build, with the first row that it had to compute, and all of them as [first, last] runs.
    later_builds: tuple[dict[str, Any], ...] = ()

    def is_current(self, settings: Mapping[str, Any]) -> bool:
        """Whether the latest rows are of the build in `settings`. The first release recorded no fingerprint."""
        latest = self.later_builds[-1] if self.later_builds else self.settings
        return bool(latest.get("fingerprint") == settings["fingerprint"])

    def without_idle_build(self, missing_rows: list[list[int]]) -> "Manifest":
        """Forgets the latest build if it was stopped before its first row."""
        if self.later_builds and self.later_builds[-1].get("rows") == missing_rows:
            return replace(self, later_builds=self.later_builds[:-1])
        return self

    def continued(self, settings: Mapping[str, Any], new_rows: list[list[int]]) -> "Manifest":
        build = {key: settings[key] for key in _BUILD_KEYS} | {"first_row": new_rows[0][0], "rows": new_rows}
        return replace(self, later_builds=(*self.later_builds, build))

    def check(self, settings: Mapping[str, Any], subject: str, advice: str) -> None:
        """Refuse `settings` unless they are the manifest's, apart from the build."""
        now = json.loads(json.dumps(settings))
        stored = dict.fromkeys(now) | json.loads(json.dumps(self.settings))
        # A flag that chooses other columns changes the input's digest too, and is the cause to name.
        for key, before in sorted(stored.items(), key=lambda item: item[0] == "input"):
            if before != now.get(key) and key not in _BUILD_KEYS:
                found = _DIGESTS.get(key) or f"{key} {_show(before)}, not {_show(now.get(key))}"
                raise InvalidArgumentError(f"{subject} was begun with {found}; {advice}")


def engine_settings(engine: Engine, model: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """What the bits that an engine computes depend on."""
    about = EngineOptions.about()
    chosen = {name: value for name, value in options.items() if about[name].decides_bits}
    if options.get("chat_template") is not None:  # its text counts, wherever the file lies
        source = engine.intake.need_tokenizer("chat_template").chat_template or ""
        chosen["chat_template"] = hashlib.sha256(source.encode()).hexdigest()
    if adapter := EngineOptions.parse(**options).adapter:
        chosen["adapter"] = _files_digest(adapter_files(Path(adapter)), Path(adapter))
    checkpoint = Checkpoint.open(model, revision=options.get("revision"))
    return {
        "sennit": __version__,
        "fingerprint": build_fingerprint(),
        "model": _files_digest(checkpoint.files(), checkpoint.folder),
        **chosen,
        "dtype": engine.dtype,
        "isa": machine.isa(),
    }


class ManifestFile:
    """The manifest's file is also the job's lock, which the system frees however the process ends."""

    def __init__(self, file: BinaryIO, path: Path, output: Path, files: contextlib.ExitStack) -> None:
        self._file, self._path, self._output, self._files = file, path, output, files

    @classmethod
    @contextlib.contextmanager
    def hold(cls, path: Path, output: Path) -> Iterator["ManifestFile"]:
        with contextlib.ExitStack() as files:
            file = files.enter_context(path.open("a+b"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Without a link, another run has just removed or replaced it.
                is_held = os.fstat(file.fileno()).st_nlink > 0
            except BlockingIOError:
                is_held = False
            if not is_held:
                raise InvalidArgumentError(
                    f"another run is writing to {output}; wait for it to end, or choose another --out"
                )
            try:
                yield cls(file, path, output, files)
            finally:
                status = os.fstat(file.fileno())
                if status.st_nlink and not status.st_size:
                    path.unlink(missing_ok=True)

    def read(self) -> Manifest:
        self._file.seek(0)
        try:
            stored = json.load(self._file)
            version = stored.pop("version")
            manifest = (
                Manifest(
                    stored["model_name"],
                    dict(stored["settings"]),
                    tuple(map(dict, stored.get("later_builds", ()))),
                )
                if version == FORMAT_VERSION
                else None
            )
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InvalidArgumentError(
                f"{self._output} is not empty, and has no readable manifest ({self._path}) to say how it "
                "was made; move it away, or choose another --out"
            ) from None
        if manifest is None:
            raise InvalidArgumentError(
                f"{self._path} has format version {version}; expected {FORMAT_VERSION}. "
                "Resume with the Sennit that began the job, or choose another --out"
            )
        return manifest

    def write(self, manifest: Manifest) -> None:
        """Replaces the file whole. The new one is locked before it takes the name, so the job stays held."""
        partial = self._path.with_suffix(".new")
        try:
            partial.write_text(json.dumps({"version": FORMAT_VERSION, **asdict(manifest)}, indent=2) + "\n")
            file = self._files.enter_context(partial.open("r+b"))
            shutil.copymode(self._path, partial)
            fcntl.flock(file, fcntl.LOCK_EX)
            os.fsync(file.fileno())
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)
        self._file = file

    def confirm(self, manifest: Manifest) -> None:
        """The file must still say what the rows were made with. One that was removed is written again."""
        if not self._path.exists():
            self._path.touch()
            self.write(manifest)
        self._file = self._files.enter_context(self._path.open("rb"))
        with contextlib.suppress(InvalidArgumentError):
            if json.dumps(asdict(self.read())) == json.dumps(asdict(manifest)):
                return
        raise SennitError(
            f"{self._path} was changed while the job ran, so another job may have written to {self._output}; "
            "restore it, or choose another --out"
        )


def _files_digest(paths: list[Path], folder: Path) -> str:
    """Of the files' contents, so that a model may move, and one that was trained further is another."""
    digest = hashlib.sha256()
    for path in paths:
        target = path.resolve()
        with target.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"  # such a file loads under any name
        name = "gguf" if is_gguf else path.relative_to(folder).as_posix()
        if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
            content = target.name  # the hub's cache names a large file by its SHA-256
        else:
            with target.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        digest.update(f"{name} {content}\n".encode())
    return digest.hexdigest()


def _show(value: Any) -> str:
    return "unset" if value is None else f"{json.dumps(value):.200}"
