"""What Responses and Messages share on the way out: a reply is a list of blocks, streamed one by one."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

from sennit.chat import CallAbandoned, CallArguments, CallStart, Content, Event, Reasoning, ToolCall
from sennit.engine.engine import Engine
from sennit.engine.outputs import CompletionOutput, Delta
from sennit.server import wire
from sennit.server.bodies import ChatBody
from sennit.server.settings import Settings
from sennit.server.turn_call import TurnCall
from sennit.server.wire import ApiError, Json, Lazy

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""  # of the function
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockCall(TurnCall):
    """A subclass says how the whole reply looks, and which events tell of each change to a block."""

    def __init__(self, engine: Engine, settings: Settings, body: ChatBody) -> None:
        super().__init__(engine, settings, body, None)
        self._parser = self._turn.parser()
        self._blocks: list[Block] = []

    def lazy_response(self) -> Lazy:
        [sample] = self.result(self.requests[0]).outputs
        whole = Delta(0, sample.text, sample.token_ids, None, sample.finish_reason)
        for _ in self._advance(_without_abandoned_calls(self._parser.read(whole)), sample.finish_reason):
            pass
        return Lazy(self._reply(sample))

    def opening(self) -> bytes:
        return self._encode(self._first_events())

    def events(self, position: int, delta: Delta) -> bytes:
        return self._encode(self._advance(self._parser.read(delta), delta.finish_reason))

    def keep_alive(self) -> bytes:
        return self._encode([self._idle_event()])

    def closing(self, error: ApiError | None) -> bytes:
        if error is not None:
            return self._encode([self._error_event(error)])
        return self._encode(self._last_events(self._reply(self.requests[0].output.outputs[0])))

    @abstractmethod
    def _reply(self, sample: CompletionOutput) -> Json:
        """Called once, when all the blocks are closed."""

    @abstractmethod
    def _first_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def _block_opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _block_grew(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _block_closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _last_events(self, reply: Json) -> Iterator[Json]: ...

    @abstractmethod
    def _idle_event(self) -> Json:
        """Some agents give up on a stream that has only comments for minutes, as in a long prefill."""

    @abstractmethod
    def _error_event(self, error: ApiError) -> Json: ...

    def _encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(wire.event(event, name=event["type"]) for event in events)

    def _num_reasoning_tokens(self, sample: CompletionOutput) -> int:
        """Those up to the reasoning's last character."""
        if not self._blocks or self._blocks[0].kind != "reasoning":
            return 0
        reasoning = self._blocks[0].text.encode(errors="replace")
        pieces = list(map(self._speller.bytes, sample.token_ids))
        end = max(b"".join(pieces).find(reasoning), 0) + len(reasoning)
        return min(bisect_left(list(accumulate(map(len, pieces))), end) + 1, len(pieces))

    def _advance(self, events: Iterable[Event], finish_reason: str | None) -> Iterator[Json]:
        for event in events:
            match event:
                case Reasoning(text) | Content(text) if text:
                    kind: Kind = "reasoning" if isinstance(event, Reasoning) else "text"
                    if self._open_block is None or self._open_block.kind != kind:
                        yield from self._open(Block(len(self._blocks), kind))
                    yield self._grow(text)
                case CallStart():
                    yield from self._open(Block(len(self._blocks), "call", event.id, event.name))
                case CallArguments(text) if text:
                    yield self._grow(text)
                case ToolCall() | CallAbandoned():
                    yield from self._close(is_whole=isinstance(event, ToolCall))
        if finish_reason is not None:
            yield from self._close(is_whole=finish_reason != "length")

    @property
    def _open_block(self) -> Block | None:
        return self._blocks[-1] if self._blocks and self._blocks[-1].status == "in_progress" else None

    def _open(self, block: Block) -> Iterator[Json]:
        yield from self._close(is_whole=True)
        self._blocks.append(block)
        yield from self._block_opened(block)

    def _grow(self, text: str) -> Json:
        self._blocks[-1].pieces.append(text)
        return self._block_grew(self._blocks[-1], text)

    def _close(self, *, is_whole: bool) -> Iterator[Json]:
        if (block := self._open_block) is not None:
            block.status = "completed" if is_whole else "incomplete"
            yield from self._block_closed(block)


def _without_abandoned_calls(events: Iterable[Event]) -> Iterator[Event]:
    """Only a stream has to show a call before it is known to be whole."""
    for event in events:
        if isinstance(event, ToolCall):
            yield from (CallStart(event.id, event.name), CallArguments(event.arguments), event)
        elif isinstance(event, Reasoning | Content):
            yield event
