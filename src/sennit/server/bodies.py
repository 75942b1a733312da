"""The request bodies. These check types and sizes, and `SamplingParams` checks its own ranges."""

import math
import reprlib
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from sennit.errors import InvalidArgumentError
from sennit.server.settings import MAX_LIST_LENGTH, MAX_MESSAGES, MAX_TOP_LOGPROBS
from sennit.server.wire import Json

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


class Body(_Object):
    # Fields that never change the answer, and unsupported ones with the value at which they have no effect.
    _IGNORED: ClassVar = frozenset(
        (
            *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
            *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "request_id", "priority"),
            *("prompt_cache_options", "id_slot", "timings_per_token", "return_progress", "keep_alive"),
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
        "verbosity": "medium",
        "add_special_tokens": False,
        "spaces_between_special_tokens": True,
        "include_reasoning": True,
        "functions": [],
        # llama-server's
        **dict.fromkeys(("repeat_penalty", "typical_p", "tfs_z"), 1),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs"), 0),
        "n_predict": -1,
        "grammar": "",
        "reasoning_format": "auto",
    }

    model: str | None = None

    @classmethod
    def parse(cls, given: Any) -> Self:
        if not isinstance(given, dict):
            raise InvalidArgumentError(f"the body is {reprlib.repr(given)}; expected a JSON object")
        fields = cls.model_fields
        for name, value in given.items():
            if (
                name not in fields
                and name not in cls._IGNORED
                and value not in (None, cls._NEUTRAL.get(name))
            ):
                raise InvalidArgumentError(
                    f"{name:.60} is {reprlib.repr(value)}, which Sennit doesn't support; leave it out",
                    name[:60],
                )
        try:
            return cls.model_validate({name: value for name, value in given.items() if name in fields})
        except ValidationError as failure:
            raise _explain(failure, given) from None


def _explain(failure: ValidationError, given: Any) -> InvalidArgumentError:
    """A union fails once for each member. The deepest failures are those of the member that was meant."""
    problems: dict[tuple[str, ...], list[Any]] = {}
    for error in failure.errors(include_url=False)[:16]:
        path, value = [], given
        for position, step in enumerate(error["loc"], 1):  # its other steps are the names of members
            if isinstance(step, int) or (isinstance(value, dict) and step in value):
                path.append(f"[{step}]" if isinstance(step, int) else f".{step:.60}")
                value = value[step]
            elif error["type"] == "missing" and position == len(error["loc"]):
                path.append(f".{step}")
        problems.setdefault(tuple(path), []).append(error)
    deepest = max(problems, key=len)
    field, errors = "".join(deepest).removeprefix("."), problems[deepest]
    if errors[0]["type"] == "missing":
        return InvalidArgumentError(f"{field} is missing; it is required", field)
    reasons = dict.fromkeys(
        "Sennit doesn't support it" if error["type"] == "extra_forbidden" else error["msg"]
        for error in errors
    )
    reason = ", or ".join(text.replace("Input should be", "expected") for text in reasons)
    return InvalidArgumentError(f"{field} is {reprlib.repr(errors[0]['input'])}; {reason}", field)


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

    n: int = Field(1, ge=1)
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


class GenerationBody(PromptOptions, Sampling):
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


class TemplateOptions(_Object):
    tools: Items[Tool] = Field([], max_length=MAX_LIST_LENGTH)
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
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True


class TokenizeBody(Body, TemplateOptions):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None  # by default, for a prompt; a chat template places its own
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Items[int]
