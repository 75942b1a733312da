"""Rendering a chat template in Jinja's sandbox, in the dialect that transformers defines."""

import json
import os
import re
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sennit.checkpoint.files import one_line, read_json, read_text
from sennit.errors import CheckpointError, InvalidArgumentError

_JINJA_TAG = re.compile(r"\{[{%]")


def given_template(given: str | os.PathLike[str]) -> str:
    """The source that the option `chat_template` holds or names. It is checked, and so raises early."""
    try:
        if isinstance(given, str) and _JINJA_TAG.search(given):
            source: object = given
        elif (path := Path(given).expanduser()).suffix.lower() == ".json":
            source = read_json(path).get("chat_template")
        else:
            source = read_text(path)
        if not isinstance(source, str) or not _JINJA_TAG.search(source):
            raise CheckpointError(f"{given} holds no template. Give a Jinja file, or a template's text.")
        _compile(source)
    except CheckpointError as error:
        raise InvalidArgumentError(f"chat_template can't be used: {error}", "chat_template") from error
    return source


def render(source: str, variables: Mapping[str, Any]) -> str:
    template = _compile(source)
    try:
        return template.render(variables)
    except SecurityError as error:
        raise CheckpointError(
            f"The model's chat template does what the sandbox forbids: {one_line(error)}. Replace it."
        ) from error
    except Exception as error:  # a template is a program, and can fail in any way
        raise InvalidArgumentError(f"The chat template refused the messages: {one_line(error)}.") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and doesn't escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise CheckpointError(
            f"The chat template has an error on line {error.lineno}: {one_line(error)}. Correct it."
        ) from error
