"""The kinds of tokenizer that only encoders' GGUF files have: BERT's WordPiece and XLM-RoBERTa's Unigram."""

from typing import Any

import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from sennit.checkpoint.gguf import Metadata
from sennit.checkpoint.gguf.generation import read_token_id
from sennit.text.scored import SPACE, TokenType
from sennit.text.splitting import split_like_xlm_roberta


def word_piece_tokens(tokens: list[str], types: NDArray[Any]) -> list[str]:
    """A file marks the pieces that start a word, and WordPiece those that continue one."""

    def respell(token: str, kind: int) -> str:
        if kind in (TokenType.control, TokenType.unknown):
            return token
        return token.removeprefix(SPACE) if token.startswith(SPACE) else f"##{token}"

    return list(map(respell, tokens, types.tolist()))


def word_piece(keys: Metadata, tokens: list[str]) -> tokenizers.Tokenizer:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    unknown = tokens[_required_id(keys, "unknown")]
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    lowercase = keys.flag("normalizer.lowercase", default=True)
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=keys.flag("normalizer.strip_accents", default=lowercase)
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def unigram(keys: Metadata, tokens: list[str]) -> tokenizers.Tokenizer:
    if (scores := keys.numbers("scores", len(tokens))) is None:
        raise keys.refuse("scores", "a score for each token")
    for key in ("normalizer.lowercase", "normalizer.strip_accents"):
        keys.require(key, False)
    scored = list(zip(tokens, scores.tolist(), strict=True))
    backend = tokenizers.Tokenizer(models.Unigram(scored, _required_id(keys, "unknown")))
    if (table := keys.numbers("precompiled_charsmap")) is not None:
        backend.normalizer = normalizers.Precompiled(table.tobytes())
    split_like_xlm_roberta(backend, add_prefix_space=keys.flag("add_space_prefix", default=True))
    return backend


def add_frame(backend: tokenizers.Tokenizer, keys: Metadata, tokens: list[str]) -> None:
    """The tokens around one text or a pair. GGUF spells "separator" with an e."""
    first = _required_id(keys, "cls" if "cls_token_id" in keys else "bos")
    last = _required_id(keys, "seperator" if "seperator_token_id" in keys else "eos")
    sep, cls = (tokens[last], last), (tokens[first], first)
    backend.post_processor = (
        processors.BertProcessing(sep, cls)
        if keys.text("model") == "bert"
        else processors.RobertaProcessing(sep, cls, trim_offsets=False, add_prefix_space=False)
    )


def _required_id(keys: Metadata, role: str) -> int:
    if (token_id := read_token_id(keys, role)) is None:
        raise keys.refuse(f"{role}_token_id", "a token's id")
    return token_id
