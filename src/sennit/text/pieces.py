"""The bytes that each token stands for."""

import json
import re

import tokenizers

# Byte-level BPE spells a printable byte as itself, and the others as the code points from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Pieces(dict[int, bytes]):
    """Token id to raw bytes, worked out on first use. An id with no token has no bytes."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__()
        self._backend = backend
        self._added_ids = frozenset(backend.get_added_tokens_decoder())
        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {"type": "Spaces"}
        steps = decoder.get("decoders", [decoder])
        kinds = {step["type"] for step in steps}
        self._is_byte_level = "ByteLevel" in kinds
        self._has_byte_fallback = "ByteFallback" in kinds
        self.strips_leading_space = any(
            (step["type"] == "Strip" and step["content"] == " " and step["start"] > 0)
            or (step["type"] == "Metaspace" and step["prepend_scheme"] != "never")
            or step["type"] in ("WordPiece", "Spaces")
            for step in steps
        )

    def __missing__(self, token_id: int) -> bytes:
        token = self._backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        if token is None:
            return b""
        piece = self[token_id] = self._spell(token_id, token)
        return piece

    def _spell(self, token_id: int, token: str) -> bytes:
        if self._is_byte_level:
            if token_id in self._added_ids or not all(c in BYTE_OF_CHARACTER for c in token):
                return token.encode()
            return bytes(BYTE_OF_CHARACTER[character] for character in token)
        if self._has_byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        decoder = self._backend.decoder
        if decoder is None:
            return f" {token}".encode()
        # Decoders treat a text's first token specially, so decode this one behind another.
        text: str = decoder.decode(["a", token])
        return text.removeprefix(decoder.decode(["a"])).encode()
