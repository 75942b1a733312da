"""Text that is tokenized a window at a time gets the ids of the whole."""

import random

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors, trainers

from sennit.checkpoint import Checkpoint
from sennit.errors import InvalidArgumentError
from sennit.text import Tokenizer, windows
from sennit.text.scored import mark_spaces
from sennit.text.splitting import SPLITTINGS, byte_level_splitter
from sennit.text.windows import WindowEncoder, unwatched

ATOMS = [*"aabeAB,.-' \n\r\t1207é日本🦊\u0301", "the", " fox", "'ll", "  ", "<s>", "<left>", "<right>", "a,a"]


def random_text(rng, num_runs):
    """Some runs are longer than a window."""
    counts = rng.choices([1, 2, 3, 40, 700], [200, 30, 20, 2, 0.3], k=num_runs)
    return "".join("".join(rng.choices(ATOMS, k=rng.choice([1, 1, 2]))) * count for count in counts)


def trained(kind):
    model, trainer = models.BPE(unk_token="<unk>"), trainers.BpeTrainer
    if kind == "wordpiece":
        model, trainer = models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer
    backend = tokenizers.Tokenizer(model)
    backend.post_processor = processors.TemplateProcessing("<s> $A <s>", special_tokens=[("<s>", 1)])
    if kind in SPLITTINGS:
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = byte_level_splitter(*SPLITTINGS[kind].patterns)
    elif kind == "trimmed":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        backend.post_processor = processors.RobertaProcessing(("<s>", 1), ("<s>", 1), trim_offsets=True)
    elif kind == "wordpiece":
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        mark_spaces(backend, kind)
    rng = random.Random(1)
    options = {"vocab_size": 250, "special_tokens": ["<unk>", "<s>"], "show_progress": False}
    backend.train_from_iterator([random_text(rng, 30) for _ in range(40)], trainer(**options))
    backend.add_tokens([AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True), "a,a,"])
    return backend


@pytest.fixture
def sizes(monkeypatch):
    """Windows are short, and this gets the size of each."""
    sizes, window = [], windows._Window
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", 400)
    monkeypatch.setattr(
        windows, "_Window", lambda *given, **named: sizes.append(len(given[1])) or window(*given, **named)
    )
    return sizes


def assert_windows_give_the_whole(backend, sizes, num_texts):
    rng, encoder = random.Random(0), WindowEncoder(backend)
    for _ in range(num_texts):
        text = (
            random_text(rng, 500) + "\n" + " " * 1000 + rng.choice(["\n", "<left>"]) + random_text(rng, 500)
        )
        special, counts_seen = rng.random() < 0.5, []
        positions = [] if special else rng.sample(range(len(text)), 3)
        whole = backend.encode(text, add_special_tokens=special)
        counts = [sum(end <= position for _, end in whole.offsets) for position in positions]
        found = encoder.encode(text, counts_seen.append, add_special_tokens=special, positions=positions)
        assert found == (whole.ids, counts)
        assert max(counts_seen) <= len(whole.ids)
    assert sorted(sizes)[len(sizes) // 2] < 1000 < max(sizes), "most windows were joined, and some grew"


@pytest.mark.parametrize("num_texts", [3, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind",
    [
        *("gpt-2", "llama3", "qwen35", "gpt-4o", "kimi-k2", "deepseek-v3", "falcon"),
        *("trimmed", "wordpiece", "first", "always", "every"),
    ],
)
def test_windows_give_the_ids_of_the_whole_text(sizes, kind, num_texts):
    assert_windows_give_the_whole(trained(kind), sizes, num_texts)


def test_so_they_do_for_a_published_tokenizer(sizes):
    tokenizer = Tokenizer.load(Checkpoint.open("HuggingFaceTB/SmolLM2-135M-Instruct").folder)
    assert_windows_give_the_whole(tokenizer.backend, sizes, 10)


def test_a_long_word_is_counted_before_it_is_read_whole(sizes):
    def watch(num_tokens):
        if num_tokens > 3000:
            raise InvalidArgumentError("too long")

    with pytest.raises(InvalidArgumentError, match="too long"):
        WindowEncoder(trained("gpt-2")).encode("abe" * 100_000, watch)
    assert max(sizes) <= 3 * 3000 * 1.5


def test_text_that_is_too_long_is_refused_before_any_very_large_window(sizes, monkeypatch):
    def watch(num_tokens):
        if num_tokens > 20_000:
            raise InvalidArgumentError("too long")

    monkeypatch.setattr(windows, "_LARGE_WINDOW_CHARACTERS", 4000)
    with pytest.raises(InvalidArgumentError, match="too long"):
        WindowEncoder(trained("gpt-2")).encode("abe" * 100_000, watch)
    assert max(sizes) <= 4000


def test_a_word_past_the_limit_is_refused_and_longer_text_of_words_is_not(sizes, monkeypatch):
    monkeypatch.setattr(windows, "MAX_WINDOW_CHARACTERS", 5000)
    encoder = WindowEncoder(trained("gpt-2"))
    for text in ("-" * 5000, "the fox " * 100 + "-" * 4000, "the fox " * 2000):
        assert encoder.encode(text, unwatched)
    with pytest.raises(InvalidArgumentError, match="5000 characters from character 0, which is the limit"):
        encoder.encode("-" * 5001, unwatched)
