"""The HTTP routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from sennit.errors import GenerationError, SennitError
from sennit.llm import LLM
from sennit.server import page
from sennit.server.access import AccessLog
from sennit.server.api import Api
from sennit.server.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from sennit.server.call import Call
from sennit.server.guard import Guard
from sennit.server.lanes import Lanes
from sennit.server.messages.body import CountTokensBody, MessagesBody
from sennit.server.metrics import Metrics
from sennit.server.pooling import EmbeddingBody, RerankBody
from sennit.server.relay import Relay
from sennit.server.responses.body import ResponsesBody
from sennit.server.sending import CallResponse, error_response, json_response
from sennit.server.settings import Settings
from sennit.server.uploads import Uploads
from sennit.server.wire import ApiError, Json
from sennit.version import __version__

Endpoint = Callable[[Request], Awaitable[Response]]


def create_app(llm: LLM, settings: Settings) -> FastAPI:
    """The server for a loaded model, which the caller closes. `app.state.relay.abort_all()` ends its calls."""
    engine = llm.engine
    api, metrics = Api(engine, settings), Metrics(settings.model_name)
    relay = Relay(engine, settings.max_queued_sequences, metrics)
    # FastAPI's documentation pages would have the browser fetch scripts from other sites.
    app = FastAPI(title="Sennit", version=__version__, docs_url=None, redoc_url=None)
    app.state.relay = relay
    app.state.lanes = lanes = Lanes(settings, api.memory_share)

    def generating(prepare: Callable[[Any], Call]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            arrival_time = time.perf_counter()
            relay.check_room(1)
            call = await lanes.run(request, prepare)
            return CallResponse(call, relay, settings, arrival_time)

        return endpoint

    def answering(answer: Callable[[Any], Json]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            return await lanes.run(request, lambda given: json_response(answer(given)))

        return endpoint

    _add_posts(
        app,
        {
            "/v1/completions": (CompletionBody, generating(api.completion)),
            "/v1/chat/completions": (ChatBody, generating(api.chat)),
            "/chat/completions": (ChatBody, generating(api.chat)),  # llama-server's clients may omit /v1
            "/v1/chat/completions/render": (ChatBody, answering(api.render)),
            "/v1/responses": (ResponsesBody, generating(api.response)),
            "/v1/messages": (MessagesBody, generating(api.message)),
            "/v1/messages/count_tokens": (CountTokensBody, answering(api.count_tokens)),
            "/v1/embeddings": (EmbeddingBody, generating(api.embedding)),
            "/v1/rerank": (RerankBody, generating(api.rerank)),
            "/tokenize": (TokenizeBody, answering(api.tokenize)),
            "/detokenize": (DetokenizeBody, answering(api.detokenize)),
        },
    )

    @app.get("/v1/responses/{response_id}")
    async def get_response(response_id: str) -> Response:
        return Response(api.store.get(response_id).response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        api.store.remove(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @app.get("/models")
    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [api.model()]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response(api.model(name))

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        relay.check_engine()
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def get_metrics() -> Response:
        try:
            stats = await asyncio.wrap_future(engine.stats())
        except GenerationError as error:
            raise ApiError(503, str(error)) from None
        return Response(metrics.render(stats), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    page.add_routes(app)
    for kind in (SennitError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    app.add_middleware(Guard, settings=settings)
    app.add_middleware(AccessLog, metrics=metrics)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


def _add_posts(app: FastAPI, routes: dict[str, tuple[type[Body], Endpoint]]) -> None:
    """FastAPI would parse bodies on the event loop. So it never sees them, and is told their schemas."""
    for path, (body, endpoint) in routes.items():
        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{body.__name__}"}}}
        app.post(path, name=path, openapi_extra={"requestBody": {"required": True, "content": content}})(
            endpoint
        )
    describe_routes = app.openapi

    def describe() -> Json:
        _, schemas = models_json_schema(
            [(body, "validation") for body, _ in routes.values()], ref_template="#/components/schemas/{model}"
        )
        description = describe_routes()
        description.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return description

    app.openapi = describe  # type: ignore[method-assign]


async def read_body(request: Request, settings: Settings) -> bytes:
    """Raises `ApiError` if it is too large or too slow."""
    async with Uploads(settings).receive(request) as upload:
        return upload.read()


async def _on_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(ApiError.of(error), request.scope)
    message = f"{request.method} {request.scope['path']:.100}: {error.detail}; /openapi.json lists the routes"
    response = error_response(ApiError(error.status_code, message), request.scope)
    response.headers.update(error.headers or {})
    return response
