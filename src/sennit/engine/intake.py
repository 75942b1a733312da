"""Checks a caller's prompts and parameters, and makes requests of them. Runs on the caller's thread."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from sennit import validation as check
from sennit.engine.outputs import Delta
from sennit.engine.params import SamplingParams
from sennit.engine.prompts import PromptChecks
from sennit.engine.request import Prompt, Request
from sennit.engine.structured import Grammars
from sennit.engine.taps import TapPlanner
from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.text import Tokenizer

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty")


# Each with the value at which it has no effect.
_UNSUPPORTED_KEYS = {
    "suppress_tokens": None,
    "bad_words_ids": None,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "typical_p": 1,
}


@dataclasses.dataclass(frozen=True)
class Intake:
    tokenizer: Tokenizer | None
    end_tokens: frozenset[int]
    generation_config: Mapping[str, Any]
    checks: PromptChecks
    tap_planner: TapPlanner

    @functools.cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.checks.vocab_size, self.end_tokens)

    @property
    def max_model_len(self) -> int:
        return self.checks.limits.max_model_len

    def default_params(self, **overrides: Any) -> SamplingParams:
        config = self.generation_config
        for key, neutral in _UNSUPPORTED_KEYS.items():
            if config.get(key) not in (None, [], neutral):
                raise CheckpointError(
                    f"generation_config.json sets {key}, which Sennit doesn't apply; remove it, or pass SamplingParams"
                )
        values = {key: config[key] for key in _SAMPLING_KEYS if config.get(key) is not None}
        if config.get("do_sample") is False:
            values["temperature"] = 0.0
        values["max_tokens"] = config.get("max_new_tokens")
        try:
            SamplingParams(**{key: value for key, value in values.items() if key not in overrides})
        except InvalidArgumentError as error:
            raise CheckpointError(f"in generation_config.json, {error}") from None
        return SamplingParams(**{**values, **overrides})

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidArgumentError(f"{purpose} needs a tokenizer, and the model has none; use token ids")
        return self.tokenizer

    def prompt(self, prompt: Any, *, add_special_tokens: bool = True) -> Prompt:
        """From text, token ids, or a mapping with `prompt` or `prompt_token_ids` and maybe `cache_salt`."""
        salt = None
        if isinstance(prompt, Mapping):
            keys = prompt.keys() - {"cache_salt"}
            if not keys or not keys <= {"prompt", "prompt_token_ids"}:
                raise check.refuse(
                    "prompt", prompt, "the key 'prompt' or 'prompt_token_ids', and maybe 'cache_salt'"
                )
            salt, prompt = prompt.get("cache_salt"), prompt.get("prompt_token_ids", prompt.get("prompt"))
            if not isinstance(salt, str | None):
                raise check.refuse("cache_salt", salt, "a string")
        if isinstance(prompt, str):
            self.checks.require_short_text(len(prompt))
            token_ids = (
                self.need_tokenizer("a text prompt").encode(prompt, add_special_tokens) if prompt else []
            )
            return Prompt(self.checks.token_ids(token_ids), prompt, cache_salt=salt)
        return Prompt(self.checks.token_ids(prompt, expected="text or a list of token ids"), cache_salt=salt)

    def chat_prompt(self, messages: Any, cache_salt: str | None = None, **template_options: Any) -> Prompt:
        tokenizer = self.need_tokenizer("chat")
        if isinstance(messages, list | tuple):
            contents = [message.get("content") for message in messages if isinstance(message, Mapping)]
            self.checks.require_short_text(
                max((len(text) for text in contents if isinstance(text, str)), default=0)
            )
        chat = tokenizer.encode_chat(messages, **template_options)
        return Prompt(
            self.checks.token_ids(chat.token_ids), chat.text, chat.boundaries, cache_salt, is_chat=True
        )

    def request(
        self, prompt: Prompt, params: Any, on_delta: Callable[[Delta], object] | None = None
    ) -> Request:
        if params is None:
            params = self.default_params()
        if not isinstance(params, SamplingParams):
            raise check.refuse("sampling_params", params, "a SamplingParams")
        params = dataclasses.replace(params)  # checked again, and safe from later changes
        for name in ("stop_token_ids", "logit_bias"):
            for token in getattr(params, name) or ():
                check.integer(name, token, 0, self.checks.vocab_size - 1)
        if params.stop:
            self.need_tokenizer("a stop string")
        length, context = len(prompt.token_ids), self.max_model_len
        self.checks.require_room(length, 0 if params.max_tokens == 0 else 1, "a reply")
        self.checks.require_room(length, params.min_tokens, f"min_tokens={params.min_tokens}")
        constraint = None
        if params.structured_outputs is not None:
            constraint = self._grammars.compile(
                params.structured_outputs, self.need_tokenizer("structured output")
            )
        max_length = context if params.max_tokens is None else min(context, length + params.max_tokens)
        taps = params.hidden_states and self.tap_planner.plan(params.hidden_states, length, max_length)
        return Request(
            prompt,
            params,
            max_length=max_length,
            end_tokens=self.end_tokens,
            tokenizer=self.tokenizer,
            on_delta=on_delta,
            constraint=constraint,
            taps=taps,
        )
