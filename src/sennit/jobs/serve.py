"""A Ray Serve application: replicas of the server, with each conversation kept on one of them.

Ray's consistent-hash router does the keeping. It sees a request's session id and never its body, so a
gateway in front reads the body and names the session.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Scope

from sennit import validation as check
from sennit.errors import InvalidArgumentError
from sennit.jobs.actor import load_reserved
from sennit.jobs.worker import locate
from sennit.options import EngineOptions
from sennit.server import wire
from sennit.server.app import create_app, read_body
from sennit.server.sending import error_response
from sennit.server.settings import STEP_SECONDS, Settings
from sennit.system import default_threads

_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers")
_SETTINGS_KEYS = {field.name for field in dataclasses.fields(Settings)}


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """`args` holds `model`, and maybe `num_replicas`, `isa`, options of `LLM` and the server's settings.

    Each replica reserves `threads` CPUs. By default the replicas share this machine's cores.
    """
    given = {key: _from_text(key, value) for key, value in args.items()}
    if not isinstance(model := given.pop("model", None), str):
        raise check.refuse("model", model, "a hub id, or a path that every node can read")
    num_replicas = check.integer("num_replicas", given.pop("num_replicas", 1), 1)
    isa = given.pop("isa", None)
    settings = Settings(**{"model_name": model, **{key: given[key] for key in given.keys() & _SETTINGS_KEYS}})
    options = {
        "threads": max(default_threads() // num_replicas, 1),
        "max_step_seconds": STEP_SECONDS,
        **{key: value for key, value in given.items() if key not in _SETTINGS_KEYS},
    }
    EngineOptions.parse(**options)
    replicas = serve.deployment(
        Replica,
        num_replicas=num_replicas,
        ray_actor_options={"num_cpus": options["threads"]},
        max_ongoing_requests=settings.max_queued_sequences,
        request_router_config=RequestRouterConfig(request_router_class=ConsistentHashRouter),
    )
    gateway = serve.deployment(
        Gateway,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=num_replicas * settings.max_queued_sequences,
    )
    return gateway.bind(replicas.bind(locate(model), isa, options, settings), settings)


class Replica:
    def __init__(self, model: str, isa: str | None, options: Mapping[str, Any], settings: Settings) -> None:
        self._app = create_app(load_reserved(model, isa, options), settings)
        self._name = serve.get_replica_context().replica_id.unique_id.encode()

    def check_health(self) -> None:
        self._app.state.relay.check_engine()

    async def respond(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """The server's ASGI messages for one request. Cancelling this ends the request."""
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        answering = asyncio.create_task(self._app(scope, incoming.get, outgoing.put))
        answering.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while (message := await outgoing.get()) is not None:
                if message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], (b"x-sennit-replica", self._name)]
                yield message
            await answering
        finally:
            answering.cancel()


class Gateway:
    def __init__(self, replicas: Any, settings: Settings) -> None:
        self._replicas, self._settings = replicas, settings

    async def __call__(self, request: Request) -> Response:
        try:
            body = bytes(await read_body(request, self._settings))
        except wire.ApiError as error:
            return error_response(error, request.scope)
        session = request.headers.get("x-session-id") or await asyncio.to_thread(conversation_key, body)
        handle = self._replicas.options(stream=True, **({"session_id": session} if session else {}))
        messages = handle.respond.remote({key: request.scope[key] for key in _SCOPE_KEYS}, body)
        start = await anext(messages)
        response = StreamingResponse((message["body"] async for message in messages), start["status"])
        response.raw_headers = list(start["headers"])
        return response


def conversation_key(body: bytes) -> str | None:
    """What all turns of a conversation share: `prompt_cache_key`, or the messages up to the first user's."""
    try:
        request = wire.decode(body)
        if not (shared := request.get("prompt_cache_key")):
            messages = request.get("messages") or request["input"]
            if isinstance(messages, str):
                messages = [{"role": "user", "content": messages}]
            turns = [(message.get("role"), _texts(message.get("content"))) for message in messages]
            shared = turns[: [role for role, _ in turns].index("user") + 1]
    except (InvalidArgumentError, AttributeError, KeyError, TypeError, ValueError):
        return None  # any replica can answer it, or say what is wrong with it
    return hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()


def _texts(content: Any) -> list[Any]:
    """Anthropic's clients mark the latest parts for caching, so those change from turn to turn."""
    return [part.get("text") for part in content] if isinstance(content, list) else [content]


def _from_text(key: str, value: Any) -> Any:
    """`serve run` gives every argument as text."""
    if isinstance(value, str) and key not in ("model", "model_name", "api_key", "hidden_states_dir"):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value
