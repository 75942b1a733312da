"""Harmony, the format of gpt-oss. A reply is several messages, each with a header that says what it is."""

import re
from collections.abc import Sequence

from sennit.chat.parsing.formats import ReplyFormat
from sennit.chat.parsing.grammar import GrammarWriter
from sennit.chat.parsing.json_calls import copy_arguments
from sennit.chat.parsing.reader import MalformedCallError, Reader, Step
from sennit.chat.parsing.syntax import Calls, CallSyntax
from sennit.chat.parsing.tools import Tool
from sennit.chat.parsing.values import accept_closer

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN, _CALL = "<|constrain|>", "<|call|>"
_WORDS = re.compile(r"[\w .=-]*")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.-]*)")
_NEXT_MESSAGE = f"{_START}assistant"


class _HarmonyCalls(CallSyntax):
    """`<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}`. The recipient may come first."""

    openers = (_START, _CHANNEL, _END)
    other_markers = (_MESSAGE, _CONSTRAIN)
    bare_openers = ("to=",)
    has_headers = True

    def read(self, reader: Reader, calls: Calls, opener: str | None) -> Step[None]:
        if opener == _END:
            return calls.header(is_reasoning=False)
        parts = [(yield from reader.run(_WORDS))]
        while (yield from reader.accept(_CHANNEL, _CONSTRAIN)):
            parts.append((yield from reader.run(_WORDS)))
        header, is_whole = " ".join(parts), (yield from reader.accept(_MESSAGE))
        recipient = _RECIPIENT.search(header)
        # A header that the reply ends in has said nothing yet.
        if recipient is None and (is_whole or not (yield from reader.peek())):
            return calls.header(is_reasoning="analysis" in header.split())
        if recipient is None or not is_whole:
            raise MalformedCallError
        calls.name(recipient[1])
        yield from copy_arguments(reader, calls)
        yield from accept_closer(reader, _CALL)
        return None

    def grammar(self, writer: GrammarWriter, tools: Sequence[Tool], *, parallel: bool) -> dict[str, str]:
        """The token that ends a call also ends the reply, so there is only one."""
        middle = f"{writer.text(_CONSTRAIN)}? {writer.text('json' + _MESSAGE)}"
        call = writer.one_of(
            f"{writer.text(f'commentary to=functions.{tool.name} ')} {middle} {writer.json(tool.arguments_schema())}"
            for tool in tools
        )
        return {_CHANNEL: call}


class HarmonyFormat(ReplyFormat):
    def __init__(self) -> None:
        super().__init__(_HarmonyCalls(), None)

    def _thinking_grammar(self, writer: GrammarWriter, prompt_text: str) -> str:
        if not prompt_text.endswith(_NEXT_MESSAGE):
            return ""
        head, text = writer.text(f"{_CHANNEL}analysis{_MESSAGE}"), self._free_text(writer)
        return f"({head} {writer.through(_END, text)} {writer.text(_NEXT_MESSAGE)})?"

    def _content_lead(self, writer: GrammarWriter, prompt_text: str) -> str:
        return writer.text(f"{_CHANNEL}final{_MESSAGE}") if prompt_text.endswith(_NEXT_MESSAGE) else ""

    def _text_or_calls(
        self, writer: GrammarWriter, blocks: dict[str, str], tools: Sequence[Tool], prompt_text: str
    ) -> str:
        head = " ".join(map(writer.text, (_CHANNEL, f"commentary{_MESSAGE}")))
        text = self._free_text(writer)
        preamble = f"{head} {writer.through(_END, text)} {writer.text(_NEXT_MESSAGE)}"
        call = f"({preamble})? {writer.text(_CHANNEL)} {blocks[_CHANNEL]}"
        return writer.one_of([f"{self._content_lead(writer, prompt_text)} {text}", call])

    def _free_text(self, writer: GrammarWriter) -> str:
        return writer.text_without(*self.syntax.openers)
