"""Checks a caller's prompts and parameters, and makes requests of them. Runs on the caller's thread."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from sennit import validation as check
from sennit.engine.allowance import allowance
from sennit.engine.grammars import Grammars
from sennit.engine.outputs import Delta
from sennit.engine.params import SamplingParams
from sennit.engine.prompts import PromptChecks
from sennit.engine.request import Prompt, Request
from sennit.engine.stops import Stops
from sennit.engine.taps import TapPlanner
from sennit.engine.tokenizing import BoundedTokenizer
from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.text import Tokenizer

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty")


# Each with the value at which it has no effect.
_UNSUPPORTED_KEYS = {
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
    grammars: Grammars
    refusal_to_generate: str | None = None

    @functools.cached_property
    def _special_tokens(self) -> dict[str, int]:
        added = self.need_tokenizer("a stop string").backend.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items() if token.special}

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
        if config.get("stop_strings") and overrides.get("detokenize", self.tokenizer is not None):
            values["stop"] = config["stop_strings"]
        values["max_tokens"] = config.get("max_new_tokens")
        try:
            SamplingParams(**{key: value for key, value in values.items() if key not in overrides})
            suppressed = self._suppressed_tokens()
        except InvalidArgumentError as error:
            raise CheckpointError(f"in generation_config.json, {error}") from None
        params = SamplingParams(**{**values, **overrides})
        if suppressed:
            params.logit_bias = {**suppressed, **(params.logit_bias or {})}
        return params

    def _suppressed_tokens(self) -> dict[int, float]:
        tokens = self.generation_config.get("suppress_tokens") or []
        if not isinstance(tokens, list):
            raise check.refuse("suppress_tokens", tokens, "a list of token ids")
        last = self.checks.vocab_size - 1
        return {check.integer("suppress_tokens", token, 0, last): -math.inf for token in tokens}

    def require_generation(self) -> None:
        if self.refusal_to_generate is not None:
            raise InvalidArgumentError(self.refusal_to_generate, "model")

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidArgumentError(f"{purpose} needs a tokenizer, and the model has none; use token ids")
        return self.tokenizer

    def bounded_tokenizer(self, purpose: str) -> BoundedTokenizer:
        return BoundedTokenizer(self.need_tokenizer(purpose), self.max_model_len, self.checks.too_long)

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
            token_ids = (
                self.bounded_tokenizer("a text prompt").encode(prompt, add_special_tokens) if prompt else []
            )
            return Prompt(self.checks.token_ids(token_ids), prompt, cache_salt=salt)
        return Prompt(self.checks.token_ids(prompt, expected="text or a list of token ids"), cache_salt=salt)

    def request(
        self, prompt: Prompt, params: Any, on_delta: Callable[[Delta], object] | None = None
    ) -> Request:
        [request] = self.requests([prompt], params)
        request.on_delta = on_delta
        return request

    def requests(self, prompts: Iterable[Prompt], params: Any) -> Iterator[Request]:
        """The parameters are checked and compiled once, and all the requests share the result."""
        params = self._checked(params)
        constraint = None
        stops: dict[frozenset[int], Stops | None] = {}
        for prompt in prompts:
            allowance.get().check()
            length, context = len(prompt.token_ids), self.max_model_len
            self.checks.require_room(length, 0 if params.max_tokens == 0 else 1, "a reply")
            self.checks.require_room(length, params.min_tokens, f"min_tokens={params.min_tokens}")
            max_length = context if params.max_tokens is None else min(context, length + params.max_tokens)
            taps = params.hidden_states and self.tap_planner.plan(params.hidden_states, length, max_length)
            if constraint is None and params.structured_outputs is not None:
                constraint = self.grammars.compile(
                    params.structured_outputs, self.need_tokenizer("structured output")
                )
            if prompt.kept_tokens not in stops:
                stops[prompt.kept_tokens] = self._stops(params, prompt.kept_tokens)
            yield Request(
                prompt,
                params,
                max_length=max_length,
                end_tokens=self.end_tokens,
                tokenizer=self.tokenizer,
                constraint=constraint,
                taps=taps,
                stops=stops[prompt.kept_tokens],
            )

    def _checked(self, given: Any) -> SamplingParams:
        if given is None:
            given = self.default_params()
        if not isinstance(given, SamplingParams):
            raise check.refuse("sampling_params", given, "a SamplingParams")
        params = dataclasses.replace(given)  # checked again, and safe from later changes
        if params.max_tokens != 0 or params.hidden_states is None or params.prompt_logprobs is not None:
            self.require_generation()
        for name in ("stop_token_ids", "logit_bias"):
            for token in getattr(params, name) or ():
                check.integer(name, token, 0, self.checks.vocab_size - 1)
        return params

    def _stops(self, params: SamplingParams, kept_tokens: frozenset[int]) -> Stops | None:
        if not params.stop:
            return None
        text = "".join(params.stop)
        skipped = {
            spelling: token
            for spelling, token in self._special_tokens.items()
            if params.skip_special_tokens and token not in kept_tokens and spelling in text
        }
        return Stops(params.stop, skipped)
