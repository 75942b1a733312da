"""From a body's text, ids or messages to the engine's prompts."""

from dataclasses import replace
from typing import Any

from sennit import chat
from sennit import validation as check
from sennit.engine.intake import Intake
from sennit.engine.request import Prompt
from sennit.engine.tokenizing import BoundedTokenizer
from sennit.errors import PromptTooLongError
from sennit.server.bodies import ChatBody, CompletionBody, PromptOptions, TemplateOptions, offered
from sennit.server.settings import MAX_TEXT_TOKENS
from sennit.server.wire import Json, blaming
from sennit.text import ChatPrompt


def as_batch(prompt: Any) -> list[Any]:
    return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


def roomy_tokenizer(intake: Intake, purpose: str) -> BoundedTokenizer:
    """For text that needn't fit the context, since it is only shown or will be truncated."""
    most = max(MAX_TEXT_TOKENS, 2 * intake.max_model_len)

    def too_long(size: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"the text has {size}, and at most {most} tokens are handled at once; split it"
        )

    return BoundedTokenizer(intake.need_tokenizer(purpose), most, too_long, intake.max_model_len)


def completion_prompt(intake: Intake, body: CompletionBody, given: str | list[int]) -> Prompt:
    with blaming("prompt"):
        if body.truncate_prompt_tokens is not None:
            if isinstance(given, str):
                given = roomy_tokenizer(intake, "a text prompt").encode(given, body.add_special_tokens)
            given = truncate(intake, body, given, body.max_tokens)
        prompt = intake.prompt(given, add_special_tokens=body.add_special_tokens)
    return replace(prompt, cache_salt=body.cache_salt)


def chat_prompt(intake: Intake, body: ChatBody, max_tokens: int | None) -> ChatPrompt:
    intake.require_generation()
    with blaming("messages", "prompt"):
        if body.truncate_prompt_tokens is None:
            return chat.render(intake.bounded_tokenizer("chat"), conversation(body))
        token_ids = truncate(intake, body, render(intake, body, body.messages).token_ids, max_tokens)
        text = intake.need_tokenizer("chat").decode(token_ids, skip_special_tokens=False)
        return ChatPrompt(text, token_ids, boundaries=())


def render(intake: Intake, body: TemplateOptions, messages: list[Json]) -> ChatPrompt:
    """A chat's tokens, even if they don't fit the context."""
    with blaming("messages"):
        return chat.render(roomy_tokenizer(intake, "chat"), _shown(body, messages))


def conversation(body: ChatBody) -> chat.Conversation:
    choice = body.tool_choice
    return replace(
        _shown(body, body.messages),
        tool_choice=choice if isinstance(choice, str) else choice.model_dump(),
        parallel_tool_calls=body.parallel_tool_calls,
        cache_salt=body.cache_salt,
    )


def truncate(intake: Intake, body: PromptOptions, token_ids: list[int], max_tokens: int | None) -> list[int]:
    length = body.truncate_prompt_tokens
    if length is None:
        return token_ids
    if length == -1:
        length = max(intake.max_model_len - (1 if max_tokens is None else max_tokens), 1)
    check.integer("truncate_prompt_tokens", length, 1)
    return token_ids[-length:] if body.truncation_side == "left" else token_ids[:length]


def tool_schemas(body: TemplateOptions) -> list[Json] | None:
    functions = (tool.function.model_dump(exclude_unset=True) for tool in offered(body.tools))
    return [{"type": "function", "function": function} for function in functions] or None


def _shown(body: TemplateOptions, messages: list[Json]) -> chat.Conversation:
    """As much of a conversation as decides its prompt."""
    return chat.Conversation(
        messages=messages,
        tools=tool_schemas(body),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs=body.chat_template_kwargs,
        reasoning_effort=body.reasoning_effort,
    )
