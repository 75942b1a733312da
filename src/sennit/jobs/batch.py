"""The job of `sennit batch`. Every row becomes a call of the server's API, and gets the server's reply."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from sennit import validation as check
from sennit.engine.engine import Engine
from sennit.engine.outputs import RequestOutput
from sennit.errors import InvalidArgumentError
from sennit.jobs.prompts import PROMPT_KEYS, find_prompt, is_request
from sennit.jobs.readers import Row
from sennit.jobs.worker import Begin, Outcome, Work
from sennit.server import wire
from sennit.server.api import Api
from sennit.server.bodies import ChatBody, CompletionBody
from sennit.server.call import Call
from sennit.server.settings import Settings
from sennit.server.wire import Json

_CHAT, _COMPLETIONS, _EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
_TRUNCATE = "truncate_prompt_tokens"
_OPTION_KEYS = sorted({*ChatBody.model_fields, *CompletionBody.model_fields} - {"model", *PROMPT_KEYS})
_CONSTRAINT_KEYS = (
    *("response_format", "structured_outputs", "json_schema"),
    *("guided_json", "guided_regex", "guided_choice"),
)


@dataclass(frozen=True)
class BatchTask:
    defaults: Mapping[str, Any]  # fields of a body, for the rows that leave them out
    json_schema: Json | None = None  # for the rows that have no constraint of their own
    keys: ClassVar = ("custom_id", "id", "method", "url", "body", *PROMPT_KEYS, *_OPTION_KEYS)

    def settings(self, engine: Engine) -> dict[str, Any]:
        api, trial = Api(engine, Settings(model_name="batch")), {**self.defaults, **self._constraint({})}
        if _only_embeds(engine):
            api.embedding(_as_sent({"input": "a" if engine.intake.tokenizer else [0], **trial}))
        else:
            api.completion(_as_sent({"prompt": [0], **trial}))
        # As text, because the order of its properties is the order in the replies.
        schema = {} if self.json_schema is None else {"json_schema": json.dumps(self.json_schema)}
        # A reply may run to the end of the context, which a small budget shortens.
        return {"job": "batch", **self.defaults, "max_model_len": engine.max_model_len, **schema}

    def warnings(self, fields: Mapping[str, Any]) -> Iterator[str]:
        """A column of data may have an option's name by chance."""
        for key in () if is_request(fields) else fields:
            flag = "max_tokens" if key == "max_completion_tokens" else key
            if key in _CONSTRAINT_KEYS and self.json_schema is not None:
                flag = "json_schema"
            elif flag not in self.defaults or self.defaults[flag] == fields[key]:
                continue
            yield (
                f"the column {key} overrides --{flag.replace('_', '-')}; "
                "if it is data, name the prompt with --prompt-column"
            )

    def bind(self, engine: Engine, model_name: str, input_digest: str) -> Begin:
        api = Api(engine, Settings(model_name=model_name))
        max_tokens = self.defaults.get("max_tokens", engine.intake.default_params().max_tokens)

        def begin(row: Row) -> Work:
            key = _digest(input_digest, self.defaults.get("seed"), row.index)
            url, given = _call_of(row.fields, max_tokens, embeds=_only_embeds(engine))
            if url == _EMBEDDINGS:
                call = api.embedding(
                    _as_sent({_TRUNCATE: self.defaults.get(_TRUNCATE), **given, "model": None})
                )
                return Work(call.requests, lambda outputs: _repeatable_reply(call, outputs, key))
            given = {
                name: value for name, value in given.items() if value is not None or name == "max_tokens"
            }
            # The command has named the model, so a file that was written for another runs as it is.
            body = _as_sent({**self.defaults, "seed": int(key[:15], 16), **given, "model": None})
            body |= self._constraint(body)
            if body.get("stream"):
                raise check.refuse("stream", body["stream"], "false, since a batch has whole replies")
            call = api.chat(body) if url == _CHAT else api.completion(body)
            return Work(call.requests, lambda outputs: _repeatable_reply(call, outputs, key))

        return begin

    def _constraint(self, body: Mapping[str, Any]) -> Json:
        if self.json_schema is None or any(key in body for key in _CONSTRAINT_KEYS):
            return {}
        return {"json_schema": self.json_schema}


def make_record(outcome: Outcome) -> Json:
    """A line of OpenAI's batch output."""
    row = outcome.row
    custom_id = row.fields.get("custom_id", row.fields.get("id"))
    if isinstance(custom_id, float) and custom_id.is_integer():  # data frames write 12 as 12.0
        custom_id = int(custom_id)
    record = {
        "id": f"batch_req_{row.index}",
        "custom_id": custom_id if isinstance(custom_id, str | int | None) else str(custom_id),
    }
    if outcome.error is not None:
        error = {"code": "row_failed", "message": f"{row.place}: {outcome.error}"}
        return record | {"response": None, "error": error}
    response = {"status_code": 200, "request_id": outcome.result["id"], "body": outcome.result}
    return record | {"response": response, "error": None}


def _only_embeds(engine: Engine) -> bool:
    return engine.embedder.is_available and engine.intake.refusal_to_generate is not None


def _call_of(fields: Mapping[str, Any], max_tokens: int | None, *, embeds: bool) -> tuple[str, Json]:
    """The URL and the body, from a line of OpenAI's batch format or from a plain row."""
    if is_request(fields):
        check.choice("method", fields.get("method", "POST"), ["POST"])
        check.choice("url", fields.get("url"), [_CHAT, _COMPLETIONS, _EMBEDDINGS])
        if not isinstance(fields["body"], dict):
            raise check.refuse("body", fields["body"], "a JSON object")
        return fields["url"], fields["body"]
    prompt, is_chat = find_prompt(fields)
    if embeds:
        if is_chat:
            raise InvalidArgumentError("its prompt is a conversation; expected text, since the model embeds")
        return _EMBEDDINGS, {"input": prompt} | {key: fields[key] for key in fields.keys() & {_TRUNCATE}}
    options = {key: fields[key] for key in _OPTION_KEYS if key in fields}
    if is_chat:
        if isinstance(tools := options.get("tools"), list):  # data sets often list the bare functions
            options["tools"] = [{"function": x} if isinstance(x, dict) and "name" in x else x for x in tools]
        return _CHAT, {"messages": prompt, **options}
    return _COMPLETIONS, {"prompt": prompt, "max_tokens": max_tokens, **options}  # not the API's 16


def _as_sent(body: Json) -> Any:
    """What the server would read, had the body come over HTTP."""
    try:
        return wire.decode(json.dumps(body).encode())
    except (TypeError, RecursionError) as error:
        raise InvalidArgumentError(f"it holds a value that JSON can't ({error}); convert that") from None


def _repeatable_reply(call: Call, outputs: list[RequestOutput], key: str) -> Json:
    """The reply, with nothing in it that depends on when it ran or on what ran before."""
    for output in outputs:
        output.num_cached_tokens = 0
    reply = call.response()
    reply |= {"id": f"{reply['id'].partition('-')[0]}-{key[-32:]}", "created": 0}
    for choice in reply.get("choices", ()):
        for position, tool_call in enumerate(choice.get("message", {}).get("tool_calls", ())):
            tool_call["id"] = _digest(key, choice["index"], position)[: len(tool_call["id"])]
    return reply


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
