"""A model's tokenizer."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from sennit.checkpoint.gguf import Metadata, is_gguf
from sennit.checkpoint.gguf.shards import read_shards
from sennit.errors import InvalidArgumentError
from sennit.text.chat import ChatEncoder, ChatPrompt
from sennit.text.gguf import load_gguf_tokenizer
from sennit.text.loading import load_tokenizer
from sennit.text.messages import check_text
from sennit.text.pieces import Pieces
from sennit.text.windows import Watch, WindowEncoder, unwatched


class Tokenizer:
    """Gives transformers' ids, and never truncates or pads. Threads may share one."""

    def __init__(
        self, backend: tokenizers.Tokenizer, special_tokens: Mapping[str, str], templates: Mapping[str, str]
    ) -> None:
        def id_of(role: str) -> int | None:
            return backend.token_to_id(special_tokens[role]) if role in special_tokens else None

        self.backend = backend
        self.bos_token_id = id_of("bos_token")
        self.eos_token_id = id_of("eos_token")
        self.pad_token_id = id_of("pad_token")
        self.chat_template = templates.get("default")
        self.tool_chat_template = templates.get("tool_use", self.chat_template)  # for a chat with tools
        special = {i: token for i, token in backend.get_added_tokens_decoder().items() if token.special}
        self._special_ids = frozenset(special)
        self._pieces = Pieces(backend)
        self._windows = WindowEncoder(backend)
        self._chat = ChatEncoder(backend, special, special_tokens, templates)

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str] | Metadata, chat_template: str | None = None
    ) -> "Tokenizer | None":
        """The tokenizer in a folder, a GGUF file or that file's keys, or None if there is none.

        `chat_template` is a template's source, which replaces all of the model's own.
        """
        if isinstance(folder, Metadata):
            parts = load_gguf_tokenizer(folder)
        elif is_gguf(folder):
            parts = load_gguf_tokenizer(read_shards(Path(folder))[1].metadata)
        else:
            parts = load_tokenizer(Path(folder))
        if parts is None:
            return None
        backend, special_tokens, templates = parts
        return cls(
            backend, special_tokens, templates if chat_template is None else {"default": chat_template}
        )

    @property
    def strips_leading_space(self) -> bool:
        """Whether `decode` drops the space that a text's first token starts with."""
        return self._pieces.strips_leading_space

    def encode(self, text: str, add_special_tokens: bool = True, *, watch: Watch = unwatched) -> list[int]:
        check_text(text, "The prompt")
        ids, _ = self._windows.encode(text, watch, add_special_tokens=add_special_tokens)
        return ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        try:
            return str(self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens))
        except (OverflowError, TypeError) as error:
            raise InvalidArgumentError(f"Token ids must be integers from 0 to {2**32 - 1}.") from error

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes in mid-text, which need not be whole UTF-8. Empty for an id with no token."""
        return self._pieces[token_id]

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special_ids

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        watch: Watch = unwatched,
    ) -> ChatPrompt:
        """Apply the chat template, which alone places BOS. `continue_final_message` leaves the last
        message open, and so overrides `add_generation_prompt`."""
        return self._chat.encode(
            messages, tools, add_generation_prompt, continue_final_message, chat_template_kwargs, watch
        )
