"""The job of `sennit batch`. Every row becomes a call of the server's API, and gets the server's reply."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from sennit import validation as check
from sennit.engine.engine import Engine
from sennit.engine.outputs import RequestOutput
from sennit.errors import InvalidArgumentError
from sennit.jobs.prompts import PROMPT_KEYS, find_prompt
from sennit.jobs.readers import Row
from sennit.jobs.worker import Begin, Outcome, Work
from sennit.server import wire
from sennit.server.api import Api
from sennit.server.bodies import ChatBody, CompletionBody
from sennit.server.call import Call
from sennit.server.settings import Settings
from sennit.server.wire import Json

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_OPTION_KEYS = sorted({*ChatBody.model_fields, *CompletionBody.model_fields} - {"model", *PROMPT_KEYS})


@dataclass(frozen=True)
class BatchTask:
    defaults: Mapping[str, Any]  # fields of `SamplingParams`, for the rows that leave them out
    keys: ClassVar = ("custom_id", "id", "method", "url", "body", *PROMPT_KEYS, *_OPTION_KEYS)

    def settings(self, engine: Engine) -> dict[str, Any]:
        Api(engine, Settings(model_name="batch")).completion(_as_sent({"prompt": [0], **self.defaults}))
        # A reply may run to the end of the context, which a small budget shortens.
        return {"job": "batch", **self.defaults, "max_model_len": engine.max_model_len}

    def bind(self, engine: Engine, model_name: str, input_digest: str) -> Begin:
        api = Api(engine, Settings(model_name=model_name))
        max_tokens = self.defaults.get("max_tokens", engine.intake.default_params().max_tokens)

        def begin(row: Row) -> Work:
            key = _digest(input_digest, self.defaults.get("seed"), row.index)
            url, given = _call_of(row.fields, max_tokens)
            given = {
                name: value for name, value in given.items() if value is not None or name == "max_tokens"
            }
            # The command has named the model, so a file that was written for another runs as it is.
            body = _as_sent({**self.defaults, "seed": int(key[:15], 16), **given, "model": None})
            if body.get("stream"):
                raise check.refuse("stream", body["stream"], "false, since a batch has whole replies")
            call = api.chat(body) if url == _CHAT else api.completion(body)
            return Work(call.requests, lambda outputs: _repeatable_reply(call, outputs, key))

        return begin


def make_record(outcome: Outcome) -> Json:
    """A line of OpenAI's batch output."""
    row = outcome.row
    custom_id = row.fields.get("custom_id", row.fields.get("id"))
    record = {
        "id": f"batch_req_{row.index}",
        "custom_id": custom_id if isinstance(custom_id, str | int | None) else str(custom_id),
    }
    if outcome.error is not None:
        error = {"code": "row_failed", "message": f"{row.place}: {outcome.error}"}
        return record | {"response": None, "error": error}
    response = {"status_code": 200, "request_id": outcome.result["id"], "body": outcome.result}
    return record | {"response": response, "error": None}


def _call_of(fields: Mapping[str, Any], max_tokens: int | None) -> tuple[str, Json]:
    """The URL and the body, from a line of OpenAI's batch format or from a plain row."""
    if "body" in fields and ("url" in fields or isinstance(fields["body"], dict)):
        check.choice("method", fields.get("method", "POST"), ["POST"])
        check.choice("url", fields.get("url"), [_CHAT, _COMPLETIONS])
        if not isinstance(fields["body"], dict):
            raise check.refuse("body", fields["body"], "a JSON object")
        return fields["url"], fields["body"]
    prompt, is_chat = find_prompt(fields)
    options = {key: fields[key] for key in _OPTION_KEYS if key in fields}
    if is_chat:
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
    for choice in reply["choices"]:
        for position, tool_call in enumerate(choice.get("message", {}).get("tool_calls", ())):
            tool_call["id"] = _digest(key, choice["index"], position)[: len(tool_call["id"])]
    return reply


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
