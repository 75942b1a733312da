"""Reading a folder's tokenizer files into the tokenizer that transformers would build from them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from sennit.checkpoint import read_json, read_text
from sennit.checkpoint.files import one_line
from sennit.errors import CheckpointError
from sennit.text.scored import mark_spaces
from sennit.text.sentencepiece import MODEL_FILE, from_sentencepiece
from sennit.text.splitting import QWEN2_WORDS, QWEN35_WORDS, byte_level_splitter
from sennit.text.tiktoken import RANKS_FILE, from_ranks, reserved_tokens

_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END_OF_TEXT = "<|endoftext|>"
_CONVERT = "Convert it with transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
_QWEN_WORDS = {"Qwen2Tokenizer": QWEN2_WORDS, "Qwen3_5Tokenizer": QWEN35_WORDS}
# A model type's class. The types that aren't listed have the plain one, which takes tokenizer.json as it is.
_TYPE_CLASSES = {
    **dict.fromkeys(("gpt2", "phi"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
}
# The types whose class is used whatever the files name.
_OVERRIDING_TYPES = (
    *("granite", "granitemoehybrid", "kimi_linear", "ministral", "mistral", "phi3"),
    *("glm4_moe", "glm4_moe_lite", "granitemoe", "ministral3", "mistral3", "mixtral", "olmo3"),
    *("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"),
)
# The special tokens that a tokenizer class has when its files don't name them.
_CLASS_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
    **{kind: dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT) for kind in _QWEN_WORDS},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}

# A tokenizer, its special tokens by role and its chat templates by name.
TokenizerParts = tuple[tokenizers.Tokenizer, dict[str, str], dict[str, str]]


def load_tokenizer(folder: Path) -> TokenizerParts | None:
    """None if the folder has no tokenizer."""
    has_json = (folder / "tokenizer.json").exists()
    has_merges = (folder / "vocab.json").exists() and (folder / "merges.txt").exists()
    has_ranks = (folder / RANKS_FILE).exists()
    if not (has_json or has_merges or has_ranks or (folder / MODEL_FILE).exists()):
        for name in ("tekken.json", "vocab.json", "merges.txt", "vocab.txt", "sentencepiece.bpe.model"):
            if (folder / name).exists():
                raise CheckpointError(f"{folder} has {name} but no tokenizer.json. {_CONVERT}")
        return None
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in settings:  # the older layout, where this second file has the last word
        settings |= read_json(folder / "special_tokens_map.json", optional=True)
    try:
        kind = _tokenizer_class(folder, settings)
        if has_json:
            backend = _from_json(folder, kind, settings)
        elif has_merges:
            backend = _from_merges(folder, kind, settings)
        elif has_ranks:
            backend = from_ranks(folder, kind)
            settings["added_tokens_decoder"] = reserved_tokens(folder, backend.get_vocab_size(), settings)
        else:
            scheme = _llama_scheme(settings) if kind == "LlamaTokenizer" else None
            backend, roles = from_sentencepiece(folder / MODEL_FILE, scheme)
            settings = roles | settings
        named = _add_tokens(backend, folder, kind, settings)
        if not has_json:  # tokenizer.json has a post-processor of its own, which overrides these settings
            add_bos_and_eos(backend, named, settings)
        templates = _read_templates(folder, settings)
    except CheckpointError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise CheckpointError(
            f"The tokenizer files in {folder} are malformed ({one_line(error)}). Download them again."
        ) from error
    backend.no_truncation()
    backend.no_padding()
    return backend, named, templates


def _tokenizer_class(folder: Path, settings: Mapping[str, Any]) -> str:
    """The class that transformers picks, by the files' word and by the model's type. Empty for its plain one."""
    config = read_json(folder / "config.json", optional=True)
    model_type = str(config.get("model_type"))
    named = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
    if not named:
        return _TYPE_CLASSES.get(model_type, "")
    if "auto_map" not in settings and model_type in _OVERRIDING_TYPES:
        return _TYPE_CLASSES.get(model_type, "")
    return named


def _llama_scheme(settings: Mapping[str, Any]) -> str:
    """Old files put a space after every special token. transformers does so only if `legacy` is set."""
    if settings.get("add_prefix_space") is False:
        return "never"
    return "always" if settings.get("legacy") else "first"


def _split_like_qwen(backend: tokenizers.Tokenizer, kind: str, settings: Mapping[str, Any]) -> None:
    add_space = bool(settings.get("add_prefix_space"))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = byte_level_splitter(_QWEN_WORDS[kind], add_prefix_space=add_space)


def _from_json(folder: Path, kind: str, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    if kind == "LlamaTokenizer" and getattr(backend.model, "byte_fallback", False):
        mark_spaces(backend, _llama_scheme(settings))
    elif kind in _QWEN_WORDS and isinstance(backend.decoder, decoders.ByteLevel):
        _split_like_qwen(backend, kind, settings)
    elif kind == "GPT2Tokenizer" and backend.pre_tokenizer is not None:
        # SmolLM2's file splits off digits first. transformers leaves that step out, which changes how
        # white space before a digit is grouped.
        splitters = json.loads(backend.pre_tokenizer.__getstate__()).get("pretokenizers", [])
        if [step["type"] for step in splitters] == ["Digits", "ByteLevel"]:
            add_space = bool(settings.get("add_prefix_space"))
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_space)
    return backend


def _from_merges(folder: Path, kind: str, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    if kind not in ("", "GPT2Tokenizer", *_QWEN_WORDS):
        raise CheckpointError(f"{folder} has no tokenizer.json, which a {kind} needs. {_CONVERT}")
    lines = read_text(folder / "merges.txt").split("\n")
    pairs = (line.split() for line in lines if line.strip() and not line.startswith("#version"))
    merges = [(left, right) for left, right in pairs]
    backend = tokenizers.Tokenizer(models.BPE(read_json(folder / "vocab.json"), merges))
    backend.decoder = decoders.ByteLevel()
    if kind in _QWEN_WORDS:
        _split_like_qwen(backend, kind, settings)
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(
            add_prefix_space=bool(settings.get("add_prefix_space"))
        )
    return backend


def _add_tokens(
    backend: tokenizers.Tokenizer, folder: Path, kind: str, settings: Mapping[str, Any]
) -> dict[str, str]:
    """Add to `backend` the tokens that only the side files list, and return the special ones by role."""
    defaults = _CLASS_TOKENS.get(kind, {})
    roles: dict[str, Any] = {k: v for k, v in defaults.items() if backend.token_to_id(v) is not None}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    roles |= {**settings, **extra} if isinstance(extra, dict) else settings
    named = {
        role: _added_token(value, special=True)
        for role, value in roles.items()
        if role.endswith("_token") and value and isinstance(value, str | dict)
    }
    special = [*named.values(), *(_added_token(v, special=True) for v in extra if isinstance(extra, list))]
    listed = settings.get("added_tokens_decoder") or {
        index: text for text, index in read_json(folder / "added_tokens.json", optional=True).items()
    }
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    missing = [_added_token(listed[index]) for index in sorted(listed, key=int)] + special
    special_texts = {token.content for token in special}
    new: dict[str, AddedToken] = {}
    for token in missing:
        if token.content not in added:
            token.special = token.special or token.content in special_texts
            new.setdefault(token.content, token)
    if new:
        backend.add_tokens(list(new.values()))
    return {role: token.content for role, token in named.items()}


def _added_token(value: str | Mapping[str, Any], **overrides: bool) -> AddedToken:
    fields = {"content": value} if isinstance(value, str) else value
    options = {option: fields[option] for option in _TOKEN_OPTIONS if option in fields}
    return AddedToken(fields["content"], **(options | overrides))


def add_bos_and_eos(
    backend: tokenizers.Tokenizer, named: Mapping[str, str], settings: Mapping[str, Any]
) -> None:
    before, after = (
        [named[role]] if settings.get(f"add_{role}") and role in named else []
        for role in ("bos_token", "eos_token")
    )
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(token, backend.token_to_id(token)) for token in {*before, *after}],
    )


def _read_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (main := folder / "chat_template.jinja").exists():
        files["default"] = main
    if files:
        return {name: read_text(path) for name, path in files.items()}
    stored = settings.get("chat_template") or (
        read_json(folder / "chat_template.json", optional=True).get("chat_template") or {}
    )
    if isinstance(stored, list):
        stored = {entry["name"]: entry["template"] for entry in stored}
    templates = stored if isinstance(stored, dict) else {"default": stored}
    if not all(isinstance(source, str) for source in templates.values()):
        raise TypeError("chat_template is neither a string nor a list of named templates")
    return templates
