"""How one model writes its replies: a parser for them, and grammars for their parts."""

import re
from collections.abc import Mapping, Sequence

from sennit.chat.parsing.grammar import GrammarWriter
from sennit.chat.parsing.json_calls import PromptedJson
from sennit.chat.parsing.parser import ReplyParser, Thinking
from sennit.chat.parsing.syntax import CallSyntax
from sennit.chat.parsing.tools import Tool
from sennit.engine.structured import StructuredOutputsParams, json_expression, literal
from sennit.text import Tokenizer

# What ends a turn in a prompt: <|im_end|> with either width of bar, </s>, <end_of_turn> or [/INST].
_TURN_MARKER = re.compile(r"<[|\uff5c]|</s>|<\w+_\w+>|\[/[A-Z_]+\]")


class ReplyFormat:
    """Without a `syntax` of the model's own, calls are JSON in tags. Threads may share one."""

    def __init__(self, syntax: CallSyntax | None, thinking_tags: tuple[str, str] | None) -> None:
        self.syntax = syntax or PromptedJson()
        self.is_native = syntax is not None
        self._thinking_tags = thinking_tags
        # These must reach the parser as text, even where the tokenizer counts them as special.
        thinking_markers = (tag.removesuffix("thought") for tag in thinking_tags or ())
        self.special_markers = (*self.syntax.openers, *self.syntax.other_markers, *thinking_markers)

    def parser(
        self,
        tools: Mapping[str, Tool],
        prompt_text: str,
        *,
        parallel: bool = True,
        counts_drafts: bool = True,
    ) -> ReplyParser:
        """A parser for one reply. Only a call to one of `tools` is a call."""
        thinking = self._thinking(prompt_text)
        return ReplyParser(self.syntax, tools, thinking, parallel=parallel, counts_drafts=counts_drafts)

    def grammar(
        self,
        tokenizer: Tokenizer,
        prompt_text: str,
        tools: Sequence[Tool],
        *,
        parallel: bool,
        content: StructuredOutputsParams | None = None,
        allows_text: bool = False,
    ) -> StructuredOutputsParams:
        """Reasoning, if the model thinks, and then calls or else `content`.

        With `allows_text` the reply is any text, and calls may follow it.
        """
        for tool in tools:  # some formats take a schema apart, so refuse one that isn't JSON first
            json_expression(tool.arguments_schema(), {})
        writer = GrammarWriter(tokenizer, self.special_markers)
        blocks = self.syntax.grammar(writer, tools, parallel=parallel)
        if allows_text:
            answer = self._text_or_calls(writer, blocks, tools, prompt_text)
        else:
            opener, rest = next(iter(blocks.items()))
            answer = f"{writer.text(opener)} {rest}"
            if content is not None:
                lead = self._content_lead(writer, prompt_text)
                answer = writer.one_of([answer, f"{lead} {writer.nested(content)}"])
        return writer.finish(f"{self._thinking_grammar(writer, prompt_text)} {answer}")

    def after_reasoning(
        self, params: StructuredOutputsParams, prompt_text: str, tokenizer: Tokenizer
    ) -> StructuredOutputsParams:
        """Apply `params` to the content alone. The result of `grammar` doesn't need this."""
        writer = GrammarWriter(tokenizer, self.special_markers)
        if not (thinking := self._thinking_grammar(writer, prompt_text)):
            return params
        return writer.finish(f"{thinking} {self._content_lead(writer, prompt_text)} {writer.nested(params)}")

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
        return rest if thinking.is_open else rf'("\n"? {writer.text(thinking.opener)} {rest})?'

    def _content_lead(self, writer: GrammarWriter, prompt_text: str) -> str:
        """An expression for what introduces the content."""
        return ""

    def _text_or_calls(
        self, writer: GrammarWriter, blocks: dict[str, str], tools: Sequence[Tool], prompt_text: str
    ) -> str:
        """The text can hold nothing that the parser would take for a call, or for thinking before one."""
        starts = [self.syntax.bare_start(tools)]
        if (thinking := self._thinking(prompt_text)) and not thinking.is_open:
            starts.append(rf"/\s*/ {literal(thinking.opener)}")
        text = writer.text_without(*self.syntax.openers, start=" | ".join(filter(None, starts)))
        calls = (
            f"{writer.through(opener, text) if opener else ''} {rest}" for opener, rest in blocks.items()
        )
        return writer.one_of([text, *calls])
