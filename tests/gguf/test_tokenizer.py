"""Tokenizers, chat templates and end tokens from a file's keys."""

import pytest

from sennit.info import describe
from sennit.text import Tokenizer
from sennit.text.splitting import SPLITTINGS
from tests.gguf.files import BYTE, BYTE_TOKENS, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, read, write
from tests.support.errors import refused

# Each token with its type and score.
PIECES = {
    "<unk>": (UNKNOWN, 0),
    "<s>": (CONTROL, 0),
    "</s>": (CONTROL, 0),
    **{f"<0x{byte:02X}>": (BYTE, 0) for byte in range(256)},
    **dict.fromkeys("▁abc", (NORMAL, -9)),
    "ab": (NORMAL, -3),
    "bc": (NORMAL, -2),
    "▁a": (NORMAL, -4),
    "cc": (UNUSED, 0),
    "<|end|>": (USER_DEFINED, 0),
}
SCORED = {
    "model": "llama",
    "tokens": list(PIECES),
    "token_type": [kind for kind, _ in PIECES.values()],
    "scores": [float(score) for _, score in PIECES.values()],
    **dict.fromkeys(("bos_token_id", "eos_token_id", "add_bos_token")),
}


@pytest.fixture
def file(tmp_path):
    def build(architecture="llama", added=None, **keys):
        if added:
            keys |= {"tokens": [*BYTE_TOKENS, *added], "token_type": [NORMAL] * 256 + list(added.values())}
        return write(
            tmp_path / "a", architecture, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        )

    return build


def split(path, text):
    tokenizer = Tokenizer.load(path)
    return [tokenizer.backend.id_to_token(token) for token in tokenizer.encode(text)]


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        ({}, "abcc é", "<s> ▁a bc c ▁ <0xC3> <0xA9>"),
        ({}, " a</s>a", "<s> ▁ ▁a </s> ▁a"),
        ({"metaspace.prepend_scheme": "first"}, " a</s>a", "<s> ▁a </s> a"),
        ({"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}, "ab a", "ab ▁a </s>"),
        ({"model": "gemma4", "merges": ["a b", "b c"], "bos_token_id": 1}, "abc", "<s> ab c"),
    ],
)
def test_scores_and_spaces(file, keys, text, expected):
    assert split(file(**SCORED | keys), text) == expected.split()


def test_phi3s_tokens_swallow_the_space_after_them(file):
    assert split(file("phi3", **SCORED), "<|end|>\na") == ["<s>", "<|end|>", "▁a"]
    assert split(file("llama", **SCORED), "<|end|>\na") == ["<s>", "<|end|>", "▁", "<0x0A>", "a"]


@pytest.mark.parametrize(
    ("pre", "text", "expected"),
    [
        ("gpt-2", "1212", "1212"),
        ("smollm", "1212", "1 2 1 2"),
        ("dbrx", "1212 xy", "12 1 2 Ġ x y"),
        ("llama-bpe", "1212 xy", "12 1 2 Ġxy"),
        ("gpt-2", "aB", "aB"),
        ("gpt-4o", "aB12", "a B 12"),
        ("tekken", "aB12", "a B 1 2"),
        ("qwen2", "e\u0301", "Ã ©"),
    ],
)
def test_the_named_pattern_splits_the_text(file, pre, text, expected):
    added = dict.fromkeys(("12", "1212", "aB", "Ġxy"), NORMAL)
    path = file(added=added, merges=["1 2", "12 12", "a B"], pre=pre, add_bos_token=False, eos_token_id=None)
    assert split(path, text) == expected.split()


def test_every_pattern_keeps_every_byte(file):
    text = "It's  HelloWorld, 12345!\r\n\n\t日本語 é 🦊 / "
    for pre in {splitting: name for name, splitting in SPLITTINGS.items()}.values():
        tokenizer = Tokenizer.load(file(pre=pre))
        assert tokenizer.encode(text, add_special_tokens=False) == list(text.encode())
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_file_decides_on_normalizing(file):
    assert len(split(file(pre="qwen35", **{"normalizer.nfc": True}), "e\u0301")) == 3
    assert len(split(file(pre="qwen2", **{"normalizer.nfc": False}), "e\u0301")) == 4


def test_only_control_tokens_are_special(file):
    tokenizer = Tokenizer.load(
        file(added={"<s>": CONTROL, "</s>": CONTROL, "<think>": USER_DEFINED, "[PAD]": UNUSED})
    )
    assert tokenizer.encode("<think></s>[PAD]") == [256, 258, 257, *b"[PAD]"]
    assert tokenizer.decode([256, 258, 257]) == "<think>"


def test_empty_and_repeated_tokens_leave_the_ids_in_place(file):
    path = file(tokens=[*BYTE_TOKENS, "<s>", "", "a", "<x>"], token_type=[NORMAL] * 256 + [CONTROL] * 4)
    assert Tokenizer.load(path).encode("a<x>") == [256, 97, 259]


def test_end_tokens_are_the_named_ones_and_the_well_known(file):
    added = {
        "<s>": CONTROL,
        "<a>": CONTROL,
        "<b>": CONTROL,
        "<|im_end|>": NORMAL,
        "</s>": NORMAL,
        "<eos>": CONTROL,
    }
    path = file(added=added, eot_token_id=258, eom_token_id=-1)
    assert read(path).end_token_settings() == {"the GGUF file": [257, 258, 259, 261]}
    assert Tokenizer.load(path).is_special(259)


def test_a_harmony_reply_goes_on_after_the_end_of_a_message(file):
    path = file(added=dict.fromkeys(["<s>", "<|return|>", "<|end|>", "<|call|>"], CONTROL))
    assert read(path).end_token_settings() == {"the GGUF file": [257, 259]}


def test_named_templates(tmp_path):
    keys = {
        "tokenizer.chat_template": "plain",
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.chat_templates": ["tool_use"],
    }
    tokenizer = Tokenizer.load(read(write(tmp_path / "a", keys=keys)).tokenizer_source)
    assert (tokenizer.chat_template, tokenizer.tool_chat_template) == ("plain", "tools")


def test_a_file_may_have_no_tokenizer(file):
    assert Tokenizer.load(file(model="none")) is None


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "future"}, "unknown pre-tokenizer 'future'"),
        ({"pre": None}, "names no pre-tokenizer"),
        ({"model": "rwkv"}, "'tokenizer.ggml.model' is 'rwkv'"),
        ({"tokens": None}, "has no tokenizer.ggml.tokens"),
        ({"token_type": [1]}, "a list of 259 numbers"),
        ({"merges": ["a b"]}, "tokenizer in .* is malformed"),
        ({"merges": ["ab"]}, "'tokenizer.ggml.merges' is a list of 1 strings; expected two tokens in each"),
        ({"bos_token_id": 1.5}, "bos_token_id' is 1.5"),
        ({"normalizer.lowercase": True}, "lowercase' is True"),
        (SCORED | {"remove_extra_whitespaces": True}, "remove_extra_whitespaces' is True"),
        (
            SCORED | {"tokens": [*list(PIECES)[:-3], "a" * 10**6, "cc", "<|end|>"]},
            "a token has 1,000,000 characters",
        ),
        (SCORED | {"scores": None}, "has no tokenizer.ggml.scores"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(file, open_llm, keys, cause):
    with refused(cause):
        open_llm(file(**keys))


def test_info_refuses_a_tokenizer_that_loading_would(file):
    with refused("unknown pre-tokenizer 'future'"):
        describe(file(pre="future"))
