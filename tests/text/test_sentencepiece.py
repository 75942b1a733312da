"""A folder whose only vocabulary is SentencePiece's tokenizer.model."""

import io
import json
from pathlib import Path

import pytest
import sentencepiece
from transformers import AutoTokenizer

from sennit.text import Tokenizer
from tests.support.errors import refused

PROSE = (Path(__file__).parents[1] / "models" / "prose.txt").read_text()
TEXTS = ["", "the river", " the  café ", "a\n\n12345\t🦊 日本", "ﬁne <b>x", "a    b", PROSE[:400]]
LIKE_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}
LIKE_GEMMA = LIKE_LLAMA | {
    "add_dummy_prefix": False,
    "user_defined_symbols": ["<b>", "▁▁", "▁▁▁"],
    "pad_id": 0,
    "eos_id": 1,
    "bos_id": 2,
    "unk_id": 3,
    "eos_piece": "<eos>",
    "bos_piece": "<bos>",
}


def train(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=model,
        **{"vocab_size": 500, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1, **options},
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize(
    "options",
    [
        LIKE_LLAMA,
        LIKE_GEMMA,
        {"model_type": "bpe", "bos_id": -1},
        {"model_type": "unigram", "byte_fallback": True},
    ],
)
def test_ids_are_those_of_sentencepiece(tmp_path, options):
    theirs, ours = train(tmp_path, **options), Tokenizer.load(tmp_path)
    assert ours.eos_token_id == theirs.eos_id()
    assert ours.bos_token_id == (theirs.bos_id() if theirs.bos_id() >= 0 else None)
    for text in TEXTS:
        ids = ours.encode(text)
        assert ids == theirs.encode(text)
        if options.get("byte_fallback"):
            assert ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        (LIKE_LLAMA, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}),
        (
            LIKE_LLAMA,
            {"tokenizer_class": "LlamaTokenizer", "legacy": True, "additional_special_tokens": ["<new>"]},
        ),
        (LIKE_GEMMA, {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True}),
    ],
)
def test_the_settings_beside_it_apply_as_in_transformers(tmp_path, options, settings):
    train(tmp_path, **options)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours, theirs = Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in [*TEXTS[:2], *TEXTS[3:5], f"the{theirs.eos_token}river <new>the"]:
        assert ours.encode(text) == theirs.encode(text)


def test_a_cut_file_and_an_unusual_model_are_refused(tmp_path):
    train(tmp_path, **LIKE_LLAMA)
    path = tmp_path / "tokenizer.model"
    whole = path.read_bytes()
    for length in [*range(40), len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:length])
        with refused("not a SentencePiece model, or is truncated"):
            Tokenizer.load(tmp_path)
    for options in ({"model_type": "char"}, {"model_type": "bpe", "treat_whitespace_as_suffix": True}):
        train(tmp_path, **options)
        with refused("not a BPE or unigram model that marks the spaces before words"):
            Tokenizer.load(tmp_path)
