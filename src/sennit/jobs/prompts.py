"""Which of a row's fields is its prompt."""

from collections.abc import Mapping
from typing import Any

from sennit import validation as check
from sennit.chat import Conversation, chat_prompt
from sennit.engine.engine import Engine
from sennit.engine.request import Prompt
from sennit.errors import InvalidArgumentError

# A prepared data set often keeps the forms that its tokens came from, so the most exact form wins.
_TYPES: dict[str, tuple[type | tuple[type, ...], str]] = {
    "input_ids": (list, "a list of token ids"),
    "prompt_token_ids": (list, "a list of token ids"),
    "messages": (list, "a list of messages"),
    "text": (str, "a string"),
    "prompt": ((str, list), "a string or a list of token ids"),
}
PROMPT_KEYS = tuple(_TYPES)
TEMPLATE_KEYS = ("tools", "chat_template_kwargs")


def is_request(fields: Mapping[str, Any]) -> bool:
    """Whether a row is a line of OpenAI's batch format."""
    return "body" in fields and ("url" in fields or isinstance(fields["body"], dict))


def find_prompt(fields: Mapping[str, Any]) -> tuple[Any, bool]:
    """The prompt, and whether it is a conversation."""
    for key, (types, expected) in _TYPES.items():
        if (value := fields.get(key)) is not None:
            if not isinstance(value, types):
                raise check.refuse(key, value, expected)
            if key != "messages" and isinstance(value, list):
                # Data frames write 12 as 12.0.
                value = [int(x) if isinstance(x, float) and x.is_integer() else x for x in value]
                if not all(type(token) is int for token in value):
                    raise check.refuse(key, value, expected)
            return value, key == "messages"
    raise InvalidArgumentError(
        "it has no prompt; expected a value for text, prompt, messages or input_ids, or --prompt-column"
    )


def engine_prompt(engine: Engine, fields: Mapping[str, Any], *, add_generation_prompt: bool) -> Prompt:
    prompt, is_chat = find_prompt(fields)
    if not is_chat:
        return engine.intake.prompt(prompt)
    options: dict[str, Any] = {key: fields.get(key) for key in TEMPLATE_KEYS}
    conversation = Conversation(messages=prompt, add_generation_prompt=add_generation_prompt, **options)
    return chat_prompt(engine.intake, conversation)
