"""From chat messages to a prompt's tokens."""

import secrets
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import tokenizers

from sennit.errors import InvalidArgumentError, SennitError
from sennit.text.escaping import Escaper
from sennit.text.messages import Message, check_tools_are_shown, clean_messages, clean_tools, plain_data
from sennit.text.windows import Watch

_SYSTEM_ROLES = ("system", "developer")
_TRUSTED_ROLES = (*_SYSTEM_ROLES, "assistant")
_RESERVED_VARIABLES = (
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
)
# A template's own opening is a boundary if it is a default system message, not if it is just a role's header.
_MIN_DEFAULT_SYSTEM_CHARACTERS = 64

Render = Callable[[list[Message], bool], str]  # (messages, add_generation_prompt) -> text


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    token_ids: list[int]
    boundaries: tuple[int, ...]  # ascending token counts at which a later prompt may part from this one


class ChatEncoder:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special: Mapping[int, tokenizers.AddedToken],
        named_tokens: Mapping[str, str],
        templates: Mapping[str, str],
    ) -> None:
        self._escaper = Escaper(backend, special)
        self._named_tokens = named_tokens
        self._templates = templates

    def encode(
        self,
        messages: object,
        tools: object,
        add_generation_prompt: bool,
        continue_final_message: bool,
        template_kwargs: object,
        watch: Watch,
    ) -> ChatPrompt:
        mask = self._escaper.masker(watch)
        chat = [m if m["role"] in _TRUSTED_ROLES else mask(m) for m in clean_messages(messages)]
        schemas = clean_tools(tools)
        source = self._source(has_tools=schemas is not None)

        def whole(render: Render) -> str:
            return (
                _render_open(render, chat) if continue_final_message else render(chat, add_generation_prompt)
            )

        text = whole(render := self._renderer(source, schemas, template_kwargs))
        if schemas:
            text_without = None
            with suppress(SennitError):
                text_without = whole(self._renderer(source, None, template_kwargs))
            check_tools_are_shown(schemas, text, text_without)

        positions = []
        with suppress(SennitError):
            system = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, chat))
            # Many templates insist on a user's turn, so give them one that no real message starts like.
            shared = _shared_length(text, render([*system, {"role": "user", "content": "\ue000"}], False))
            if system or schemas or shared >= _MIN_DEFAULT_SYSTEM_CHARACTERS:
                positions.append(shared)
        if add_generation_prompt and not continue_final_message:
            with suppress(SennitError):
                positions.append(_shared_length(text, render(chat, False)))

        ids, counts = self._escaper.encode(text, positions, watch)
        boundaries = sorted({count for count in counts if 0 < count < len(ids)})
        return ChatPrompt(self._escaper.unmask(text), ids, tuple(boundaries))

    def _source(self, *, has_tools: bool) -> str:
        source = self._templates.get("tool_use" if has_tools and "tool_use" in self._templates else "default")
        if source is None:
            raise InvalidArgumentError(
                "This model has no chat template. Use generate with a plain prompt, or an instruct model."
            )
        return source

    def _renderer(self, source: str, tools: list[dict[str, Any]] | None, template_kwargs: object) -> Render:
        from sennit.text.template import render  # plain prompts don't pay for importing Jinja

        extra = {} if template_kwargs is None else plain_data(template_kwargs, "chat_template_kwargs")
        if not isinstance(extra, dict):
            raise InvalidArgumentError(f"chat_template_kwargs is a {type(extra).__name__}; expected a dict.")
        for name in _RESERVED_VARIABLES:
            if name in extra:
                raise InvalidArgumentError(
                    f"chat_template_kwargs can't set {name}. Leave it out.", "chat_template_kwargs"
                )
        variables = {**self._named_tokens, "tools": tools, "documents": None, **extra}
        return lambda chat, prompt: render(
            source, {**variables, "messages": chat, "add_generation_prompt": prompt}
        )


def _render_open(render: Render, chat: list[Message]) -> str:
    """Render up to the end of the last message's content."""
    marker = secrets.token_hex(16)
    # The space after the marker shows whether the template trims content.
    last = {**chat[-1], "content": f"{chat[-1]['content']}{marker} "}
    text, found, rest = render([*chat[:-1], last], False).rpartition(marker)
    if not found:
        raise InvalidArgumentError(
            "The chat template leaves out the final message's content, so it can't be continued. "
            "Turn off continue_final_message."
        )
    return text if rest.startswith(" ") else text.rstrip()


def _shared_length(text: str, other: str) -> int:
    """The number of characters that both texts start with."""
    return bisect_left(range(len(other)), True, key=lambda last: not text.startswith(other[: last + 1]))
