"""SentencePiece's tokenizer.model, read without its library. Field numbers are from sentencepiece_model.proto."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers

from sennit.errors import CheckpointError
from sennit.text.scored import SPACE, TokenType, mark_spaces, scored_merges

MODEL_FILE = "tokenizer.model"
_VARINT, _BYTES = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_UNIGRAM, _BPE = 1, 2

# Each message's fields that matter: a name and a default, by number.
_Schema = dict[int, tuple[str, Any]]
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_PIECE_FIELDS: _Schema = {1: ("text", b""), 2: ("score", bytes(4)), 3: ("type", int(TokenType.normal))}
_TRAINER_FIELDS: _Schema = {
    3: ("model_type", _UNIGRAM),
    24: ("treat_whitespace_as_suffix", 0),
    35: ("byte_fallback", 0),
    40: ("unk_token", 0),
    41: ("bos_token", 1),
    42: ("eos_token", 2),
}
_NORMALIZER_FIELDS: _Schema = {
    2: ("precompiled_charsmap", b""),
    3: ("add_dummy_prefix", 1),
    4: ("remove_extra_whitespaces", 1),
    5: ("escape_whitespaces", 1),
}


def from_sentencepiece(path: Path, scheme: str | None) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer and its special tokens by role. A `scheme` of `mark_spaces` overrides the file's own."""
    try:
        pieces, settings = _parse(path.read_bytes())
        tokens = [piece["text"].decode() for piece in pieces]
        scores = [struct.unpack("<f", piece["score"])[0] for piece in pieces]
        unknown = tokens[settings["unk_token"]]
    except (IndexError, ValueError, struct.error) as error:
        raise CheckpointError(
            f"{path} is not a SentencePiece model, or is truncated. Download it again, or add a tokenizer.json."
        ) from error
    is_usual = settings["escape_whitespaces"] and not settings["treat_whitespace_as_suffix"]
    if not is_usual or settings["model_type"] not in (_UNIGRAM, _BPE):
        raise CheckpointError(
            f"{path} is not a BPE or unigram model that marks the spaces before words. Add a tokenizer.json."
        )
    types, has_bytes = np.array([piece["type"] for piece in pieces]), bool(settings["byte_fallback"])
    if settings["model_type"] == _BPE:
        vocabulary = {token: index for index, token in enumerate(tokens)}
        merges = scored_merges(tokens, np.array(scores), types)
        backend = tokenizers.Tokenizer(
            models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=has_bytes)
        )
    else:
        scored = list(zip(tokens, scores, strict=True))
        backend = tokenizers.Tokenizer(models.Unigram(scored, settings["unk_token"], has_bytes))
    scheme = (scheme or "every") if settings["add_dummy_prefix"] else "never"
    mark_spaces(backend, scheme, _cleaning(settings))
    backend.add_tokens(
        [
            # Gemma defines runs of spaces, which match only once they are marked.
            AddedToken(
                token, special=kind != TokenType.user_defined, normalized=scheme == "never" and SPACE in token
            )
            for token, kind in zip(tokens, types.tolist(), strict=True)
            if kind in (TokenType.unknown, TokenType.control, TokenType.user_defined)
        ]
    )
    roles = ("unk_token", "bos_token", "eos_token")
    return backend, {role: tokens[settings[role]] for role in roles if settings[role] < len(tokens)}


def _cleaning(settings: dict[str, Any]) -> list[normalizers.Normalizer]:
    table = settings["precompiled_charsmap"]
    steps: list[normalizers.Normalizer] = [normalizers.Precompiled(table)] if table else []
    if settings["remove_extra_whitespaces"]:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    return steps


def _parse(content: bytes) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    parts: dict[int, list[bytes]] = {_PIECES: [], _TRAINER: [], _NORMALIZER: []}
    for number, value in _fields(content):
        if number in parts and isinstance(value, bytes):
            parts[number].append(value)
    if not parts[_TRAINER] or not parts[_NORMALIZER]:  # they follow the pieces
        raise ValueError("the settings are missing")
    settings = _message(b"".join(parts[_TRAINER]), _TRAINER_FIELDS)
    settings |= _message(b"".join(parts[_NORMALIZER]), _NORMALIZER_FIELDS)
    return [_message(piece, _PIECE_FIELDS) for piece in parts[_PIECES]], settings


def _message(content: bytes, schema: _Schema) -> dict[str, Any]:
    values = dict(schema.values())
    for number, value in _fields(content):
        if number in schema:
            name, default = schema[number]
            if type(value) is not type(default):
                raise ValueError(f"{name} has the wrong type")
            values[name] = value
    return values


def _fields(content: bytes) -> Iterator[tuple[int, int | bytes]]:
    """A protocol buffer's fields by number. A negative integer reads as a large one."""
    position = 0
    while position < len(content):
        tag, position = _varint(content, position)
        number, kind = tag >> 3, tag & 7
        if kind == _VARINT:
            value, position = _varint(content, position)
            yield number, value
            continue
        length, position = (
            _varint(content, position) if kind == _BYTES else (_FIXED_BYTES.get(kind, -1), position)
        )
        if not 0 <= length <= len(content) - position:
            raise ValueError("a field is cut off or of no known kind")
        yield number, content[position : position + length]
        position += length


def _varint(content: bytes, position: int) -> tuple[int, int]:
    """The integer at `position`, and the position after it."""
    value = 0
    for index in range(10):
        byte = content[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("an integer has more than 64 bits")
