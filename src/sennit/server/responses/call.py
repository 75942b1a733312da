"""A reply as a response with its items, or as their events."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator

from sennit import validation as check
from sennit.engine.engine import Engine
from sennit.engine.outputs import CompletionOutput
from sennit.server import wire
from sennit.server.block_call import Block, BlockCall
from sennit.server.responses.body import ResponsesBody
from sennit.server.responses.items import ToolsItem, seal
from sennit.server.responses.store import Recall, Record, ResponseStore
from sennit.server.responses.tools import Offer
from sennit.server.settings import BYTES_PER_BODY_BYTE, Settings
from sennit.server.wire import ApiError, Json

# By kind of block, the start of its item's id, and of the types of the events that carry its text.
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseCall(BlockCall):
    def __init__(self, engine: Engine, settings: Settings, body: ResponsesBody, store: ResponseStore) -> None:
        recall = Recall(store, body, settings.max_body_bytes)
        added = [tool for item in body.input if isinstance(item, ToolsItem) for tool in item.tools]
        offer = Offer([*body.tools, *added])
        super().__init__(engine, settings, body.as_chat(recall.messages, list(offer.chat_tools.values())))
        self.num_bytes += BYTES_PER_BODY_BYTE * recall.num_bytes
        self._store = store if body.store else None
        self._messages = wire.encode(recall.messages) if body.store else b""
        self._names, self._seals_reasoning = offer.names, "reasoning.encrypted_content" in body.include
        self._serial, self._sequence_numbers = uuid.uuid4().hex, itertools.count()
        params = self.requests[0].params
        self._head: Json = {
            "id": f"resp_{self._serial}",
            "object": "response",
            "created_at": int(time.time()),
            "model": settings.model_name,
            "status": "in_progress",
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "output": [],
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": offer.shown,
            **body.echo(),
        }
        for field in ("tools", "text"):
            try:
                wire.encode(self._head[field])
            except ValueError:  # 1e999 was read as infinity
                raise check.refuse(field, self._head[field], "a schema whose numbers are finite") from None

    def _reply(self, sample: CompletionOutput) -> Json:
        request, is_cut_off = self.requests[0], sample.finish_reason == "length"
        response: Json = self._head | {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": list(map(self._item, self._blocks)),
            "usage": {
                "input_tokens": request.num_prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": request.output.num_cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": len(sample.token_ids),
                "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens(sample)},
                "total_tokens": request.num_prompt_tokens + len(sample.token_ids),
            },
        }
        if self._store is not None:
            items = {item["id"]: wire.encode(item) for item in response["output"]}
            self._store.add(response["id"], Record(wire.encode(response), self._messages, items))
        return response

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": block.status}
        if block.kind == "call":
            call = {"call_id": f"call_{block.call_id}", **self._names[block.name], "arguments": block.text}
            return {"type": "function_call", **item, **call}
        content = [_part(block)] if block.pieces else []
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": content}
        sealed = {"encrypted_content": seal(block.text)} if self._seals_reasoning and content else {}
        return {"type": "reasoning", **item, "summary": [], "content": content, **sealed}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._serial}{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else {**place, "content_index": 0}

    def _text_event(self, block: Block, stage: str, **fields: str) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        return {"type": f"{_EVENTS[block.kind]}.{stage}", **self._place(block), **fields, **logprobs}

    def _encode(self, events: Iterable[Json]) -> bytes:
        return super()._encode(event | {"sequence_number": next(self._sequence_numbers)} for event in events)

    def _first_events(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._head}
        yield self._idle_event()

    def _block_opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block)}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._place(block), "part": _part(block)}

    def _block_grew(self, block: Block, text: str) -> Json:
        return self._text_event(block, "delta", delta=text)

    def _block_closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._text_event(block, "done", name=self._names[block.name]["name"], arguments=block.text)
        else:
            yield self._text_event(block, "done", text=block.text)
            yield {"type": "response.content_part.done", **self._place(block), "part": _part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def _last_events(self, reply: Json) -> Iterator[Json]:
        yield {"type": f"response.{reply['status']}", "response": reply}

    def _idle_event(self) -> Json:
        return {"type": "response.in_progress", "response": self._head}

    def _error_event(self, error: ApiError) -> Json:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failure = {"status": "failed", "error": {"code": code, "message": str(error), "param": error.param}}
        output = list(map(self._item, self._blocks))
        return {"type": "response.failed", "response": {**self._head, **failure, "output": output}}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
