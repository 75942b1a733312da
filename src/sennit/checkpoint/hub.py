"""Models from the Hugging Face hub. A complete copy in the cache is found without importing its client."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from sennit.checkpoint.export import EXPORT_FILE, graph_files, is_export, lists_export
from sennit.checkpoint.files import one_line, read_json, read_text
from sennit.checkpoint.quantized import MANIFEST_FILE, shard_names
from sennit.checkpoint.weights import INDEX_FILE, SINGLE_FILE, read_index, refuse_other_formats
from sennit.errors import CheckpointError

CONFIG_FILE = "config.json"
_SETTINGS = (
    CONFIG_FILE,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
# Forms of one vocabulary, best first.
_VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("tiktoken.model",), ("tokenizer.model",))


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII) is not None


def fetch(repo: str, *, config_only: bool) -> Path:
    """The cache's folder for `repo`, after downloading whatever it lacks. An ONNX export's graph is its config."""
    folder = _cached_snapshot(repo)
    if folder is not None and ((config_only and not is_export(folder)) or _is_complete(folder)):
        return folder

    from huggingface_hub import errors

    try:
        return _download(repo, folder.name if folder else None, config_only)
    except CheckpointError:
        raise
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{repo} is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # the client passes on its HTTP library's, which share no base with its own
        if folder is not None and _saved_listing(folder) is None and _has_weights(folder):
            return folder  # nothing is known to be missing, and the hub can't say
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            raise CheckpointError(
                f"{repo} is neither a folder nor a model on the hub. "
                "Check the name, and set HF_TOKEN if the model is private."
            ) from error
        raise CheckpointError(
            f"{repo} is neither a folder nor complete in the cache, and downloading it failed "
            f"({one_line(error)}). Check the name and the connection."
        ) from error


def model_files(folder: Path) -> list[str]:
    """The names of the files in `folder` that loading reads."""
    present = _present_files(folder)
    return _small_files(present) + _weight_files(folder, present)


def settings_files(folder: Path) -> list[str]:
    """Those of `model_files` that aren't weights or a list of them."""
    return _settings_files(_present_files(folder))


def _download(repo: str, revision: str | None, config_only: bool) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

    cache = _cache_folder()
    names = set(list_repo_files(repo, revision=revision))
    if not (exported := lists_export(names)):
        _check_listing(repo, names, config_only)
    config_file = EXPORT_FILE if exported else CONFIG_FILE
    folder = Path(hf_hub_download(repo, config_file, revision=revision, cache_dir=cache)).parent
    if exported or not config_only:
        # Weights come last: the index names them, and a copy that has them then has everything.
        snapshot_download(repo, revision=folder.name, cache_dir=cache, allow_patterns=_small_files(names))
        if weights := _weight_files(folder, names):
            snapshot_download(repo, revision=folder.name, cache_dir=cache, allow_patterns=weights)
    return folder


def _check_listing(repo: str, names: Collection[str], config_only: bool) -> None:
    exports = sorted(os.path.dirname(name) for name in names if name.endswith(f"/{EXPORT_FILE}"))
    if exports and not {SINGLE_FILE, INDEX_FILE, MANIFEST_FILE} & set(names):
        choice = next((name for name in exports if "cpu" in name), exports[0])
        raise CheckpointError(
            f"{repo} has its ONNX exports in folders; download one for the CPU and pass its folder: "
            f"hf download {repo} --include '{choice}/*' --local-dir ."
        )
    if not config_only or CONFIG_FILE not in names:
        refuse_other_formats(repo, names)
    if CONFIG_FILE not in names:
        raise CheckpointError(f"{repo} has no {CONFIG_FILE}; expected a model in transformers' format.")


def _settings_files(names: Collection[str]) -> list[str]:
    vocabulary = next((form for form in _VOCABULARIES if all(name in names for name in form)), ())
    return [name for name in (*_SETTINGS, *vocabulary) if name in names]


def _small_files(names: Collection[str]) -> list[str]:
    lists = () if SINGLE_FILE in names else (INDEX_FILE, MANIFEST_FILE)
    if lists_export(names):
        return [*_settings_files(names), EXPORT_FILE]
    return _settings_files(names) + [name for name in lists if name in names]


def _weight_files(folder: Path, names: Collection[str]) -> list[str]:
    if lists_export(names):
        return graph_files(folder, names)
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    if INDEX_FILE in names:
        return sorted(set(read_index(folder).values()))
    return shard_names(folder) if MANIFEST_FILE in names else []


def _present_files(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _has_weights(folder: Path) -> bool:
    present = _present_files(folder)
    weights = _weight_files(folder, present)
    return bool(weights) and present.issuperset(weights)


def _is_complete(folder: Path) -> bool:
    if not _has_weights(folder):
        return False
    present = _present_files(folder)
    if (names := _saved_listing(folder)) is not None:
        return present.issuperset(_small_files(names)) and present.issuperset(_weight_files(folder, names))
    # With no listing, ask for the usual files, bar those that the client has recorded as not on the hub.
    known = present | _present_files(folder.parents[1] / ".no_exist" / folder.name)
    return known.issuperset(("tokenizer.json", "tokenizer_config.json", "generation_config.json"))


def _saved_listing(folder: Path) -> Collection[str] | None:
    """The repository's file names, which recent clients keep beside a snapshot."""
    try:
        names = read_json(folder.parents[1] / "trees" / f"{folder.name}.json").get("files")
    except CheckpointError:
        return None
    return names if isinstance(names, dict) else None


def _cached_snapshot(repo: str) -> Path | None:
    root = _cache_folder() / f"models--{repo.replace('/', '--')}"
    if not os.path.isfile(reference := root / "refs" / "main"):
        return None
    folder = root / "snapshots" / read_text(reference).strip()
    return folder if (folder / CONFIG_FILE).is_file() or is_export(folder) else None


def _cache_folder() -> Path:
    variable = os.environ.get
    home = variable("HF_HOME") or os.path.join(variable("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(cache)))
