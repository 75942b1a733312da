"""What every route that answers a conversation shares: from a `ChatBody` to the engine's request."""

from sennit import validation as check
from sennit.chat import Turn
from sennit.engine.connectors import HiddenStatesParams
from sennit.engine.engine import Engine
from sennit.server import prompts
from sennit.server.bodies import ChatBody
from sennit.server.call import Call
from sennit.server.settings import Settings
from sennit.server.wire import blaming


class TurnCall(Call):
    """A subclass reads each sample with a `self._turn.parser()` of its own."""

    _body: ChatBody

    def __init__(
        self, engine: Engine, settings: Settings, body: ChatBody, taps: HiddenStatesParams | None
    ) -> None:
        super().__init__(engine, settings, body, taps)
        if body.top_logprobs and not body.logprobs:
            raise check.refuse("top_logprobs", body.top_logprobs, "none, unless logprobs is true")
        max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        if self._constraint is None:
            self._constraint_field = "tools"
        chat = prompts.chat_prompt(engine.intake, body, max_tokens)
        with blaming("messages", "prompt"), blaming(self._constraint_field, "structured_outputs"):
            self._turn = Turn(engine.intake, prompts.conversation(body), self._constraint, chat)
        self._constraint = self._turn.constraint
        params = self._params(
            logprobs=body.top_logprobs if body.logprobs else None,
            **({} if max_tokens is None else {"max_tokens": max_tokens}),
        )
        with self._turn.blaming_tools(), blaming("messages", "prompt"):
            self._add_requests([self._turn.prompt], params, repeats_prompt=False)
