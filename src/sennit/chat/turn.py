"""One turn of the assistant: its prompt, what constrains its reply, and how that reply is read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from sennit import validation as check
from sennit.chat.conversation import Conversation, render
from sennit.chat.events import Content, reply_message
from sennit.chat.parsing import ReplyParser, detect_format
from sennit.chat.parsing.tools import Tool, read_tools
from sennit.engine.intake import Intake
from sennit.engine.outputs import CompletionOutput, Delta
from sennit.engine.params import SamplingParams
from sennit.engine.request import Prompt
from sennit.engine.structured import StructuredOutputsParams
from sennit.errors import ConstraintError, InvalidArgumentError
from sennit.text import ChatPrompt
from sennit.text.messages import clean_tools

_CHOICES = '"none", "auto", "required", or {"type": "function", "function": {"name": ...}}'


def chat_prompt(intake: Intake, conversation: Conversation, chat: ChatPrompt | None = None) -> Prompt:
    """For a caller that doesn't read the reply. `chat` is as for `Turn`."""
    chat = chat or render(intake.bounded_tokenizer("chat"), conversation)
    token_ids = intake.checks.token_ids(chat.token_ids)
    return Prompt(token_ids, chat.text, chat.boundaries, conversation.cache_salt, is_chat=True)


class Turn:
    """Generate from `prompt` under `constraint`, and give each sample a `parser`.

    `content` constrains the reply's text, after any reasoning. `chat` is the rendered conversation, for a
    caller that has cut it short.
    """

    def __init__(
        self,
        intake: Intake,
        conversation: Conversation,
        content: StructuredOutputsParams | None = None,
        chat: ChatPrompt | None = None,
    ) -> None:
        intake.require_generation()
        self._intake, self._tokenizer = intake, intake.need_tokenizer("chat")
        self._format = detect_format(conversation.template(self._tokenizer))
        prompt = chat_prompt(intake, conversation, chat)
        markers = map(self._tokenizer.backend.token_to_id, self._format.special_markers)
        self.prompt = replace(prompt, kept_tokens=frozenset(token for token in markers if token is not None))
        self._prompt_text = prompt.text or ""
        mode, self._tools = _callable_tools(conversation)
        self._parallel = conversation.parallel_tool_calls and mode != "function"
        self._constrained_tools: list[Tool] = []
        self._is_forced = mode in ("required", "function")
        self.constraint = self._constraint(content)

    def parser(self) -> ReplyParser:
        # A grammar doesn't reach into the thinking, so a call there could break its tool's schema.
        counts_drafts = not self._constrained_tools
        return self._format.parser(
            self._tools, self._prompt_text, parallel=self._parallel, counts_drafts=counts_drafts
        )

    def sampling_params(self, given: SamplingParams | None) -> SamplingParams | None:
        """A library caller's parameters, with `constraint`. One of their own applies to the whole reply."""
        if self.constraint is None or not isinstance(given, SamplingParams | None):
            return given
        if given is not None and given.structured_outputs is not None:
            self._refuse_forced_content()
            return given
        return replace(given or self._intake.default_params(), structured_outputs=self.constraint)

    def message(self, sample: CompletionOutput, given: SamplingParams | None) -> dict[str, Any]:
        """A finished sample as the assistant's message. `given` is what `sampling_params` took."""
        if given is not None and given.structured_outputs is not None:
            return reply_message([Content(sample.text)])
        whole = Delta(sample.index, sample.text, sample.token_ids, None, sample.finish_reason)
        return reply_message(self.parser().read(whole))

    @contextmanager
    def blaming_tools(self) -> Iterator[None]:
        """If `constraint` fails to compile in the block because of one tool, the error names it."""
        try:
            yield
        except ConstraintError as error:
            raise (None if error.is_limit else self._faulty_tool()) or error from None

    def _refuse_forced_content(self) -> None:
        if self._is_forced:
            raise InvalidArgumentError(
                "tool_choice forces a call and structured output forces content; expected one of them",
                "tool_choice",
            )

    def _constraint(self, content: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        tools = list(self._tools.values())
        if content is not None:
            self._refuse_forced_content()
        if allows_text := not self._is_forced and content is None:
            if not any(tool.is_strict for tool in tools):
                return None
            tools = [replace(tool, is_enforced=tool.is_strict) for tool in tools]
        elif content is not None and not tools:
            return self._format.after_reasoning(content, self._prompt_text, self._tokenizer)
        self._constrained_tools = tools
        return self._format.grammar(
            self._tokenizer,
            self._prompt_text,
            tools,
            parallel=self._parallel,
            content=content,
            allows_text=allows_text,
        )

    def _faulty_tool(self) -> ConstraintError | None:
        def failure(tools: list[Tool]) -> ConstraintError | None:
            grammar = self._format.grammar(self._tokenizer, "", tools, parallel=False)
            try:
                self._intake.grammars.compile(grammar, self._tokenizer)
            except ConstraintError as error:
                return error
            return None

        suspects = self._constrained_tools
        while len(suspects) > 1:
            half = len(suspects) // 2
            suspects = suspects[:half] if failure(suspects[:half]) else suspects[half:]
        if not suspects or (error := failure(suspects)) is None:
            return None
        named = ConstraintError(f"the tool {suspects[0].name!r:.60}", error.cause)
        named.argument = "tools"
        return named


def _callable_tools(conversation: Conversation) -> tuple[str, dict[str, Tool]]:
    """The kind of choice, and the tools that it leaves. The prompt shows all, so its start stays in the cache."""
    tools, choice = read_tools(clean_tools(conversation.tools)), conversation.tool_choice
    match choice:
        case "none":
            return "none", {}
        case "auto" | "required":
            mode, names = str(choice), list(tools)
        case {"function": {"name": str(name)}}:
            mode, names = "function", [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}} if all(
            isinstance(tool, Mapping) for tool in allowed
        ):
            names = list(read_tools(allowed))
        case _:
            raise check.refuse("tool_choice", choice, _CHOICES)
    missing = [name for name in names if name not in tools]
    if missing or (mode != "auto" and not names):
        found = missing[0] if missing else mode
        raise check.refuse("tool_choice", found, "a request whose tools hold such a function")
    return mode, {name: tools[name] for name in names}
