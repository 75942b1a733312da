"""The tokenizer that a GGUF file's keys describe."""

from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import AddedToken, decoders, models, normalizers

from sennit.checkpoint.files import one_line
from sennit.checkpoint.gguf import Metadata
from sennit.checkpoint.gguf.generation import read_end_tokens, read_token_id
from sennit.errors import CheckpointError
from sennit.text import gguf_encoders
from sennit.text.loading import TokenizerParts, add_bos_and_eos
from sennit.text.scored import TokenType, mark_spaces, scored_merges
from sennit.text.splitting import SPLITTINGS, byte_level_splitter

_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# Phi-3's other added tokens swallow the white space after them, which a file doesn't record.
_PHI3_PLAIN_TOKENS = ("<unk>", "<s>", "<|endoftext|>")


def load_gguf_tokenizer(metadata: Metadata) -> TokenizerParts | None:
    keys = metadata.section("tokenizer.ggml")
    if (model := keys.text("model", "none")) in ("none", "no_vocab"):
        return None
    keys.require("model", "gpt2", "llama", "gemma4", "bert", "t5")
    if model not in ("bert", "t5"):
        for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
            keys.require(key, False)
    tokens, vocabulary = _read_tokens(keys)
    types = keys.numbers("token_type", len(tokens))
    types = np.full(len(tokens), TokenType.normal) if types is None else types
    if model == "bert":
        tokens = gguf_encoders.word_piece_tokens(tokens, types)
    ids = {name: read_token_id(keys, role) for role, name in _ROLES.items()}
    named = {name: tokens[token_id] for name, token_id in ids.items() if token_id is not None}
    try:
        if model in ("bert", "t5"):
            build = gguf_encoders.word_piece if model == "bert" else gguf_encoders.unigram
            backend, adds_bos = build(keys, tokens), True
        elif model == "gpt2":
            backend, adds_bos = _byte_level(keys, vocabulary)
        else:
            merges = _scored_merges(keys, tokens, types) if model == "llama" else _listed_merges(keys)
            backend, adds_bos = _with_marked_spaces(keys, vocabulary, merges, named.get("unk_token")), True
        architecture = metadata.text("general.architecture", "")
        is_phi3 = model == "llama" and architecture == "phi3"
        backend.add_tokens(_added_tokens(keys, tokens, types, is_phi3=is_phi3))
        settings = {
            "add_bos_token": keys.flag("add_bos_token", default=adds_bos),
            "add_eos_token": keys.flag("add_eos_token", default=False),
        }
        if model in ("bert", "t5") or architecture == "bert":
            gguf_encoders.add_frame(backend, keys, tokens)
        else:
            add_bos_and_eos(backend, named, settings)
    except CheckpointError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise CheckpointError(
            f"The tokenizer in {metadata.name} is malformed ({one_line(error)}). Convert the model again."
        ) from error
    return backend, named, _read_templates(metadata)


def _read_tokens(keys: Metadata) -> tuple[list[str], dict[str, int]]:
    """An empty or repeated token gets a name of its own, so that every id has one."""
    tokens = keys.strings("tokens").decode()
    vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(vocabulary) < len(tokens) or "" in vocabulary:
        vocabulary.clear()
        for token_id, token in enumerate(tokens):
            if not token or token in vocabulary:
                tokens[token_id] = f"[EMPTY_{token_id}]"
            vocabulary[tokens[token_id]] = token_id
        if len(vocabulary) < len(tokens):
            raise keys.refuse("tokens", "each token once")
    return tokens, vocabulary


def _listed_merges(keys: Metadata) -> list[tuple[str, str]]:
    """Each is two tokens with a space between them. The first may itself be a space."""
    if "merges" not in keys:  # a writer leaves out an empty list
        return []
    merges = keys.strings("merges").decode()
    pairs = [(merge[:cut], merge[cut + 1 :]) for merge in merges if (cut := merge.find(" ", 1)) > 0]
    if len(pairs) < len(merges):
        raise keys.refuse("merges", "two tokens in each")
    return pairs


def _scored_merges(keys: Metadata, tokens: list[str], types: NDArray[Any]) -> list[tuple[str, str]]:
    if (scores := keys.numbers("scores", len(tokens))) is None:
        raise keys.refuse("scores", "a score for each token")
    return scored_merges(tokens, scores, types)


def _byte_level(keys: Metadata, vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """The tokenizer, and whether its kind starts a text with BOS."""
    if "pre" not in keys:
        raise CheckpointError(
            f"{keys.name} names no pre-tokenizer (tokenizer.ggml.pre), so its text can't be split as in training. "
            "Use a file that was converted after April 2024."
        )
    if (splitting := SPLITTINGS.get(keys.text("pre"))) is None:
        raise CheckpointError(
            f"{keys.name} has the unknown pre-tokenizer {keys.text('pre')!r:.60}, so its text can't be split "
            "as in training. Use the model's safetensors files."
        )
    keys.require("metaspace.prepend_scheme", "never")
    merges = _listed_merges(keys)
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    if keys.flag("normalizer.nfc", default=splitting.composes):
        backend.normalizer = normalizers.NFC()
    # llama.cpp adds no space for this kind, whatever add_space_prefix says.
    backend.pre_tokenizer = byte_level_splitter(*splitting.patterns)
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.adds_bos


def _with_marked_spaces(
    keys: Metadata, vocabulary: dict[str, int], merges: list[tuple[str, str]], unknown: str | None
) -> tokenizers.Tokenizer:
    keys.require("normalizer.nfc", False)
    keys.require("metaspace.prepend_scheme", "never", "first", "always")
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    if keys.text("model") == "gemma4":
        mark_spaces(backend, keys.text("metaspace.prepend_scheme", "never"))
    elif keys.flag("add_space_prefix", default=True):
        mark_spaces(backend, keys.text("metaspace.prepend_scheme", "every"))
    else:
        mark_spaces(backend, "never")
    return backend


def _added_tokens(
    keys: Metadata, tokens: list[str], types: NDArray[Any], *, is_phi3: bool
) -> list[AddedToken]:
    """The tokens that are matched whole before a text is split. Older files mark some end tokens as normal."""
    is_special = np.isin(types, (TokenType.control, TokenType.unknown))
    is_special[read_end_tokens(keys)] = True
    return [
        AddedToken(
            tokens[index],
            special=bool(is_special[index]),
            normalized=False,
            rstrip=is_phi3 and tokens[index] not in _PHI3_PLAIN_TOKENS,
        )
        for index in np.flatnonzero(is_special | (types == TokenType.user_defined)).tolist()
    ]


def _read_templates(metadata: Metadata) -> dict[str, str]:
    named = metadata.section("tokenizer.chat_template")
    templates = {name: named.text(name) for name in named.unread()}
    if "tokenizer.chat_template" in metadata:
        templates["default"] = metadata.text("tokenizer.chat_template")
    return templates
