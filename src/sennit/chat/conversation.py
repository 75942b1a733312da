"""What a caller asks of a chat model, and that as a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sennit.chat.demands import demands_of
from sennit.chat.events import reply_message
from sennit.chat.fitting import SYSTEM_ROLES, check_roles, fit_history
from sennit.chat.parsing import ReplyFormat, detect_format
from sennit.chat.plain_tools import instructions
from sennit.engine.tokenizing import BoundedTokenizer
from sennit.text import ChatPrompt, Tokenizer
from sennit.text.messages import Message, check_tools_are_shown, clean_messages, clean_tools


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Messages, tools and the choice among them have the shapes of Chat Completions. They are checked in use."""

    messages: Any
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    cache_salt: str | None = None

    def template(self, tokenizer: Tokenizer) -> str:
        return (tokenizer.tool_chat_template if self.tools else tokenizer.chat_template) or ""


def render(bounded: BoundedTokenizer, conversation: Conversation) -> ChatPrompt:
    """The prompt's text and tokens, with the history fitted to what the template demands."""
    bounded.require_small([conversation.messages, conversation.tools])
    tools = clean_tools(conversation.tools) or []
    source = conversation.template(bounded.tokenizer)
    reply_format = detect_format(source)
    lists_tools = bool(tools) and reply_format.is_native and demands_of(source, has_tools=True).shows_tools
    if not lists_tools:
        source = bounded.tokenizer.chat_template or ""
    demands = demands_of(source, has_tools=lists_tools)

    messages = clean_messages(conversation.messages, demands.part_separator)
    check_roles(messages, demands)
    if reply_format.syntax.has_headers:
        _unpack_raw_replies(messages, reply_format)
    if lists_tools and not demands.takes_bare_tools:
        tools = list(map(_completed, tools))
    elif tools and not lists_tools:
        _instruct(messages, instructions(tools, reply_format.syntax))
    variables = conversation.chat_template_kwargs
    if (effort := conversation.reasoning_effort) is not None:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none", **(variables or {})}
    chat = bounded.encode_chat(
        fit_history(messages, demands, reply_format, is_last_open=conversation.continue_final_message),
        tools=tools if lists_tools else None,
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
        chat_template_kwargs=variables,
    )
    if not lists_tools:  # the tokenizer checks only the tools that it is given
        check_tools_are_shown(tools, chat.text)
    return chat


def _unpack_raw_replies(messages: list[Message], reply_format: ReplyFormat) -> None:
    """A caller may send a sample's text back as it came, and the template refuses the headers in it."""
    for message in messages:
        if message["role"] == "assistant" and message["content"].startswith(reply_format.syntax.openers):
            parser = reply_format.parser({}, "")
            message |= reply_message(parser.push(message["content"]) + parser.finish())


def _completed(tool: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function := tool.get("function", tool), dict):
        return tool
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {key: value for key, value in defaults.items() if not function.get(key)}
    return {"type": "function", "function": function | missing}


def _instruct(messages: list[Message], text: str) -> None:
    if messages[0]["role"] in SYSTEM_ROLES:
        messages[0]["content"] += f"\n\n{text}"
    else:
        messages.insert(0, {"role": "system", "content": text})
