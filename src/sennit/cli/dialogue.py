"""The conversation of `sennit chat`, apart from how it is typed and shown."""

from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import Any

from sennit.chat import Conversation, Event, Turn, reply_message
from sennit.engine.engine import Engine
from sennit.engine.outputs import Delta
from sennit.engine.params import SamplingParams
from sennit.errors import PromptTooLongError

Message = dict[str, Any]

_REPLY_SHARE = 4  # one token in so many of the context is kept free for the reply


class Reply:
    """Nothing is computed, and the dialogue doesn't change, until `pieces` is read."""

    def __init__(
        self, engine: Engine, turn: Turn, params: SamplingParams, notice: str, keep: Callable[[Message], None]
    ) -> None:
        self.notice = notice  # of turns that are dropped for it
        self._engine, self._parser, self._keep = engine, turn.parser(), keep
        self._deltas: SimpleQueue[Delta | None] = SimpleQueue()
        self.request = engine.prepare(turn.prompt, params, self._deltas.put)
        self.request.future.add_done_callback(lambda _: self._deltas.put(None))

    def pieces(self) -> Generator[tuple[str, list[Event]], None, None]:
        """Each step's raw text and its meaning. If this is closed early, the dialogue keeps what came."""
        events: list[Event] = []
        try:
            self._engine.submit([self.request])
            for delta in iter(self._deltas.get, None):
                events += (new := list(self._parser.read(delta)))
                yield delta.text, new
            self.request.future.result()
        finally:
            self._engine.abort([self.request])
            if events:
                self._keep(reply_message(events))


class Dialogue:
    def __init__(self, engine: Engine, params: SamplingParams, system: str | None) -> None:
        self.engine, self.system, self._params = engine, system, params
        self.turns: list[list[Message]] = []  # each a question and its reply
        self._num_dropped = 0  # of the first turns, which the model no longer sees
        self._turn([], {"role": "user", "content": "Hi"})  # a model that can't chat is refused now

    def clear(self) -> None:
        self.turns, self._num_dropped = [], 0

    def messages(self, turns: list[list[Message]]) -> list[Message]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, *(message for turn in turns for message in turn)]

    def ask(self, text: str) -> Reply:
        """Once old turns must go, half the context is freed: each cut means computing the rest again."""
        question, context = {"role": "user", "content": text}, self.engine.max_model_len
        limit = context - min(self._params.max_tokens or context, context // _REPLY_SHARE)
        for start in range(self._num_dropped, len(self.turns)):
            try:
                turn = self._turn(self.turns[start:], question)
            except PromptTooLongError:
                pass
            else:
                if len(turn.prompt.token_ids) <= limit:
                    break
            limit = context // 2
        else:
            start, turn = len(self.turns), self._turn([], question)

        def keep(answer: Message) -> None:
            self._num_dropped = start
            self.turns.append([question, answer])

        count = start - self._num_dropped
        dropped = "the oldest turn was" if count == 1 else f"the {count} oldest turns were"
        notice = f"the context of {context:,} tokens is full, so {dropped} dropped" if count else ""
        return Reply(self.engine, turn, self._params, notice, keep)

    def _turn(self, turns: list[list[Message]], question: Message) -> Turn:
        return Turn(self.engine.intake, Conversation(messages=[*self.messages(turns), question]))
