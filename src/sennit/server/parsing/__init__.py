"""Splits a model's reply into reasoning, content and tool calls, and writes grammars for those parts."""

from sennit.server.parsing.formats import ReplyFormat
from sennit.server.parsing.parser import Content, Reasoning, ReplyParser, ToolCall

__all__ = ["Content", "Reasoning", "ReplyFormat", "ReplyParser", "ToolCall"]
