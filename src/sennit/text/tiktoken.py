"""Kimi's tiktoken vocabulary as a byte-level BPE. What its tokenizer class holds in code is restated here."""

import binascii
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models

from sennit.checkpoint import read_text
from sennit.errors import CheckpointError
from sennit.text.pieces import BYTE_OF_CHARACTER
from sennit.text.splitting import KIMI_WORDS, byte_level_splitter

RANKS_FILE = "tiktoken.model"
# Some releases reserve two more ids, which have no rows in the model.
_NUM_RESERVED = 256


def from_ranks(folder: Path, kind: str) -> tokenizers.Tokenizer:
    if kind not in ("", "TikTokenTokenizer"):
        raise CheckpointError(
            f"{folder} has {RANKS_FILE} for a {kind}; expected Kimi's TikTokenTokenizer, "
            "since the file doesn't say how to split text. Add a tokenizer.json."
        )
    ranks = _read_ranks(folder / RANKS_FILE)
    # tiktoken joins any two neighbours that spell a token, lowest rank first, and takes a known word whole.
    merges = [
        (left, right)
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if (left := token[:cut]) in ranks and (right := token[cut:]) in ranks
    ]
    backend = tokenizers.Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    backend.pre_tokenizer = byte_level_splitter(KIMI_WORDS)
    backend.decoder = decoders.ByteLevel()
    return backend


def reserved_tokens(folder: Path, first_id: int, settings: Mapping[str, Any]) -> dict[int, Any]:
    """The tokens after the ranks: those that `added_tokens_decoder` names, and placeholders between them."""
    ids = range(first_id, first_id + _NUM_RESERVED)
    named = {int(index): token for index, token in (settings.get("added_tokens_decoder") or {}).items()}
    if strays := [index for index in named if index not in ids]:
        raise CheckpointError(
            f"tokenizer_config.json in {folder} adds token {strays[0]}; expected {ids[0]} to {ids[-1]}, "
            f"after the ranks of {RANKS_FILE}. Download both again."
        )
    return {index: {"content": f"<|reserved_token_{index}|>", "special": True} for index in ids} | named


def _read_ranks(path: Path) -> dict[str, int]:
    """Each token, spelled as byte-level BPE spells it, and its rank."""
    spelling = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
    ranks, num_tokens = {}, 0
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (fields := line.split()):
            continue
        try:
            encoded, rank = fields
            token = binascii.a2b_base64(encoded, strict_mode=True)
            ranks[token.decode("latin-1").translate(spelling)] = int(rank)
        except ValueError:
            raise CheckpointError(
                f"Line {number} of {path} is {line[:40]!r}; expected a base64 token and its rank. Download it again."
            ) from None
        num_tokens += 1
    if sorted(ranks.values()) != list(range(num_tokens)) or not ranks.keys() >= BYTE_OF_CHARACTER.keys():
        raise CheckpointError(
            f"{path} repeats or lacks tokens; expected all 256 bytes, and each rank from 0 on once. Download it again."
        )
    return ranks
