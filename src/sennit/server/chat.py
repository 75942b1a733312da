"""/v1/chat/completions"""

from collections.abc import Iterable

from sennit.chat import Content, Event, Reasoning, ReplyParser, ToolCall
from sennit.engine.connectors import HiddenStatesParams
from sennit.engine.engine import Engine
from sennit.engine.outputs import Delta
from sennit.engine.request import Request
from sennit.server.bodies import ChatBody
from sennit.server.choices import ChoicesCall
from sennit.server.logprobs import chat_logprobs, ranked_logprobs
from sennit.server.settings import Settings
from sennit.server.turn_call import TurnCall
from sennit.server.wire import Json

# vLLM's messages always have these, so its clients read them without looking.
_MESSAGE_FIELDS = ("refusal", "reasoning", "reasoning_content")


class ChatCall(TurnCall, ChoicesCall):
    _ID_PREFIX = "chatcmpl"
    _OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self, engine: Engine, settings: Settings, body: ChatBody, taps: HiddenStatesParams | None
    ) -> None:
        super().__init__(engine, settings, body, taps)
        self._parsers: dict[int, ReplyParser] = {}  # of the choices that have begun
        self._has_sent_prompt = False

    def _choice(self, index: int, request: Request, delta: Delta) -> Json | None:
        body = self._body
        if is_first := index not in self._parsers:
            self._parsers[index] = self._turn.parser()
        parser = self._parsers[index]
        fields = _message_fields(parser.read(delta))
        if not (fields or is_first or delta.finish_reason or body.logprobs or body.return_token_ids):
            return None
        if is_first:
            content = None if "tool_calls" in fields else ""
            fields = {"role": "assistant", "content": content, **fields}
        if not body.stream:
            for call in fields.get("tool_calls", ()):
                del call["index"]
            fields = fields | {name: None for name in _MESSAGE_FIELDS if name not in fields}
        choice = {
            "index": index,
            "delta" if body.stream else "message": fields,
            "logprobs": chat_logprobs(self._speller, delta.logprobs or ()) if body.logprobs else None,
            **self._ending(request, delta),
        }
        if parser.num_calls and delta.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        choice["token_ids"] = delta.token_ids if body.return_token_ids else None
        return choice

    def _top_fields(self) -> Json:
        fields: Json = {} if self.is_stream else dict.fromkeys(("prompt_token_ids", "prompt_logprobs"))
        output = self.requests[0].output
        if self._body.return_token_ids and not self._has_sent_prompt:
            fields["prompt_token_ids"], self._has_sent_prompt = output.prompt_token_ids, True
        if output.prompt_logprobs is not None:
            fields["prompt_logprobs"] = ranked_logprobs(output.prompt_logprobs)
        return fields


def _message_fields(events: Iterable[Event]) -> Json:
    """A call is sent only when it is whole, since this dialect has no way to take one back."""
    fields: Json = {}
    for event in events:
        if isinstance(event, Content):
            fields["content"] = fields.get("content", "") + event.text
        elif isinstance(event, Reasoning):  # clients differ on which name they read
            fields["reasoning_content"] = fields["reasoning"] = fields.get("reasoning", "") + event.text
        elif isinstance(event, ToolCall):
            fields.setdefault("tool_calls", []).append({"index": event.index, **event.as_json()})
    return fields
