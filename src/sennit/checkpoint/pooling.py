"""What sentence-transformers' files say about turning a model's rows into a vector or a score."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from sennit.checkpoint.config import MAX_INTEGER, Config
from sennit.checkpoint.files import is_inside, read_json, read_json_list
from sennit.errors import CheckpointError

_MODULES_FILE = "modules.json"
_FILES = re.compile(
    r"modules\.json|sentence_bert_config\.json|config_sentence_transformers\.json|"
    r"\d+_(Pooling|LogitScore)/config\.json"
)
_SECTION = "sennit_pooling"
_MODES = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
# Older files have a flag for each mode.
_FLAG_SPELLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """A reader puts it into the config, whatever kind of file it came from."""

    mode: str | None = None  # which rows make the vector: "first", "last", "mean" or "max"
    normalize: bool = False
    width: int | None = None  # that the finished vector is cut to
    max_length: int | None = None  # that the model was trained for
    lowercase: bool = False
    prompt: str = ""  # goes before every text, or is a reranker's instruction
    activation: str | None = None  # of a score: the name of a PyTorch module
    answers: list[int | None] | None = None  # the tokens whose logits a language model's score compares
    yes_minus_no: list[float] | None = None  # those tokens' rows of the head, from a file that has no others
    problem: str | None = None  # why there can be no vectors or scores, though the model may still generate

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(**config.section(_SECTION).raw)

    def as_settings(self) -> dict[str, Any]:
        return {_SECTION: asdict(self)}


def pooling_files(names: Iterable[str]) -> list[str]:
    return sorted(filter(_FILES.fullmatch, names))


def with_pooling(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The content of config.json, and what the folder's other files add to it."""
    config = {key: value for key, value in config.items() if key != _SECTION}
    try:
        pooling = _read(folder) if (folder / _MODULES_FILE).exists() else None
    except CheckpointError as error:
        pooling = Pooling(problem=str(error))
    return config if pooling is None else config | pooling.as_settings()


def _read(folder: Path) -> Pooling:
    def settings(name: str) -> Config:
        return Config(read_json(folder / name, optional=True), prefix=f"{name}: ")

    model, transformer = settings("config_sentence_transformers.json"), settings("sentence_bert_config.json")
    prompt_name = model.text("default_prompt_name", default=None)
    prompt = "" if prompt_name is None else model.section("prompts").text(prompt_name)
    # Where a tokenizer has no limit, transformers writes 1e30.
    length = transformer.integer("max_seq_length", default=None) or int(
        min(settings("tokenizer_config.json").positive("model_max_length", default=MAX_INTEGER), MAX_INTEGER)
    )
    found: dict[str, Any] = {}
    for kind, path in _modules(folder):
        if kind == "Pooling" and not found:
            found["mode"] = _mode(Config(read_json(path)), has_prompt=bool(prompt))
        elif kind == "Normalize" and "mode" in found:
            found["normalize"] = True
        elif kind == "LogitScore" and not found:
            tokens = Config(read_json(path))
            found["answers"] = [
                tokens.integer(f"{answer}_token_id", default=None, minimum=0) for answer in ("true", "false")
            ]
        elif kind != "Transformer":
            raise CheckpointError(
                f"{_MODULES_FILE} has the module {kind!r:.60}; Sennit supports a Transformer, then Pooling "
                "and maybe Normalize. Use another model."
            )
    return Pooling(
        **found,
        width=model.integer("truncate_dim", default=None),
        max_length=length,
        lowercase=transformer.flag("do_lower_case", default=False),
        prompt=prompt,
        activation=model.text("activation_fn", default=None),
    )


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """Each one's class and settings file."""
    modules = []
    for module in read_json_list(folder / _MODULES_FILE):
        match module:
            case {"type": str(kind), "path": str(path)} if is_inside(path):
                name = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
                modules.append((name, folder / path / "config.json"))
            case _:
                raise CheckpointError(
                    f"{_MODULES_FILE} lists {module!r:.60}; expected a type, and a path in the model's folder."
                )
    return modules


def _mode(settings: Config, *, has_prompt: bool) -> str:
    flagged = [
        key.removeprefix("pooling_mode_")
        for key in settings.raw
        if key.startswith("pooling_mode_") and settings.flag(key, default=False)
    ]
    modes = (
        settings.raw.get("pooling_mode") or [_FLAG_SPELLINGS.get(name, name) for name in flagged] or "mean"
    )
    mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    if not isinstance(mode, str) or mode not in _MODES:
        raise CheckpointError(
            f"The pooling mode is {mode!r:.60}; Sennit supports one of {', '.join(_MODES)}."
        )
    if has_prompt and not settings.flag("include_prompt", default=True):
        raise CheckpointError(
            "include_prompt is false, but Sennit pools a prompt's rows too. Use another model."
        )
    return _MODES[mode]
