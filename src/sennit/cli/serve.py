"""`sennit serve`"""

import sys
from typing import Annotated

import typer

from sennit import validation as check
from sennit.cli.options import EngineFlags, Model, parse_layers
from sennit.server.settings import LOOPBACK_HOSTS, STEP_SECONDS, Settings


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
        str | None, typer.Option(envvar="SENNIT_API_KEY", help="Required on every route but /health.")
    ] = None,
    allowed_hosts: Annotated[
        str | None, typer.Option(help="More names for the Host header, with commas. * is any.")
    ] = None,
    allowed_origins: Annotated[
        str, typer.Option(help="Web origins that may call, with commas. * is any.")
    ] = "",
    max_queued_sequences: Annotated[
        int, typer.Option(help="With more unfinished, the answer is 429.")
    ] = Settings.max_queued_sequences,
    max_body_size: Annotated[str, typer.Option(help="The largest request body.")] = "16MiB",
    keep_alive_seconds: Annotated[
        float, typer.Option(help="The longest silence in a stream.")
    ] = Settings.keep_alive_seconds,
    drain_seconds: Annotated[float, typer.Option(help="How long requests may go on after SIGTERM.")] = 30,
    logprobs_mode: Annotated[
        str, typer.Option(help="Or processed_logprobs, which TRL expects.")
    ] = Settings.logprobs_mode,
    hidden_states_dir: Annotated[
        str | None, typer.Option(help="Write each reply's hidden states here.")
    ] = None,
    hidden_states_layers: Annotated[
        str | None, typer.Option(help="Their layers, such as 2,15,27,30. By default 2,L/2,L-3,L.")
    ] = None,
) -> None:
    """Serve OpenAI's API over HTTP.

    --max-step-seconds defaults to 0.1 here.
    """
    from sennit.options import parse_size
    from sennit.server import process
    from sennit.server.app import create_app

    check.number("drain_seconds", drain_seconds, 0, 86400)
    layers = None
    if hidden_states_layers is not None:
        layers = parse_layers("--hidden-states-layers", hidden_states_layers)
    with process.bind(host, port) as listener:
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
            print(f"warning: anyone who reaches {host} can use the model; set --api-key", file=sys.stderr)
        with engine.load(model, max_step_seconds=STEP_SECONDS) as llm:
            process.run(create_app(llm, settings), listener, drain_seconds)


def _split(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())
