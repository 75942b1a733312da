"""What --prompt-column, --template, --system and --chat make of a row."""

import functools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from sennit import validation as check
from sennit.errors import InvalidArgumentError
from sennit.jobs.entries import Entry, Wanted
from sennit.jobs.printed import printed_value
from sennit.jobs.prompts import PROMPT_KEYS, find_prompt, is_request
from sennit.jobs.shapes import (
    CONVERSATION_KEYS,
    has_system,
    is_conversation,
    is_missing,
    standard_fields,
    with_system,
)

_ID_KEYS = ("custom_id", "id")
_TOKEN_KEYS = ("input_ids", "prompt_token_ids")
_SHAREGPT_KEYS = (*CONVERSATION_KEYS, "system")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")


@dataclass(frozen=True)
class Prompting:
    """With a column or a template named, a row is its prompt and its id. Without, it has all of a job's keys."""

    prompt_column: str | None = None
    template: str | None = None
    system: str | None = None
    chat: bool = False

    def __post_init__(self) -> None:
        if self.template is None:
            return
        if self.prompt_column is not None:
            raise InvalidArgumentError(
                "--prompt-column and --template both make the prompt; pass one of them"
            )
        has_lone_brace = any(len(match[0]) == 1 for match in _PLACEHOLDER.finditer(self.template))
        if has_lone_brace or not self._named:
            expected = (
                "text with a column's name in braces, such as 'Review: {text}', and {{ or }} for a brace"
            )
            raise check.refuse("--template", self.template, expected)

    def settings(self) -> dict[str, Any]:
        """Only what was given, so that a manifest from before these flags still matches."""
        given = asdict(self) | {"chat": self._is_chat or None}
        return {name: value for name, value in given.items() if value is not None}

    def wanted(self, keys: Collection[str]) -> Wanted:
        if self._named:
            return Wanted(
                {*self._named, *(key for key in _ID_KEYS if key in keys)}, self._named, is_named=True
            )
        prompts = (*PROMPT_KEYS, *CONVERSATION_KEYS, *(["body"] if "body" in keys else []))
        return Wanted({*keys, *_SHAREGPT_KEYS}, prompts)

    def select(self, values: Mapping[str, Any], wanted: Wanted) -> dict[str, Any]:
        """The values that decide a row's result. Manifests hold their digest, so the choice must not change."""
        selected = {key: value for key, value in values.items() if key in wanted.keys and value is not None}
        if not self._named and (
            any(key in selected for key in PROMPT_KEYS)
            or is_request(selected)
            or not any(key in selected for key in CONVERSATION_KEYS)
        ):
            return {key: value for key, value in selected.items() if key not in _SHAREGPT_KEYS}
        return selected

    def identity(self, selected: Mapping[str, Any]) -> Mapping[str, Any]:
        """Named columns count as the text that they give, which is the same from every kind of file."""
        if not self._named:
            return selected
        return {key: _as_text(value) for key, value in selected.items() if _as_text(value)}

    def fields(self, selected: Mapping[str, Any]) -> dict[str, Any]:
        """The row as a job takes it. Raises if it can have no prompt."""
        if self._named:
            selected = {key: selected[key] for key in _ID_KEYS if key in selected} | self._prompt(selected)
        fields = standard_fields(selected)
        return self._as_chat(fields) if self._is_chat else fields

    def warnings(self, entry: Entry, fields: Mapping[str, Any]) -> Iterator[str]:
        if self.template is not None:
            for name in self._named:
                if is_missing(entry.values.get(name)):
                    yield f"{name} has no value, so the template gets no text for it"
        elif not self._named and entry.values.get("prompt") is not None:
            prompts = [key for key in PROMPT_KEYS if not is_missing(entry.values.get(key))]
            if prompts == ["text", "prompt"]:
                yield "the column text hides the column prompt; choose one with --prompt-column"
        messages = _request_body(fields).get("messages")
        if self.system is not None and has_system(messages) and messages[0].get("content") != self.system:
            yield "its own system message overrides --system"

    @property
    def _is_chat(self) -> bool:
        return self.chat or self.system is not None

    @functools.cached_property
    def _named(self) -> tuple[str, ...]:
        if self.template is None:
            return () if self.prompt_column is None else (self.prompt_column,)
        return tuple(dict.fromkeys(name for name in _PLACEHOLDER.findall(self.template) if name))

    def _prompt(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if all(is_missing(values.get(name)) or values[name] == "" for name in self._named):
            raise InvalidArgumentError(f"it has no prompt; expected a value in {' or '.join(self._named)}")
        for name in self._named:
            if isinstance(values.get(name), bytes):
                raise check.refuse(name, values[name], "text")
        if self.template is not None:

            def fill(match: re.Match[str]) -> str:
                return _as_text(values.get(match[1])) if match[1] else match[0][0]

            return {"text": _PLACEHOLDER.sub(fill, self.template)}
        [name] = self._named
        value = values[name]
        if isinstance(value, str) and value.lstrip().startswith("["):  # as a CSV holds a list
            printed = printed_value(value.strip())
            if name in _TOKEN_KEYS:  # in any other column, "[1, 2]" may be text
                return {"input_ids": value if printed is None else printed}
            value = printed if is_conversation(printed) else value
        if is_conversation(value):
            return {"messages": value}
        if isinstance(value, list) and all(isinstance(token, int | float) for token in value):
            return {"input_ids": value}
        if isinstance(value, list | dict):
            raise check.refuse(name, value, "text, a list of messages or a list of token ids")
        return {"text": _as_text(value)}

    def _as_chat(self, fields: dict[str, Any]) -> dict[str, Any]:
        if is_request(fields):
            if "messages" not in (body := _request_body(fields)):
                raise InvalidArgumentError("its body has no messages, which --chat and --system need")
            return fields | {"body": {**body, "messages": with_system(body["messages"], self.system)}}
        prompt, is_chat = find_prompt(fields)
        if not is_chat and not isinstance(prompt, str):
            raise InvalidArgumentError(
                "its prompt is token ids, and --chat and --system need text; name it with --prompt-column"
            )
        messages = prompt if is_chat else [{"role": "user", "content": prompt}]
        rest = {key: value for key, value in fields.items() if key not in PROMPT_KEYS}
        return rest | {"messages": with_system(messages, self.system)}


def _request_body(fields: Mapping[str, Any]) -> Any:
    body = fields["body"] if is_request(fields) else fields
    return body if isinstance(body, Mapping) else {}


def _as_text(value: Any) -> str:
    """A number, a date or a truth value reads as it does in the CSV that pandas writes."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if is_missing(value) else str(value)
