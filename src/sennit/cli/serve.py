"""`sennit serve`"""

import json
import logging
import time
from contextlib import suppress
from typing import Annotated, Any, Literal

import typer

from sennit import validation as check
from sennit.cli.config import ConfigFile
from sennit.cli.options import EngineFlags, Model, parse_layers
from sennit.server.settings import LOOPBACK_HOSTS, STEP_SECONDS, Settings


def _access(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Access and limits", **options)


def _logs(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Logs", **options)


def serve(
    model: Model,
    engine: EngineFlags,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    served_model_name: Annotated[
        str | None, typer.Option(help="What clients call it. By default, MODEL.")
    ] = None,
    model_aliases: Annotated[
        str, typer.Option(help="More names that a request may give it, with commas. * is any.")
    ] = "",
    api_key: Annotated[
        str | None, _access("Required on every route but /health and the page.", envvar="SENNIT_API_KEY")
    ] = None,
    allowed_hosts: Annotated[
        str | None, _access("More names for the Host header, with commas. * is any.")
    ] = None,
    allowed_origins: Annotated[str, _access("Web origins that may call, with commas. * is any.")] = "",
    max_queued_sequences: Annotated[
        int, _access("With more unfinished, the answer is 429.")
    ] = Settings.max_queued_sequences,
    max_body_size: Annotated[str, _access("The largest request body.")] = "16MiB",
    keep_alive_seconds: Annotated[
        float, _access("The longest silence in a stream.")
    ] = Settings.keep_alive_seconds,
    drain_seconds: Annotated[float, _access("How long requests may go on after SIGTERM.")] = 30,
    logprobs_mode: Annotated[
        str, typer.Option(help="Or processed_logprobs, which TRL expects.")
    ] = Settings.logprobs_mode,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], _logs("debug adds GET requests.", case_sensitive=False)
    ] = "info",
    log_format: Annotated[
        Literal["text", "json"], _logs("json writes an object on each line.", case_sensitive=False)
    ] = "text",
    config: ConfigFile = None,
    hidden_states_dir: Annotated[
        str | None, typer.Option(help="Write each reply's hidden states here.")
    ] = None,
    hidden_states_layers: Annotated[
        str | None, typer.Option(help="Their layers, such as 2,15,27,30. By default 2,L/2,L-3,L.")
    ] = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page.

    --max-step-seconds defaults to 0.1 here.
    """
    from sennit.options import parse_size
    from sennit.server import logs, process, summaries
    from sennit.server.app import create_app

    check.number("drain_seconds", drain_seconds, 0, 86400)
    layers = None
    if hidden_states_layers is not None:
        layers = parse_layers("--hidden-states-layers", hidden_states_layers)
    with logs.writing(log_level, as_json=log_format == "json"), process.bind(host, port) as listener:
        is_local = process.is_loopback(listener)
        if allowed_hosts is None:
            allowed_hosts = "" if is_local else "*"
        settings = Settings(
            model_name=served_model_name or model,
            model_aliases=_split(model_aliases),
            api_key=api_key,
            allowed_hosts=(*LOOPBACK_HOSTS, host, *_split(allowed_hosts)),
            allowed_origins=_split(allowed_origins),
            max_queued_sequences=max_queued_sequences,
            max_body_bytes=parse_size("max_body_size", max_body_size),
            keep_alive_seconds=keep_alive_seconds,
            logprobs_mode=logprobs_mode,
            hidden_states_dir=hidden_states_dir,
            hidden_states_layers=layers,
        )
        if not is_local and api_key is None:
            logging.getLogger("sennit.server").warning(
                "anyone who reaches %s can use the model; set --api-key", host
            )
        started = time.perf_counter()
        with (
            process.Server(listener, drain_seconds) as server,
            engine.load(model, max_step_seconds=STEP_SECONDS) as llm,
        ):
            app = create_app(llm, settings)
            summaries.log_start(llm.engine, model, time.perf_counter() - started)
            server.serve_until_signal(app, llm.engine)


def _split(text: str) -> tuple[str, ...]:
    """Names with commas, or a list in JSON as vLLM takes it."""
    items = text.split(",")
    with suppress(ValueError):
        if isinstance(listed := json.loads(text), list):
            items = [str(item) for item in listed]
    return tuple(item.strip() for item in items if item.strip())
