"""How to sample one request."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from sennit import validation as check
from sennit.engine.connectors import HiddenStatesParams
from sennit.engine.structured import StructuredOutputsParams
from sennit.errors import InvalidArgumentError
from sennit.text.messages import check_text

MAX_SAMPLES = 4096
MAX_TOP_LOGPROBS = 1024
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096


@dataclass(kw_only=True)
class SamplingParams:
    """The names and defaults are vLLM's.

    Logits pass through `logit_bias`, `min_tokens`, the penalties, `temperature`, `min_p`, `top_k` and
    `top_p`, in that order. `logprobs` 0 reports the chosen token, k adds the top k, and -1 reports all.
    """

    n: int = 1
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: str = "raw_logprobs"  # or "processed_logprobs": of the distribution that was sampled

    structured_outputs: StructuredOutputsParams | None = None
    hidden_states: HiddenStatesParams | None = None

    def __new__(cls, *args: Any, **options: Any) -> Self:
        known = [field.name for field in fields(cls)]
        for name in options.keys() - known:
            raise InvalidArgumentError(f"SamplingParams has no option {name!r}; use {', '.join(known)}", name)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self.n = check.integer("n", self.n, 1, MAX_SAMPLES)
        if self.max_tokens is not None:
            self.max_tokens = check.integer("max_tokens", self.max_tokens, 0, 2**63)
        longest = check.MAX_COUNT if self.max_tokens is None else min(self.max_tokens, check.MAX_COUNT)
        self.min_tokens = check.integer("min_tokens", self.min_tokens, 0, longest)
        self.temperature = check.number("temperature", self.temperature, 0, math.inf)
        self.top_p = check.number("top_p", self.top_p, 0, 1, above=True)
        self.top_k = check.integer("top_k", self.top_k, -1, 2**31 - 1)
        self.min_p = check.number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            self.seed = check.integer("seed", self.seed, -(2**63), 2**64 - 1)
        self.presence_penalty = check.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = check.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = check.number(
            "repetition_penalty", self.repetition_penalty, 0, math.inf, above=True
        )
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "detokenize"):
            check.flag(name, getattr(self, name))
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                setattr(self, name, check.integer(name, getattr(self, name), -1, MAX_TOP_LOGPROBS))
        check.choice("logprobs_mode", self.logprobs_mode, ("raw_logprobs", "processed_logprobs"))
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise check.refuse("structured_outputs", self.structured_outputs, "a StructuredOutputsParams")
        if not isinstance(self.hidden_states, HiddenStatesParams | None):
            raise check.refuse("hidden_states", self.hidden_states, "a HiddenStatesParams")
        self._check_stops()
        self._check_bias()

    def _check_stops(self) -> None:
        stops = [self.stop] if isinstance(self.stop, str) else [] if self.stop is None else self.stop
        if (
            not isinstance(stops, Sequence)
            or len(stops) > MAX_STOPS
            or not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops)
        ):
            raise check.refuse(
                "stop", self.stop, f"at most {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters"
            )
        for stop in stops:
            check_text(stop, "stop")
        if stops and not self.detokenize:
            raise check.refuse("stop", self.stop, "none, since stop strings need detokenize=True")
        self.stop = list(stops)
        try:
            tokens = [] if self.stop_token_ids is None else list(self.stop_token_ids)
        except TypeError:
            raise check.refuse("stop_token_ids", self.stop_token_ids, "a list of token ids") from None
        self.stop_token_ids = [check.integer("stop_token_ids", token, 0) for token in tokens]

    def _check_bias(self) -> None:
        if self.logit_bias is None:
            return
        if not isinstance(self.logit_bias, Mapping):
            raise check.refuse("logit_bias", self.logit_bias, "a mapping from token ids to numbers")
        biases = {}
        for token, bias in self.logit_bias.items():
            key = int(token) if isinstance(token, str) and token.isdecimal() and len(token) < 12 else token
            # Minus infinity forbids a token.
            value = bias if bias == -math.inf else check.number("logit_bias", bias, -1e30, 1e30)
            biases[check.integer("logit_bias", key, 0)] = value
        self.logit_bias = biases
