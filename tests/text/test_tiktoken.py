"""Kimi's vocabulary format, against the tiktoken package on a vocabulary trained here."""

import base64
import json
import random

import pytest
import tiktoken
from tiktoken._educational import bpe_train

from sennit.text import Tokenizer
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.support.errors import refused

# Kimi's pattern is that of GPT-4o, with Han characters set apart.
UPPER, LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}{upper}{LOWER}{lower}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for upper, lower in ("*+", "+*")
]
OTHERS = [r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
PATTERN = "|".join([r"[\p{Han}]+", *WORDS, *OTHERS])
PARTS = [
    *["the", "there", "camelCase", "HTTP", "I'M", "it's", "café", "e\u0301", "ǅ", "aaa", "Привет", "かな"],
    *[
        "你好",
        "世界",
        "月之暗面",
        "々〇",
        "。",
        "𠀀",
        "🙂",
        "👩\u200d🚀",
        "1",
        "2024",
        "²",
        "٣",
        "!",
        "...",
        "/",
    ],
    *[" ", " ", "  ", "\t", "\n", "\r\n", "\u3000", "\xa0", "\x85", "\x1c", "\u180e", "\u2028", "\0"],
]
NAMES = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 4: "<|im_user|>", 11: "<|tool_call_begin|>", 255: "[PAD]"}
TEMPLATE = "{% for message in messages %}<|im_user|>{{ message.content }}<|im_end|>{% endfor %}"


def texts(count, parts=PARTS, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(parts, k=20)) for _ in range(count)]


@pytest.fixture(scope="module")
def ranks():
    # Training across word boundaries makes tokens that only the right split keeps out of the results.
    trained = bpe_train("".join(texts(60)), 700, r"(?s).{1,12}", visualise=None)
    return trained | {b"Unmergeable": len(trained)}


@pytest.fixture
def kimi(tmp_path, ranks):
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {len(ranks) + i: {"content": name, "special": "tool" not in name} for i, name in NAMES.items()}
    settings = {
        "added_tokens_decoder": added,
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
        "chat_template": TEMPLATE,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('the code was run')")
    return tmp_path


def test_ids_and_bytes_are_tiktokens(kimi, ranks):
    first = len(ranks)
    special = {NAMES.get(i, f"<|reserved_token_{first + i}|>"): first + i for i in range(256)}
    reference = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    tokenizer = Tokenizer.load(kimi)
    for text in ["", "Unmergeable", *texts(1000, [*PARTS, *list(special)[:5]], seed=1)]:
        ids = tokenizer.encode(text)
        assert ids == reference.encode(text, allowed_special="all"), text
        assert tokenizer.decode(ids, skip_special_tokens=False) == text
    for index in range(reference.n_vocab):
        assert tokenizer.token_bytes(index) == reference.decode_single_token_bytes(index)


def test_roles_and_the_template_come_from_the_settings(kimi, ranks):
    tokenizer, first = Tokenizer.load(kimi), len(ranks)
    roles = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
    assert roles == (first, first + 1, first + 255)
    assert tokenizer.decode([first, first + 3, first + 11]) == "<|tool_call_begin|>"
    prompt = tokenizer.encode_chat([{"role": "user", "content": "你好"}])
    assert list(prompt.token_ids) == [first + 4, *tokenizer.encode("你好"), first + 2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_reads_the_same(kimi, encoding):
    [text], path = texts(1), kimi / "tiktoken.model"
    expected = Tokenizer.load(kimi).encode(text)
    path.write_text("\r\n\r\n".join(reversed(path.read_text().splitlines())), encoding)
    assert Tokenizer.load(kimi).encode(text) == expected


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("tiktoken.model", lambda text: "version https://git-lfs\n", "Line 1 of"),
        ("tiktoken.model", lambda text: "", "repeats or lacks"),
        ("tiktoken.model", lambda text: text.replace(" 300\n", " 301\n"), "repeats or lacks"),
        ("tiktoken.model", lambda text: text[: text.rindex("\n", 0, -1)], "adds token"),
        ("tokenizer_config.json", lambda text: text.replace('"TikToken', '"Other'), "OtherTokenizer"),
    ],
)
def test_damaged_and_foreign_files_are_refused(kimi, name, change, cause):
    (kimi / name).write_text(change((kimi / name).read_text()))
    with refused(cause):
        Tokenizer.load(kimi)


def test_the_hub_download_takes_the_ranks_and_not_the_code(hub):  # noqa: F811
    del hub.files["tokenizer.json"]
    hub.files |= {"tiktoken.model": b"IQ== 0", "tokenization_kimi.py": b"pass"}
    assert hub.open_model() == "['x', 'y'] True"
    assert "tiktoken.model" in hub.downloads and "tokenization_kimi.py" not in hub.downloads
