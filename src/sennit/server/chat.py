"""/v1/chat/completions"""

import secrets
import string
from dataclasses import replace

from sennit import validation as check
from sennit.engine.connectors import HiddenStatesParams
from sennit.engine.engine import Engine
from sennit.engine.outputs import Delta
from sennit.engine.request import Request
from sennit.errors import ConstraintError, InvalidArgumentError
from sennit.server.bodies import ChatBody, NamedTool
from sennit.server.call import Call
from sennit.server.logprobs import chat_logprobs, ranked_logprobs
from sennit.server.parsing import Content, Reasoning, ReplyParser
from sennit.server.prompts import chat_prompt, reply_format, tool_schemas
from sennit.server.settings import Settings
from sennit.server.wire import Json, blaming


class ChatCall(Call):
    _ID_PREFIX = "chatcmpl"
    _OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"
    _body: ChatBody

    def __init__(
        self, engine: Engine, settings: Settings, body: ChatBody, taps: HiddenStatesParams | None
    ) -> None:
        super().__init__(engine, settings, body, taps)
        self._format = reply_format(engine.intake, body)
        self._messages: dict[int, _Message] = {}  # of the choices that have begun
        self._has_sent_prompt = False
        if body.top_logprobs and not body.logprobs:
            raise check.refuse("top_logprobs", body.top_logprobs, "none, unless logprobs is true")
        max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        self._tools = self._callable_tools()
        prompt = chat_prompt(engine.intake, body, max_tokens)
        self._prompt_text = prompt.text or ""
        self._constrain()
        params = self._params(
            logprobs=body.top_logprobs if body.logprobs else None,
            **({} if max_tokens is None else {"max_tokens": max_tokens}),
        )
        ids = map(engine.intake.need_tokenizer("chat").backend.token_to_id, self._format.special_markers)
        prompt = replace(prompt, kept_tokens=frozenset(token for token in ids if token is not None))
        try:
            with blaming("messages", "prompt"):
                self._add_requests([prompt], params, repeats_prompt=False)
        except ConstraintError as error:
            raise (None if error.is_limit else self._faulty_tool()) or error from None

    def _faulty_tool(self) -> ConstraintError | None:
        """The first tool whose call can't be enforced, if that is why the whole grammar failed."""
        choice, intake = self._body.tool_choice, self._engine.intake
        tokenizer = intake.need_tokenizer("chat")

        def failure(tools: list[Json]) -> ConstraintError | None:
            try:
                intake.grammars.compile(self._format.grammar(tools, None, False, "", tokenizer), tokenizer)
            except ConstraintError as error:
                return error
            return None

        suspects = self._tools or []
        if isinstance(choice, NamedTool):
            suspects = [tool for tool in suspects if tool["function"]["name"] == choice.function.name]
        while len(suspects) > 1:
            half = len(suspects) // 2
            suspects = suspects[:half] if failure(suspects[:half]) else suspects[half:]
        if not suspects or (error := failure(suspects)) is None:
            return None
        named = ConstraintError(f"the tool {suspects[0]['function']['name']!r:.60}", error.cause)
        named.argument = "tools"
        return named

    def _callable_tools(self) -> list[Json] | None:
        body, choice = self._body, self._body.tool_choice
        if choice == "none" or (choice == "auto" and not body.tools):
            return None
        names = [tool.function.name for tool in body.tools]
        if not names or (isinstance(choice, NamedTool) and choice.function.name not in names):
            found = choice.function.name if isinstance(choice, NamedTool) else choice
            raise check.refuse("tool_choice", found, "a request whose tools hold such a function")
        if self._constraint is not None and choice != "auto":
            raise InvalidArgumentError(
                f"tool_choice forces a call and {self._constraint_field} forces content; expected one of them",
                "tool_choice",
            )
        return tool_schemas(body)

    def _constrain(self) -> None:
        body, choice, tokenizer = (
            self._body,
            self._body.tool_choice,
            self._engine.intake.need_tokenizer("chat"),
        )
        content, tools, prompt_text = self._constraint, self._tools, self._prompt_text
        if content is None:
            self._constraint_field = "tools"
        with blaming(self._constraint_field, "structured_outputs"):
            if tools is not None and (choice != "auto" or content is not None):
                name = choice.function.name if isinstance(choice, NamedTool) else None
                self._constraint = self._format.grammar(
                    tools, name, body.parallel_tool_calls, prompt_text, tokenizer, content
                )
            elif content is not None:
                self._constraint = self._format.after_reasoning(content, prompt_text, tokenizer)

    def _choice(self, index: int, request: Request, delta: Delta) -> Json | None:
        body = self._body
        if is_first := index not in self._messages:
            parser = self._format.parser(self._tools, self._prompt_text)
            self._messages[index] = _Message(parser, body.parallel_tool_calls)
        message = self._messages[index]
        fields = message.extend(delta)
        if not (fields or is_first or delta.finish_reason or body.logprobs or body.return_token_ids):
            return None
        if is_first:
            content = None if "tool_calls" in fields else ""
            fields = {"role": "assistant", "content": content, **fields}
        if not body.stream:
            for call in fields.get("tool_calls", ()):
                del call["index"]
        choice = {
            "index": index,
            "delta" if body.stream else "message": fields,
            "logprobs": chat_logprobs(self._speller, delta.logprobs or ()) if body.logprobs else None,
            **self._ending(request, delta),
        }
        if message.num_calls and delta.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _top_fields(self) -> Json:
        fields: Json = {}
        output = self.requests[0].output
        if self._body.return_token_ids and not self._has_sent_prompt:
            fields["prompt_token_ids"], self._has_sent_prompt = output.prompt_token_ids, True
        if output.prompt_logprobs is not None:
            fields["prompt_logprobs"] = ranked_logprobs(output.prompt_logprobs)
        return fields


class _Message:
    """One choice's text, sorted into reasoning, content and tool calls."""

    def __init__(self, parser: ReplyParser, parallel_calls: bool) -> None:
        self.num_calls = 0
        self._parser, self._parallel_calls = parser, parallel_calls

    def extend(self, delta: Delta) -> Json:
        """The fields that the delta adds to."""
        events = self._parser.push(delta.text)
        if delta.finish_reason is not None:
            events = events + self._parser.finish()
        fields: Json = {}
        for event in events:
            if isinstance(event, Content):
                fields["content"] = fields.get("content", "") + event.text
            elif isinstance(event, Reasoning):  # clients differ on which name they read
                fields["reasoning_content"] = fields["reasoning"] = fields.get("reasoning", "") + event.text
            elif self._parallel_calls or not self.num_calls:
                function = {"name": event.name, "arguments": event.arguments_json_text}
                fields.setdefault("tool_calls", []).append(
                    {"index": self.num_calls, "id": _call_id(), "type": "function", "function": function}
                )
                self.num_calls += 1
        return fields


def _call_id() -> str:
    """Mistral's templates take back only ids of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
