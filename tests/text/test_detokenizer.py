import pytest
import tokenizers
from tokenizers import decoders, models

from sennit.text import Detokenizer, Tokenizer


def scripted(pieces, decoder=None):
    """A tokenizer in which id i is pieces[i]."""
    backend = tokenizers.Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(pieces)}))
    backend.decoder = decoder or decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return Tokenizer(backend, {}, {})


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
