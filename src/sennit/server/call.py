"""One call of a generating endpoint: its engine requests, and the reply that their results make."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

from sennit import validation as check
from sennit.engine.allowance import allowance
from sennit.engine.connectors import HiddenStatesParams
from sennit.engine.engine import Engine
from sennit.engine.outputs import Delta, RequestOutput
from sennit.engine.params import SamplingParams
from sennit.engine.request import Prompt, Request
from sennit.engine.structured import StructuredOutputsParams
from sennit.errors import DeadEndError, InvalidArgumentError
from sennit.server import hidden
from sennit.server.bodies import GenerationBody, Sampling
from sennit.server.logprobs import Speller
from sennit.server.settings import MAX_CALL_TOKENS, MAX_REPLY_ENTRIES, Settings
from sennit.server.wire import ApiError, Json, Lazy, blaming, settled

_BYTES_PER_TOKEN = 40  # an integer, and its place in a list
_BYTES_PER_LOGPROB, _BYTES_PER_LOGPROB_ROW = 8, 400  # a value and an id; a row's object and its two arrays


class Call(ABC):
    """Submit `requests` to the engine. Then take `response()`, or stream the `events` of each delta."""

    def __init__(
        self, engine: Engine, settings: Settings, body: GenerationBody, taps: HiddenStatesParams | None
    ) -> None:
        self.requests: list[Request] = []  # one for each prompt
        self.num_bytes = 0  # that the requests hold while they wait, roughly, apart from their constraint
        self.num_reply_bytes = 0  # the most that its logprobs and inline hidden states can take, roughly
        self.is_stream = body.stream
        self._engine, self._settings, self._body, self._taps = engine, settings, body, taps
        self._speller = Speller(engine.intake.tokenizer, body.return_tokens_as_token_ids)
        self._constraint_field, self._constraint = _constraint(body)

    def response(self) -> Json:
        """The whole reply. It waits for the requests, and raises `ApiError` if one failed."""
        reply: Json = settled(self.lazy_response())
        return reply

    @abstractmethod
    def lazy_response(self) -> Lazy: ...

    def opening(self) -> bytes:
        """What a stream starts with. This and the next three give server-sent events."""
        return b""

    @abstractmethod
    def events(self, position: int, delta: Delta) -> bytes:
        """What a delta of `requests[position]` adds, which may be nothing yet."""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    @abstractmethod
    def closing(self, error: ApiError | None) -> bytes: ...

    def result(self, request: Request) -> RequestOutput:
        try:
            return request.future.result()
        except CancelledError:
            raise ApiError(503, "the server stopped before the reply was finished; send it again") from None
        except DeadEndError as error:
            field = "min_tokens" if request.constraint is None else self._constraint_field
            raise ApiError(400, str(error), field) from error
        except Exception as error:
            raise ApiError.of(error) from error

    def _params(self, **options: Any) -> SamplingParams:
        body = self._body
        if body.stream and body.prompt_logprobs is not None:
            raise InvalidArgumentError(
                "prompt_logprobs is set in a stream, which carries none; turn off stream", "prompt_logprobs"
            )
        given = {name: getattr(body, name) for name in Sampling.model_fields.keys() & body.model_fields_set}
        params = self._engine.intake.default_params(
            **given,
            n=body.n,
            **{"prompt_logprobs": body.prompt_logprobs, **options},
            logprobs_mode=self._settings.logprobs_mode,
            structured_outputs=self._constraint,
            hidden_states=self._taps,
        )
        has_penalty = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        if has_penalty and 0 <= body.repeat_last_n < self._engine.max_model_len:
            raise check.refuse(
                "repeat_last_n", body.repeat_last_n, "-1, since Sennit's penalties have no window"
            )
        return params

    def _collect(self, given: Iterable[Prompt]) -> list[Prompt]:
        """Stops making prompts as soon as they are too long together."""
        prompts, num_tokens, most = [], 0, max(MAX_CALL_TOKENS, self._engine.max_model_len)
        for prompt in given:
            allowance.get().check()
            prompts.append(prompt)
            if (num_tokens := num_tokens + len(prompt.token_ids)) > most:
                raise InvalidArgumentError(
                    f"the prompts have {num_tokens} tokens or more, and the limit is {most}; split the request",
                    "prompt",
                )
        return prompts

    def _add_requests(self, prompts: list[Prompt], params: SamplingParams, *, repeats_prompt: bool) -> None:
        """Checks the most that the reply could hold before anything is computed."""
        per_prompt_token = repeats_prompt + (
            0 if params.prompt_logprobs is None else 1 + params.prompt_logprobs
        )
        per_reply_token = 0 if params.logprobs is None else 1 + params.logprobs
        num_entries = params.n * per_prompt_token * sum(len(prompt.token_ids) for prompt in prompts)
        if params.max_tokens is None and per_reply_token:
            room = (MAX_REPLY_ENTRIES - num_entries) // (len(prompts) * params.n * per_reply_token)
            params = replace(params, max_tokens=max(room, params.min_tokens, 1))
        num_bytes = 0
        requests = self._engine.intake.requests(prompts, params)
        for prompt in prompts:
            with blaming(self._constraint_field, "structured_outputs"), blaming("hidden_states", "layers"):
                request = next(requests)
            self.num_bytes += _BYTES_PER_TOKEN * len(prompt.token_ids) + len(prompt.text or "")
            num_entries += params.n * per_reply_token * (request.max_length - request.num_prompt_tokens)
            if num_entries > MAX_REPLY_ENTRIES:
                raise InvalidArgumentError(
                    f"the reply could hold {num_entries} or more logprobs and prompt tokens, and the limit is "
                    f"{MAX_REPLY_ENTRIES}; lower logprobs, n, max_tokens or the number of prompts",
                    "logprobs" if per_reply_token else "n",
                )
            num_bytes += hidden.inline_bytes(request)
            hidden.check_inline_bytes(num_bytes)
            self.num_reply_bytes += hidden.inline_bytes(request) + _logprob_bytes(request)
            self.requests.append(request)


def _logprob_bytes(request: Request) -> int:
    def row_bytes(num_top: int | None) -> int:
        return 0 if num_top is None else _BYTES_PER_LOGPROB_ROW + _BYTES_PER_LOGPROB * (1 + num_top)

    params = request.params
    prompt_bytes = request.num_prompt_tokens * row_bytes(params.prompt_logprobs)
    sample_bytes = (request.max_length - request.num_prompt_tokens) * row_bytes(params.logprobs)
    return prompt_bytes + params.n * sample_bytes


def _constraint(body: GenerationBody) -> tuple[str, StructuredOutputsParams | None]:
    """The field that constrains the reply, of the several that can, and what it asks."""
    given: dict[str, Json] = {}
    if (form := body.response_format) is not None and form.type != "text":
        if form.type == "json_schema" and form.json_schema is None and form.definition is None:
            raise InvalidArgumentError(
                "response_format.json_schema is missing; its type requires it", "response_format.json_schema"
            )
        schema = (form.json_schema or form).definition
        given["response_format"] = {"json": {"type": "object"} if schema is None else schema}
    if body.json_schema is not None:
        given["json_schema"] = {"json": body.json_schema}
    if body.structured_outputs is not None:
        given["structured_outputs"] = body.structured_outputs.model_dump(by_alias=True)
    for kind in ("json", "regex", "choice"):
        if (value := getattr(body, f"guided_{kind}")) is not None:
            given[f"guided_{kind}"] = {kind: value}
    if not given:
        return "structured_outputs", None
    field, *others = given
    if others:
        raise InvalidArgumentError(f"{field} and {others[0]} are both set; expected one of them", others[0])
    with blaming(field, "structured_outputs"):
        return field, StructuredOutputsParams(**given[field])
