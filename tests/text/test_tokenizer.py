import json

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from sennit.checkpoint import Checkpoint
from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.text import Tokenizer, end_token_ids

TEXTS = ["", "hello world", "  the fox\r\n\n12345 I'LL", "cafe\u0301 🦊 日本", "the</s>fox <s> <new>says"]


def assert_matches_transformers(folder):
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    assert (ours.bos_token_id, ours.eos_token_id) == (theirs.bos_token_id, theirs.eos_token_id)
    for text in TEXTS:
        for special in (True, False):
            ids = ours.encode(text, special)
            assert ids == theirs.encode(text, add_special_tokens=special)
            assert ours.decode(ids, special) == theirs.decode(ids, skip_special_tokens=special)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"add_bos_token": False, "add_eos_token": True},
        {"legacy": True},
        {"add_prefix_space": False},
        {"additional_special_tokens": ["<new>"]},
        {"added_tokens_decoder": {"900": {"content": "<new>", "special": False, "lstrip": True}}},
    ],
)
def test_ids_match_transformers(folder, configure, settings):
    configure(**settings)
    assert_matches_transformers(folder)


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("add_bos", [True, False])
def test_vocab_and_merges_match_transformers(merges_folder, name, add_bos):
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    settings = {"tokenizer_class": name, "add_bos_token": add_bos, **tokens}
    (merges_folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert_matches_transformers(merges_folder)


@pytest.mark.parametrize(
    "model_type",
    [
        *("llama", "phi3", "mistral", "ministral", "granite", "granitemoehybrid", "kimi_linear"),
        *(
            "mixtral",
            "mistral3",
            "ministral3",
            "granitemoe",
            "glm4_moe",
            "glm4_moe_lite",
            "olmo3",
            "deepseek_v3",
            "gpt_oss",
        ),
    ],
)
def test_the_model_type_decides_whether_the_file_is_rewritten(folder, model_type):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    "model_type", ["qwen2", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_vl", "granite", "phi3"]
)
@pytest.mark.parametrize("name", ["Qwen2Tokenizer", "GPT2Tokenizer", "LlamaTokenizerFast"])
def test_the_model_type_decides_how_words_are_split(tmp_path, model_type, name):
    """The merges join digits, a space with a digit, and a letter with a combining mark."""
    merges = [("1", "2"), ("Ġ", "Ġ"), ("Ġ", "12"), ("x", "Ì")]
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    text = "a  12 x\u0301 e\u0301"
    assert Tokenizer.load(tmp_path).encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)


def test_a_published_tokenizer_matches_transformers():
    folder = Checkpoint.open("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    assert_matches_transformers(folder)
    chat = [{"role": "user", "content": "Hi 2024"}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)
    assert Tokenizer.load(folder).encode_chat(chat).token_ids == expected["input_ids"]


def test_absent_and_unusable_files(tmp_path):
    assert Tokenizer.load(tmp_path) is None
    for name, message in [
        ("tekken.json", "save_pretrained"),
        ("tokenizer.model", "not a SentencePiece model"),
        ("tokenizer.json", "malformed"),
    ]:
        (tmp_path / name).write_text("{")
        with pytest.raises(CheckpointError, match=message):
            Tokenizer.load(tmp_path)


def test_a_lone_surrogate_is_named(folder):
    with pytest.raises(InvalidArgumentError, match=r"U\+D800 at character 1"):
        Tokenizer.load(folder).encode("a\ud800")


def test_end_tokens_are_a_union_of_all_files(folder):
    (folder / "config.json").write_text('{"eos_token_id": 5, "text_config": {"eos_token_id": 7}}')
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert end_token_ids(Checkpoint.open(folder).end_token_settings(), Tokenizer.load(folder), 8) == {
        2,
        5,
        6,
        7,
    }
    assert end_token_ids(Checkpoint.open(folder).end_token_settings(), None, 8) == {5, 6, 7}
