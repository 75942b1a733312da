"""Rebuilt tokenizers, against the ids that llama.cpp's own tests expect."""

import pytest

from benchmarks import llama_cpp
from sennit.text import Tokenizer

pytestmark = pytest.mark.slow

SEPARATOR = "\n__ggml_vocab_test__\n"
VOCABULARIES = [
    *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
    *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]


def vocabulary_file(name, suffix=""):
    return llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf{suffix}"


def cases(name):
    texts = vocabulary_file(name, ".inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = vocabulary_file(name, ".out").read_text().splitlines()
    return texts, [list(map(int, line.split())) for line in lines]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_are_those_that_llama_cpp_expects(name, record_property):
    tokenizer = Tokenizer.load(vocabulary_file(name))
    texts, expected = cases(name)
    record_property("texts", len(texts))
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


def test_word_piece_ids_are_those_that_llama_cpp_expects():
    texts, expected = cases("bert-bge")
    tokenizer = Tokenizer.load(vocabulary_file("bert-bge"))
    assert [tokenizer.encode(text) for text in texts] == [[101, *ids, 102] for ids in expected]


def test_unigram_ids_are_those_of_transformers():
    """llama.cpp has no expectations for this file, whose vocabulary is XLM-RoBERTa's."""
    from transformers import AutoTokenizer

    (texts, _), expected = cases("bert-bge"), AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base")
    tokenizer = Tokenizer.load(vocabulary_file("nomic-bert-moe"))
    assert [tokenizer.encode(text) for text in texts] == expected(texts).input_ids
    assert tokenizer.backend.encode("a b", "c").ids == expected("a b", "c").input_ids
