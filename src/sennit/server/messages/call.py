"""A reply as Anthropic's message, or as its events."""

import json
import uuid
from collections.abc import Iterator

from sennit.engine.engine import Engine
from sennit.engine.outputs import CompletionOutput
from sennit.server.block_call import Block, BlockCall
from sennit.server.messages.body import MessagesBody
from sennit.server.messages.errors import error_body
from sennit.server.settings import Settings
from sennit.server.wire import ApiError, Json

_SIGNATURE = "unsigned"  # clients send back only the thinking that has a signature
# By kind of block, the type of its deltas and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageCall(BlockCall):
    def __init__(self, engine: Engine, settings: Settings, body: MessagesBody) -> None:
        super().__init__(engine, settings, body.as_chat())
        self._max_tokens = body.max_tokens
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": settings.model_name,
        }

    def _reply(self, sample: CompletionOutput) -> Json:
        blocks = [block for block in self._blocks if block.kind != "call" or block.status == "completed"]
        if sample.finish_reason == "length":
            is_at_limit = len(sample.token_ids) >= self._max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif any(block.kind == "call" for block in blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(sample.stop_reason, str) else "end_turn"
        usage = self._usage(self.requests[0].output.num_cached_tokens, len(sample.token_ids))
        return {
            **self._head,
            "content": [_content(block, block.text) for block in blocks],
            "stop_reason": reason,
            "stop_sequence": sample.stop_reason if reason == "stop_sequence" else None,
            "usage": usage
            | {"output_tokens_details": {"thinking_tokens": self._num_reasoning_tokens(sample)}},
        }

    def _usage(self, num_cached_tokens: int, num_output_tokens: int) -> Json:
        return {
            "input_tokens": self.requests[0].num_prompt_tokens - num_cached_tokens,
            "cache_read_input_tokens": num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": num_output_tokens,
        }

    def _first_events(self) -> Iterator[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(0, 0)}
        yield {"type": "message_start", "message": self._head | empty}

    def _block_opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}

    def _block_grew(self, block: Block, text: str) -> Json:
        kind, field = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def _block_closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _last_events(self, reply: Json) -> Iterator[Json]:
        delta = {name: reply[name] for name in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": reply["usage"]}
        yield {"type": "message_stop"}

    def _idle_event(self) -> Json:
        return {"type": "ping"}

    def _error_event(self, error: ApiError) -> Json:
        return error_body(error)


def _content(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    if block.kind == "text":
        return {"type": "text", "text": text}
    arguments = json.loads(text or "{}")
    return {"type": "tool_use", "id": f"toolu_{block.call_id}", "name": block.name, "input": arguments}
