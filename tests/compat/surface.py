"""Describes the public interface. `python -m tests.compat.surface` prints it, to pin a new release."""

import dataclasses
import inspect
import json
import pkgutil
from pathlib import Path

import typer.main

MODULES = (
    "sennit",
    "sennit.extract",
    "sennit.machine",
    "sennit.onnx",
    "sennit.ops",
    "sennit.quantize",
    "sennit.rollout",
)
DEEP_NAMES = (
    "sennit.cache.specs:Window",
    "sennit.checkpoint:BFLOAT16",
    "sennit.jobs.actor:EngineActor",
    "sennit.jobs.serve:build_app",
    "sennit.layers.attention:Attention",
    "sennit.models.llama:Llama",
    "sennit.server.app:create_app",
    "sennit.server.settings:Settings",
)
FOR_THE_ENGINE = ("canonical", "declare", "forward")  # methods of a family
TINY_MODEL = Path(__file__).parent / "release" / "model"


def public_names():
    return [
        *(f"{module}:{name}" for module in MODULES for name in pkgutil.resolve_name(module).__all__),
        *DEEP_NAMES,
    ]


def parameters(function):
    """Each as "name" or "name=default", with a "*" before those that only a keyword can give."""
    words = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        if name != "self" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            words.append(name if parameter.default is parameter.empty else f"{name}={parameter.default!r}")
    return words


def members(value):
    """The parameters of a function, or of a class and its methods. A property or a field has none."""
    if not callable(value):
        return {}
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    found = {"()": [] if is_error else parameters(value)}
    if inspect.isclass(value):
        found |= (
            {field.name: [] for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else {}
        )
        for name, member in inspect.getmembers(value):
            if not name.startswith("_") and not hasattr(Exception, name) and name not in FOR_THE_ENGINE:
                found[name] = parameters(member) if inspect.isroutine(member) else []
    return found


def flags():
    from sennit.cli import app

    commands = typer.main.get_command(app).commands
    return {
        name: sorted(
            word for parameter in command.params for word in (*parameter.opts, *parameter.secondary_opts)
        )
        for name, command in commands.items()
    }


def served():
    """The attributes of an LLM and of its stats, and the server's routes and the fields of their bodies."""
    from sennit import LLM
    from sennit.server.app import create_app
    from sennit.server.settings import Settings

    with LLM(TINY_MODEL, threads=1) as llm:
        description = create_app(llm, Settings(model_name="tiny")).openapi()
        schemas = description["components"]["schemas"]
        found = {
            "LLM": sorted(name for name in vars(llm) if not name.startswith("_")),
            "stats": sorted(vars(llm.stats())),
        }
    for path, methods in description["paths"].items():
        for method, route in methods.items():
            body = route.get("requestBody", {}).get("content", {}).get("application/json")
            schema = schemas[body["schema"]["$ref"].rpartition("/")[2]] if body else {}
            found[f"{method.upper()} {path}"] = sorted(schema.get("properties", ()))
    return found


if __name__ == "__main__":
    names = {name: members(pkgutil.resolve_name(name)) for name in public_names()}
    sections = {"names": names, "flags": flags(), "served": served()}
    blocks = (
        f'"{title}": {{\n'
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        + "\n}"
        for title, section in sections.items()
    )
    print("{\n" + ",\n".join(blocks) + "\n}")
