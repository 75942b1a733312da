"""Splits a model's reply into reasoning, content and tool calls, and writes grammars for those parts."""

from sennit.server.parsing.formats import ReplyFormat
from sennit.server.parsing.parser import Content, Event, Reasoning, ReplyParser, ToolCall

__all__ = ["Content", "Event", "Reasoning", "ReplyFormat", "ReplyParser", "ToolCall"]
