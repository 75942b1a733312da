"""The request bodies. These check types and sizes, and `SamplingParams` checks its own ranges."""

import functools
import logging
import math
import reprlib
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)

from sennit.errors import InvalidArgumentError
from sennit.server.explaining import explain
from sennit.server.settings import MAX_LIST_LENGTH, MAX_MESSAGES, MAX_TOP_LOGPROBS
from sennit.server.wire import Json

_log = logging.getLogger("sennit.server")
_MAX_WARNINGS = 16  # for one list of tools

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # a million bad items make one error
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class _Object(BaseModel):
    """A null stands for the field's default."""

    # No defer_build: two threads that build a model at once can get its parent's validator.
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # JSON has one type of number, and some clients write 16 as 16.0.
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in given.items()
            if value is not None or name == "max_tokens"
        }


class Lenient(_Object):
    """A part of a request to which clients add notes of their own, such as ids and hints for caches."""

    model_config = ConfigDict(extra="ignore")


class OtherTool(Lenient):
    """One that the provider would run, such as a web search, or whose input isn't JSON."""

    type: str = Field(min_length=1, max_length=100)


def offered(tools: Sequence[Item | OtherTool]) -> list[Item]:
    """Agents send other kinds of tools unasked, so those are only left out."""
    kinds = dict.fromkeys(tool.type for tool in tools if isinstance(tool, OtherTool))
    for kind in list(kinds)[:_MAX_WARNINGS]:
        warn_once(f"a tool of type {kind!r} can't be offered to the model, so it is left out")
    return [tool for tool in tools if not isinstance(tool, OtherTool)]


@functools.lru_cache(64)
def warn_once(message: str) -> None:
    """An agent repeats itself with every request."""
    _log.warning("%s", message)


def by_tool_type(*known: str, otherwise: str = "other") -> Discriminator:
    """A known type is its own tag, and a tool without a type has the first."""

    def tag(tool: Any) -> str:
        kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
        return known[0] if kind is None else kind if kind in known else otherwise

    return Discriminator(tag)


class Body(_Object):
    # Fields that never change the answer, and unsupported ones with the value at which they have no effect.
    IGNORED: ClassVar = frozenset(
        (
            *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
            *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "request_id", "priority"),
            *("prompt_cache_options", "id_slot", "return_progress", "keep_alive"),
            "verbosity",  # a hint, which no template takes
            # llama-server's settings for a context shift and for samplers that must be off
            *("n_keep", "n_discard", "n_cache_reuse", "mirostat_tau", "mirostat_eta"),
            *("xtc_threshold", "dynatemp_exponent"),
            *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
        )
    )
    _NEUTRAL: ClassVar[Json] = {
        "best_of": 1,
        "suffix": "",
        "echo": False,
        "use_beam_search": False,
        "length_penalty": 1,
        "bad_words": [],
        "modalities": ["text"],
        "add_special_tokens": False,
        "spaces_between_special_tokens": True,
        "include_reasoning": True,
        "functions": [],
        # llama-server's
        **dict.fromkeys(("repeat_penalty", "typical_p", "tfs_z"), 1),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
        **dict.fromkeys(("n_predict", "top_n_sigma"), -1),
        **dict.fromkeys(("min_keep", "n_indent"), 0),
        "post_sampling_probs": False,
        "lora": [],
        "grammar": "",
        "reasoning_format": "auto",
    }

    _SPELLINGS: ClassVar[dict[str, str]] = {}  # other names of fields, each with the field's own

    model: str | None = None

    @classmethod
    def spellings(cls, given: Any) -> dict[str, str]:
        """By its own name, each field that the body gives under another."""
        if not isinstance(given, dict):
            return {}
        found = {}
        for other, own in cls._SPELLINGS.items():
            if given.get(other) is not None and given.get(own) in (None, given[other]):
                found[own] = other
            elif given.get(other) not in (None, cls._NEUTRAL.get(other)):
                raise InvalidArgumentError(f"{own} and {other} differ; expected one of them", other)
        return found

    @classmethod
    def parse(cls, given: Any) -> Self:
        if not isinstance(given, dict):
            raise InvalidArgumentError(f"the body is {reprlib.repr(given)}; expected a JSON object")
        fields, spellings = cls.model_fields, cls.spellings(given)
        given = given | {own: given[other] for own, other in spellings.items()}
        for name, value in given.items():
            if (
                name not in fields
                and name not in cls.IGNORED
                and name not in cls._SPELLINGS
                and value not in (None, cls._NEUTRAL.get(name))
            ):
                raise InvalidArgumentError(
                    f"{name:.60} is {reprlib.repr(value)}, which Sennit doesn't support; leave it out",
                    name[:60],
                )
        try:
            return cls.model_validate({name: value for name, value in given.items() if name in fields})
        except ValidationError as failure:
            raise explain(failure, given) from None


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding, which is no part of the answer


class JsonSchema(_Object):
    name: str = ""
    description: str = ""
    definition: Json = Field(default={"type": "object"}, alias="schema")
    strict: bool = True  # it is enforced either way


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: Json | None = Field(None, alias="schema")  # llama-server's place for it


class StructuredOutputs(_Object):
    definition: Json | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class HiddenStates(_Object):
    layers: Items[int | str] = Field([-1])
    pooling: Literal["last", "mean"] | None = None
    include_output_tokens: bool = False


class KvTransferParams(_Object):
    include_output_tokens: bool = False


class PromptOptions(Body):
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1 is what fits the context
    truncation_side: Literal["left", "right"] = "left"  # the end that is cut


class Sampling(_Object):
    """Fields of `SamplingParams`. Those that are left out come from the model's generation_config."""

    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_LIST_LENGTH)
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] = Field([], max_length=MAX_LIST_LENGTH)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    @field_validator("stop")
    @classmethod
    def _empty_is_no_stop(cls, value: str | list[str]) -> list[str]:
        return [stop for stop in ([value] if isinstance(value, str) else value) if stop]

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _pairs_are_a_mapping(cls, value: Any) -> Any:
        """llama-server takes `[[id, bias], ...]` too, and false bans a token."""
        if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            value = {str(token): bias for token, bias in value}
        if isinstance(value, dict):
            return {token: -100 if bias is False else bias for token, bias in value.items()}
        return value


class GenerationBody(PromptOptions, Sampling):
    _SPELLINGS: ClassVar = {  # llama-server's
        "n_predict": "max_tokens",
        "n_cmpl": "n",
        "repeat_penalty": "repetition_penalty",
        "return_tokens": "return_token_ids",
    }

    n: int = Field(1, ge=1)
    n_probs: TopCount = 0  # llama-server's way to ask for logprobs, with so many of the top ones
    repeat_last_n: int = -1  # llama-server's window for the penalties; -1 is no window
    timings_per_token: bool = False  # llama-server's way to ask for counts and speeds
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = Field(None, max_length=1024)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: Json | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    hidden_states: HiddenStates | None = None
    kv_transfer_params: KvTransferParams | None = None

    @field_validator("seed", "max_tokens", mode="after", check_fields=False)
    @classmethod
    def _minus_one_is_none(cls, value: int | None) -> int | None:
        """So llama-server's clients ask for a random seed, and for no limit."""
        return None if value == -1 else value

    @field_validator("top_p")
    @classmethod
    def _zero_keeps_one_token(cls, value: float | None) -> float | None:
        return math.ulp(0) if value == 0 else value


class CompletionBody(GenerationBody):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: int | None = 16  # here alone a null differs from the default: it sets no limit
    logprobs: TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True


class FunctionName(_Object):
    name: str = Field(min_length=1)


class Function(FunctionName):
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class Tool(_Object):
    type: Literal["function"] = "function"
    function: Function
    cache_control: Json | None = None  # a hint that some agents add; every prefix is cached anyway


class NamedTool(_Object):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(_Object):
    mode: Literal["auto", "required"]
    tools: Items[NamedTool] = Field(max_length=MAX_LIST_LENGTH)


class ToolSubset(_Object):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class FreeformTool(OtherTool):
    type: Literal["custom"]


AnyTool = Annotated[
    Annotated[Tool, Tag("function")] | Annotated[FreeformTool, Tag("custom")],
    by_tool_type("function", "custom", otherwise="function"),
]


class TemplateOptions(_Object):
    tools: Items[AnyTool] = Field([], max_length=MAX_LIST_LENGTH)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field({})
    reasoning_effort: str | None = Field(None, max_length=32)


Messages = Annotated[Items[Json], Field(min_length=1, max_length=MAX_MESSAGES)]


class ChatBody(GenerationBody, TemplateOptions):
    messages: Messages
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: Literal["none", "auto", "required"] | NamedTool | ToolSubset = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _n_probs_asks_for_logprobs(self) -> Self:
        if self.n_probs and not self.logprobs:
            self.logprobs, self.top_logprobs = True, self.n_probs
        return self


class TokenizeBody(Body, TemplateOptions):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None  # by default, for a prompt; a chat template places its own
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Items[int]
