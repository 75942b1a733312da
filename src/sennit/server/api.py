"""The endpoints as plain functions from parsed JSON, with no HTTP and no event loop."""

import reprlib
import time
from typing import Any, TypeVar

from sennit import validation as check
from sennit.engine.allowance import OverAllowanceError, allowance
from sennit.engine.engine import Engine
from sennit.errors import InvalidArgumentError
from sennit.server import prompts
from sennit.server.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from sennit.server.call import Call
from sennit.server.chat import ChatCall
from sennit.server.completions import CompletionCall
from sennit.server.hidden import HiddenStatesPolicy
from sennit.server.messages.body import CountTokensBody, MessagesBody
from sennit.server.messages.call import MessageCall
from sennit.server.pooling import EmbeddingBody, EmbeddingCall, RerankBody, RerankCall
from sennit.server.responses.body import ResponsesBody
from sennit.server.responses.call import ResponseCall
from sennit.server.responses.store import ResponseStore
from sennit.server.settings import Settings, max_stored_bytes, memory_share
from sennit.server.wire import ApiError, Json, blaming, renaming

Parsed = TypeVar("Parsed", bound=Body)


class Api:
    """Threads may share one. `ApiError.of` gives the status and body for whatever a method raises."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._intake, self._settings = engine, engine.intake, settings
        self._intake.default_params()  # a bad generation_config fails now, not at every request
        self._hidden = HiddenStatesPolicy(engine, settings)
        weight_bytes = engine.token_cost(1).weight_bytes
        self.memory_share = memory_share(weight_bytes)
        self.store = ResponseStore(max_stored_bytes(weight_bytes))
        self._created = int(time.time())

    def completion(self, given: Any) -> Call:
        with renaming(CompletionBody.spellings(given)):
            body = self._parse(CompletionBody, given)
            self._check_count(len(prompts.as_batch(body.prompt)), body.n)
            return CompletionCall(self._engine, self._settings, body, self._hidden.params(body))

    def chat(self, given: Any) -> Call:
        with renaming(ChatBody.spellings(given)):
            body = self._parse(ChatBody, given)
            self._check_count(1, body.n)
            return ChatCall(self._engine, self._settings, body, self._hidden.params(body))

    def response(self, given: Any) -> Call:
        body = self._parse(ResponsesBody, given)
        with renaming(body.CHAT_NAMES):
            return ResponseCall(self._engine, self._settings, body, self.store)

    def message(self, given: Any) -> Call:
        with renaming(MessagesBody.spellings(given)):
            body = self._parse(MessagesBody, given)
            with renaming(body.chat_names):
                return MessageCall(self._engine, self._settings, body)

    def count_tokens(self, given: Any) -> Json:
        body = self._parse(CountTokensBody, given).as_chat()
        return {"input_tokens": len(prompts.render(self._intake, body, body.messages).token_ids)}

    def embedding(self, given: Any) -> Call:
        body = self._parse(EmbeddingBody, given)
        with blaming("input", "prompt"):
            self._check_count(len(body.inputs), 1)
        return EmbeddingCall(self._engine, self._settings, body)

    def rerank(self, given: Any) -> Call:
        body = self._parse(RerankBody, given)
        with blaming("documents", "prompt"):
            self._check_count(len(body.documents), 1)
        return RerankCall(self._engine, self._settings, body)

    def render(self, given: Any) -> Json:
        body = self._parse(ChatBody, given)
        token_ids = prompts.render(self._intake, body, body.messages).token_ids
        return {
            "model": self._settings.model_name,
            "token_ids": prompts.truncate(self._intake, body, token_ids, 0),
        }

    def tokenize(self, given: Any) -> Json:
        body = self._parse(TokenizeBody, given)
        bounded = prompts.roomy_tokenizer(self._intake, "/tokenize")
        if body.prompt is not None and body.messages is None:
            with blaming("prompt"):
                tokens = bounded.encode(body.prompt, body.add_special_tokens is not False)
        elif body.messages is not None and body.prompt is None:
            if body.add_special_tokens:
                raise check.refuse("add_special_tokens", True, "false, since the chat template places them")
            tokens = prompts.render(self._intake, body, body.messages).token_ids
        else:
            raise InvalidArgumentError(
                "the body has both or neither of prompt and messages; expected one", "prompt"
            )
        names = list(map(bounded.tokenizer.backend.id_to_token, tokens)) if body.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": self._engine.max_model_len,
            "tokens": tokens,
            "token_strs": names,
        }

    def detokenize(self, given: Any) -> Json:
        tokens = self._parse(DetokenizeBody, given).tokens
        bounded = prompts.roomy_tokenizer(self._intake, "/detokenize")
        if len(tokens) > bounded.max_tokens:
            raise check.refuse("tokens", tokens, f"at most {bounded.max_tokens} ids")
        for token in (min(tokens), max(tokens)) if tokens else ():
            check.integer("tokens", token, 0, self._engine.vocab_size - 1)
        return {"prompt": bounded.tokenizer.decode(tokens, skip_special_tokens=False)}

    def model(self, name: str | None = None) -> Json:
        """The served model's entry. Any name but its own and its aliases is refused."""
        served = self._settings.model_name
        if name and name != served and not {name, "*"} & set(self._settings.model_aliases):
            message = f"model is {reprlib.repr(name)}; expected {served!r}, or a name in --model-aliases"
            raise ApiError(404, message, "model", "model_not_found")
        return {
            "id": served,
            "object": "model",
            "created": self._created,
            "owned_by": "sennit",
            "max_model_len": self._engine.max_model_len,
        }

    def _parse(self, kind: type[Parsed], given: Any) -> Parsed:
        body = kind.parse(given)
        self.model(body.model)
        return body

    def _check_count(self, num_prompts: int, n: int) -> None:
        if num_prompts * n > (limit := self._settings.max_queued_sequences):
            samples = f" times n={reprlib.repr(n)}" if n > 1 else ""
            raise InvalidArgumentError(
                f"{num_prompts} prompts{samples} is more than the limit of {limit}; split the request",
                "n" if n > 1 else "prompt",
            )
        if num_prompts * n > allowance.get().max_sequences:
            raise OverAllowanceError
