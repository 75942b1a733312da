"""Which of the files in a model's folder or repository loading reads."""

from collections.abc import Collection
from pathlib import Path

from sennit.checkpoint.export import EXPORT_FILE, graph_files, lists_export
from sennit.checkpoint.pooling import pooling_files
from sennit.checkpoint.quantized import MANIFEST_FILE, shard_names
from sennit.checkpoint.weights import INDEX_FILE, SINGLE_FILE, read_index

CONFIG_FILE = "config.json"
# Where ModelOpt, AutoGPTQ and AutoAWQ once wrote what is now the config's quantization_config.
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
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


def model_files(folder: Path) -> list[str]:
    """The names of the files in `folder` that loading reads."""
    present = present_files(folder)
    return small_files(present) + weight_files(folder, present)


def settings_files(folder: Path) -> list[str]:
    """Those of `model_files` that aren't weights or a list of them."""
    return _settings_files(present_files(folder))


def _settings_files(names: Collection[str]) -> list[str]:
    vocabulary = next((form for form in _VOCABULARIES if all(name in names for name in form)), ())
    return [name for name in (*_SETTINGS, *vocabulary) if name in names] + pooling_files(names)


def small_files(names: Collection[str]) -> list[str]:
    lists = () if SINGLE_FILE in names else (INDEX_FILE, MANIFEST_FILE)
    if lists_export(names):
        return [*_settings_files(names), EXPORT_FILE]
    return _settings_files(names) + [name for name in (*QUANTIZATION_FILES, *lists) if name in names]


def weight_files(folder: Path, names: Collection[str]) -> list[str]:
    if lists_export(names):
        return graph_files(folder, names)
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    if INDEX_FILE in names:
        return sorted(set(read_index(folder).values()))
    return shard_names(folder) if MANIFEST_FILE in names else []


def present_files(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
