"""From a conversation to a prompt, and from a reply's text to events. Neither depends on a wire format."""

from sennit.chat.conversation import Conversation, render
from sennit.chat.events import (
    CallAbandoned,
    CallArguments,
    CallStart,
    Content,
    Event,
    Reasoning,
    ToolCall,
    reply_message,
)
from sennit.chat.parsing import ReplyParser
from sennit.chat.turn import Turn, chat_prompt

__all__ = [
    "CallAbandoned",
    "CallArguments",
    "CallStart",
    "Content",
    "Conversation",
    "Event",
    "Reasoning",
    "ReplyParser",
    "ToolCall",
    "Turn",
    "chat_prompt",
    "render",
    "reply_message",
]
