import random

import pytest
import tokenizers
from tokenizers import decoders, models

from sennit.text import Detokenizer, Tokenizer


def scripted(pieces, decoder=None):
    """A tokenizer in which id i is pieces[i]."""
    backend = tokenizers.Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(pieces)}))
    backend.decoder = decoder or decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return Tokenizer(backend, {}, {})


def test_no_part_of_a_stop_string_is_sent_early():
    tokenizer = scripted(["xE", "N", "Dy"])
    whole, cut_off = Detokenizer(tokenizer, ["END"]), Detokenizer(tokenizer, ["END"])
    assert [*map(whole.push, range(3)), whole.flush(), whole.stopped] == ["x", "", "", "", "END"]
    assert [*map(cut_off.push, range(2)), cut_off.flush(), cut_off.stopped] == ["x", "", "EN", None]


def test_an_unchecked_stop_string_is_never_matched_later():
    stream = Detokenizer(scripted(["a", "b", "c"]), ["b", "abx"])
    assert stream.push(0, False) + stream.push(1, False) + stream.push(2) == "abc"
    assert stream.stopped is None


@pytest.mark.parametrize("include_stop", [False, True])
def test_streaming_equals_searching_the_whole_text(include_stop):
    rng, pieces = random.Random(0), ["a", "b", "c", "ab", "aab", "cba"]
    tokenizer = scripted(pieces)
    for _ in range(500):
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(2)]
        stream, text, sent = Detokenizer(tokenizer, stops, include_stop=include_stop), "", ""
        for token in rng.choices(range(len(pieces)), k=8):
            text, sent = text + pieces[token], sent + stream.push(token)
            if matches := [(text.find(stop), stop) for stop in stops if stop in text]:
                start, stop = min(matches)
                assert stream.stopped == stop
                text = text[:start] + stop * include_stop
                break
        assert sent + stream.flush() == text


def test_characters_are_sent_whole_and_invalid_bytes_are_replaced(folder):
    tokenizer = Tokenizer.load(folder)
    id_of = {tokenizer.token_bytes(i): i for i in range(tokenizer.backend.get_vocab_size())}
    stream = Detokenizer(tokenizer)
    sent = [stream.push(id_of[bytes([byte])]) for byte in "🦊".encode() + b"\xff\xf0"]
    assert [*sent, stream.flush()] == ["", "", "", "🦊", "\ufffd", "", "\ufffd"]
    assert tokenizer.token_bytes(10**6) == tokenizer.token_bytes(-1) == b""


@pytest.mark.parametrize("skip", [False, True])
def test_a_stream_equals_decoding_at_once(folder, skip):
    tokenizer = Tokenizer.load(folder)
    ids = tokenizer.encode("hello  café</s> 日本", add_special_tokens=False)
    stream = Detokenizer(tokenizer, skip_special_tokens=skip, strip_leading_space=True)
    assert "".join(map(stream.push, ids)) == tokenizer.decode(ids, skip)


@pytest.mark.parametrize(
    ("pieces", "decoder"), [(["▁he", "y"], decoders.Metaspace()), (["he", "##y"], decoders.WordPiece())]
)
def test_a_continuation_keeps_its_leading_space(pieces, decoder):
    tokenizer = scripted(pieces, decoder)
    assert "".join(map(Detokenizer(tokenizer).push, [0, 1])) == " hey"
    assert "".join(map(Detokenizer(tokenizer, strip_leading_space=True).push, [0, 1, 0])) == "hey he"
