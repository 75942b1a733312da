"""Splits a model's reply into reasoning, content and tool calls, and writes grammars for those parts."""

from sennit.chat.parsing.detection import detect_format
from sennit.chat.parsing.formats import ReplyFormat
from sennit.chat.parsing.parser import ReplyParser

__all__ = ["ReplyFormat", "ReplyParser", "detect_format"]
