"""Rebuilt tokenizers, against the ids that llama.cpp's own tests expect."""

import pytest

from benchmarks import llama_cpp
from sennit.text import Tokenizer
from tests.support.errors import refused

pytestmark = pytest.mark.slow

SEPARATOR = "\n__ggml_vocab_test__\n"
VOCABULARIES = [
    *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
    *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]


def vocabulary_file(name, suffix=""):
    return llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf{suffix}"


@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_are_those_that_llama_cpp_expects(name, record_property):
    tokenizer = Tokenizer.load(vocabulary_file(name))
    texts = vocabulary_file(name, ".inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [
        list(map(int, line.split())) for line in vocabulary_file(name, ".out").read_text().splitlines()
    ]
    record_property("texts", len(texts))
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


@pytest.mark.parametrize("name", ["bert-bge", "nomic-bert-moe"])
def test_an_encoders_vocabulary_is_refused(name):
    with refused("tokenizer.ggml.model"):
        Tokenizer.load(vocabulary_file(name))
