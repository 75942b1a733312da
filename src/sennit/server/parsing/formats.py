"""Tells from a chat template how its model writes reasoning and tool calls."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from sennit import validation as check
from sennit.engine.structured import StructuredOutputsParams, json_expression
from sennit.server.parsing.grammar import GrammarWriter
from sennit.server.parsing.json_calls import JsonArray, JsonInTags, KimiSections, MistralArgs
from sennit.server.parsing.llama_calls import LlamaJson, LlamaPythonic
from sennit.server.parsing.parser import ReplyParser, Thinking
from sennit.server.parsing.syntax import CallSyntax
from sennit.server.parsing.tools import read_tools
from sennit.server.parsing.xml_calls import QwenXml
from sennit.text import Tokenizer

# The first row whose signs are all in the template.
_SYNTAXES: tuple[tuple[tuple[str, ...], CallSyntax], ...] = (
    (("<tool_call>", "<function="), QwenXml()),
    (("<tool_call>",), JsonInTags()),
    (("<|tool_calls_section_begin|>",), KimiSections()),
    (("tool_declare",), KimiSections()),
    (("[TOOL_CALLS]", "[CALL_ID]"), MistralArgs(has_ids=True)),
    (("[TOOL_CALLS]", "[ARGS]"), MistralArgs(has_ids=False)),
    (("[TOOL_CALLS]",), JsonArray("[TOOL_CALLS]")),
    (("<|tool_call|>", "<|start_of_role|>"), JsonArray("<|tool_call|>")),
    (("func_name1(",), LlamaPythonic()),
    (("ipython", '"parameters"'), LlamaJson()),
)
_THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
# What ends a turn in a prompt: <|im_end|> with either width of bar, </s>, <end_of_turn> or [/INST].
_TURN_MARKER = re.compile(r"<[|\uff5c]|</s>|<\w+_\w+>|\[/[A-Z_]+\]")


class ReplyFormat:
    """How one model writes its replies. Threads may share one."""

    def __init__(self, syntax: CallSyntax | None, thinking_tags: tuple[str, str] | None) -> None:
        self._syntax = syntax or JsonInTags()
        self._thinking_tags = thinking_tags
        self.supports_tools = syntax is not None
        # These must reach the parser as text, even where the tokenizer counts them as special.
        self.special_markers = (*self._syntax.openers, *self._syntax.other_markers, *(thinking_tags or ()))

    @staticmethod
    @lru_cache(maxsize=16)
    def detect(chat_template_source: str) -> "ReplyFormat":
        source = chat_template_source.replace('\\"', '"')
        return ReplyFormat(
            next((syntax for signs, syntax in _SYNTAXES if all(sign in source for sign in signs)), None),
            next((tags for tags in _THINKING_TAGS if any(tag in source for tag in tags)), None),
        )

    def parser(self, tools: Sequence[Mapping[str, Any]] | None, prompt_text: str) -> ReplyParser:
        """A parser for one reply. Only a call to one of `tools` is a call."""
        return ReplyParser(self._syntax, read_tools(tools), self._thinking(prompt_text))

    def grammar(
        self,
        tools: Sequence[Mapping[str, Any]],
        forced_name: str | None,
        parallel: bool,
        prompt_text: str,
        tokenizer: Tokenizer,
        content: StructuredOutputsParams | None = None,
    ) -> StructuredOutputsParams:
        """Reasoning, if the model thinks, and then calls or else `content`. A forced tool is called once."""
        offered = read_tools(tools)
        if not offered:
            raise check.refuse("tools", tools, "at least one tool, since tool_choice asks for a call")
        if forced_name is not None and forced_name not in offered:
            raise check.refuse("tool_choice", forced_name, "the name of one of the tools")
        chosen = list(offered.values()) if forced_name is None else [offered[forced_name]]
        for tool in chosen:  # some formats take a schema apart, so refuse one that isn't JSON first
            json_expression(tool.schema, {})
        writer = GrammarWriter(tokenizer)
        calls = self._syntax.grammar(writer, chosen, parallel and forced_name is None)
        answer = calls if content is None else writer.one_of([calls, writer.nested(content)])
        return writer.finish(f"{self._thinking_grammar(writer, prompt_text)} {answer}")

    def after_reasoning(
        self, params: StructuredOutputsParams, prompt_text: str, tokenizer: Tokenizer
    ) -> StructuredOutputsParams:
        """Apply `params` to the content alone. The result of `grammar` doesn't need this."""
        writer = GrammarWriter(tokenizer)
        thinking = self._thinking_grammar(writer, prompt_text)
        return writer.finish(f"{thinking} {writer.nested(params)}") if thinking else params

    def _thinking(self, prompt_text: str) -> Thinking | None:
        """None if the reply can't think. Only tags in the prompt's last, open turn count."""
        if self._thinking_tags is None:
            return None
        opener, closer = self._thinking_tags
        position, tag = max((prompt_text.rfind(tag), tag) for tag in self._thinking_tags)
        if position < 0 or _TURN_MARKER.search(prompt_text, position + len(tag)):
            return Thinking(opener, closer, is_open=False)
        return Thinking(opener, closer, is_open=True) if tag == opener else None

    def _thinking_grammar(self, writer: GrammarWriter, prompt_text: str) -> str:
        if (thinking := self._thinking(prompt_text)) is None:
            return ""
        rest = rf"{writer.through(thinking.closer)} /\n\n?/?"
        return rest if thinking.is_open else f"({writer.marker(thinking.opener)} {rest})?"
