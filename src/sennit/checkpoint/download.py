"""Asks the hub's client for just the files that loading reads."""

import glob
import posixpath
import re
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qs, urlsplit

import huggingface_hub as client
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from sennit.checkpoint.export import EXPORT_FILE, lists_export
from sennit.checkpoint.files import is_inside, one_line
from sennit.checkpoint.folders import SafetensorsReader, open_folder
from sennit.checkpoint.headers import copy_header
from sennit.checkpoint.hub import is_address
from sennit.checkpoint.listing import (
    CONFIG_FILE,
    QUANTIZATION_FILES,
    present_files,
    small_files,
    weight_files,
)
from sennit.checkpoint.pooling import pooling_files
from sennit.checkpoint.quantized import MANIFEST_FILE
from sennit.checkpoint.variants import all_shards, choose_gguf, has_only_gguf
from sennit.checkpoint.weights import INDEX_FILE, SINGLE_FILE, refuse_other_formats
from sennit.errors import CheckpointError, InvalidArgumentError

# A cache that has no list of the repository's files is complete if it has these, or knows that they don't exist.
_USUAL_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
# An image processor's, which transformers leaves out when it downloads a model and its tokenizer.
_DISPENSABLE = "chat_template.json"
_FILE_SUFFIXES = (".gguf", ".json", ".safetensors", ".onnx", ".md")


@dataclass(frozen=True)
class Address:
    """A model's place on the hub."""

    repo: str
    revision: str | None = None
    tag: str | None = None  # chooses among GGUF files
    folder: str = ""
    gguf: str | None = None  # a file in that folder

    @classmethod
    def parse(cls, name: str, revision: str | None) -> Self:
        tagged = re.fullmatch(r"(.+):([\w.-]+)", name)
        place, tag = tagged.groups() if tagged else (name, None)
        if not is_address(place):
            return cls(place, revision, tag)
        try:
            uri = client.parse_hf_uri(place, endpoint=constants.ENDPOINT)
        except ValueError as error:
            raise CheckpointError(
                f"{name} isn't the address of a model on the hub. Pass owner/name, or download it and pass its path."
            ) from error
        # The hub's page for a model shows a GGUF file without leaving the model's address.
        path = uri.path_in_repo or parse_qs(urlsplit(place).query).get("show_file_info", [""])[0]
        if uri.type != "model" or not is_inside(path):
            raise CheckpointError(
                f"{name} isn't the address of a model. Pass that of a model or a GGUF file."
            )
        if revision and uri.revision not in (None, "main", revision):
            raise InvalidArgumentError(
                f"revision is {revision!r}, but the address names {uri.revision!r}; leave one out", "revision"
            )
        folder, file = posixpath.split(path) if path.lower().endswith(_FILE_SUFFIXES) else (path, "")
        gguf = file if file.lower().endswith(".gguf") else None
        return cls(uri.id, revision or uri.revision, tag, folder.strip("/"), gguf)

    def within(self, names: Collection[str]) -> set[str]:
        """Those of a repository's files that lie in the folder, by their names there."""
        prefix = posixpath.join(self.folder, "")
        return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}

    def gguf_files(self, names: Collection[str]) -> list[str]:
        """The model's shards among the folder's files, or none if it is of another kind."""
        if not (self.gguf or self.tag or has_only_gguf(names)):
            return []
        return all_shards(self.repo, names, self.gguf or choose_gguf(self.repo, names, self.tag))


@dataclass(frozen=True)
class Copy:
    """A model in the hub's cache."""

    snapshot: Path  # the repository at one commit
    path: Path  # the model's folder, or its first GGUF file
    files: list[str]  # in the snapshot
    is_whole: bool


class _MissingFilesError(Exception):
    pass


def obtain(address: Address, *, config_only: bool, scratch: Path | None) -> Copy:
    """Uses the network only if the cache lacks something. A model stays at the commit that the cache has."""
    snapshot, names, lacking = None, None, ""
    gather = partial(_gather, config_only=config_only, needs_headers=scratch is not None)
    try:
        if snapshot := _cached_snapshot(address):
            names = _cached_listing(address, snapshot)
        if snapshot and names is not None:
            try:
                return gather(address, names, partial(_require, snapshot))
            except _MissingFilesError:
                address = replace(address, revision=snapshot.name)
            except CheckpointError:
                pass  # a later commit may have what this one doesn't
        elif snapshot and (snapshot / CONFIG_FILE).is_file():
            address = replace(address, revision=snapshot.name)
        listing = client.list_repo_files(address.repo, revision=address.revision)
        if scratch is None or lists_export(address.within(listing)):
            return gather(address, listing, _Downloader(address))
        return replace(gather(address, listing, partial(_sketch, address, scratch)), is_whole=False)
    except CheckpointError:
        raise
    except Exception as error:  # the client passes on its HTTP library's, which share no base with its own
        if snapshot is not None:
            known = present_files(snapshot) | ((names or set()) - {_DISPENSABLE})
            try:
                copy = gather(address, known, partial(_require, snapshot))
                return replace(copy, is_whole=False)
            except _MissingFilesError as missing:
                lacking = f" ({missing})"
            except CheckpointError:
                if names is not None:
                    raise
        raise _explain(address, error, lacking) from error


def _explain(address: Address, error: Exception, lacking: str = "") -> CheckpointError:
    """One line for any failure of the client."""
    repo = address.repo
    if isinstance(error, errors.GatedRepoError):
        advice = "is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
    elif isinstance(error, errors.RevisionNotFoundError):
        advice = f"has no revision {address.revision!r}. Name one of its branches, tags or commits."
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        advice = (
            "is neither a folder nor a model on the hub. "
            "Check the name, and set HF_TOKEN if the model is private."
        )
    else:
        advice = (
            f"is neither a folder nor complete in the cache{lacking}, and downloading it failed "
            f"({one_line(error)}). Check the name and the connection."
        )
    return CheckpointError(f"{repo} {advice}")


def _gather(
    address: Address,
    listing: Collection[str],
    get: Callable[[list[str]], Path],
    *,
    config_only: bool,
    needs_headers: bool,
) -> Copy:
    """Get a model's files in the order in which they name each other. `get` returns the snapshot."""
    names, files = address.within(listing), []

    def take(wanted: list[str]) -> Path:
        paths = [posixpath.join(address.folder, name) for name in wanted]
        files.extend(paths)
        return get(paths)

    if shards := address.gguf_files(names):
        snapshot = take(shards)
        return Copy(snapshot, snapshot / files[0], files, is_whole=True)
    if not (is_export := lists_export(names)):
        _check_listing(address, names, config_only)
    snapshot = take([EXPORT_FILE if is_export else CONFIG_FILE])
    folder = snapshot / address.folder
    if not is_export:
        take([name for name in QUANTIZATION_FILES if name in names] + pooling_files(names))
        reader = open_folder(
            address.repo, folder, config_only=True
        )  # refuses a model before its weights come
        if config_only and not (needs_headers and isinstance(reader, SafetensorsReader) and reader.method):
            return Copy(snapshot, folder, files, is_whole=False)
    take([name for name in small_files(names) if is_export or not config_only or name == INDEX_FILE])
    if not (weights := weight_files(folder, names)):
        raise CheckpointError(f"{address.repo} has neither {SINGLE_FILE} nor {INDEX_FILE}.")
    take(weights)
    return Copy(snapshot, folder, files, is_whole=is_export or not config_only)


def _check_listing(address: Address, names: Collection[str], config_only: bool) -> None:
    repo = posixpath.join(address.repo, address.folder).rstrip("/")
    exports = sorted(posixpath.dirname(name) for name in names if name.endswith(f"/{EXPORT_FILE}"))
    if exports and not {SINGLE_FILE, INDEX_FILE, MANIFEST_FILE} & set(names):
        choice = posixpath.join(address.folder, next((name for name in exports if "cpu" in name), exports[0]))
        raise CheckpointError(
            f"{repo} has its ONNX exports in folders; pass one for the CPU, such as hf://{address.repo}/{choice}"
        )
    if not config_only or CONFIG_FILE not in names:
        refuse_other_formats(repo, names)
    if CONFIG_FILE not in names:
        raise CheckpointError(
            f"{repo} has no {CONFIG_FILE}; expected GGUF, or a model in transformers' format."
        )


def _require(snapshot: Path, files: list[str]) -> Path:
    if missing := [file for file in files if not (snapshot / file).is_file()]:
        raise _MissingFilesError(
            f"it lacks {missing[0]}" + f" and {len(missing) - 1} more" * (len(missing) > 1)
        )
    return snapshot


class _Downloader:
    """Every file comes from the commit that the first did."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._snapshot: Path | None = None

    def __call__(self, files: list[str]) -> Path:
        snapshot = self._snapshot
        if snapshot is None or not all((snapshot / file).is_file() for file in files):
            revision = snapshot.name if snapshot else self._address.revision
            patterns = [glob.escape(file) for file in files]
            snapshot = _download(self._address.repo, revision, patterns)
        self._snapshot = snapshot
        return _require(snapshot, files)


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    """The client leaves its bars open, and they would be drawn over the output. These are erased at the end."""
    with ExitStack() as bars:

        class Bar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"leave": False})  # type: ignore[no-untyped-call]
                bars.callback(self.close)

        return Path(
            client.snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=Bar)
        )


def _sketch(address: Address, scratch: Path, files: list[str]) -> Path:
    for file in files:
        if (target := scratch / file).exists():
            continue
        if not is_inside(file):
            raise CheckpointError(f"{address.repo} has a file named {file!r}; expected a path inside it.")
        target.parent.mkdir(parents=True, exist_ok=True)
        if file.endswith(".json"):
            target.symlink_to(client.hf_hub_download(address.repo, file, revision=address.revision))
        else:
            copy_header(client.hf_hub_url(address.repo, file, revision=address.revision), target)
    return scratch


def _cached_snapshot(address: Address) -> Path | None:
    try:
        return Path(
            client.snapshot_download(
                address.repo, revision=address.revision, allow_patterns=[], local_files_only=True
            )
        )
    except errors.LocalEntryNotFoundError:
        return None


def _cached_listing(address: Address, snapshot: Path) -> set[str] | None:
    """The repository's files, as far as they can be known with no network."""
    try:
        return {file.path for file in client.get_cached_repo_tree(address.repo, revision=snapshot.name)}
    except errors.CachedRepoTreeNotFoundError:
        names = present_files(snapshot)
        if address.gguf:
            return names if posixpath.join(address.folder, address.gguf) in names else None
        is_known = partial(client.try_to_load_from_cache, address.repo, revision=snapshot.name)
        has_weights = bool({SINGLE_FILE, INDEX_FILE, MANIFEST_FILE, EXPORT_FILE} & names)
        return names if has_weights and all(map(is_known, _USUAL_FILES)) else None
