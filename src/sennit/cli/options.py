"""Flags that several commands share. A flag that is not given leaves the Python default in force."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sennit import validation as check
from sennit.errors import InvalidArgumentError

if TYPE_CHECKING:
    from sennit import LLM, SamplingParams


def _flag(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, show_default=False)


Model = Annotated[str, typer.Argument(help="A Hugging Face hub id or a folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class MemoryFlags:
    """The options of `LLM` that decide what fits in memory."""

    dtype: Annotated[str | None, _flag("auto (as stored), bfloat16, float16 or float32.")] = None
    quantization: Annotated[str | None, _flag("int8 or int4: quantize the weights at load.")] = None
    kv_cache_dtype: Annotated[str | None, _flag("auto, or int8 for a smaller cache.")] = None
    cache_memory: Annotated[str | None, _flag("The cache budget: bytes, or a size such as 2GiB.")] = None
    max_model_len: Annotated[int | None, _flag("The longest sequence, prompt included.")] = None

    def options(self) -> dict[str, Any]:
        return _given(self)


@dataclass(frozen=True)
class EngineFlags(MemoryFlags):
    """The options of `LLM`."""

    threads: Annotated[int | None, _flag("By default, one per usable physical core.")] = None
    max_num_seqs: Annotated[int | None, _flag("The most sequences in one step.")] = None
    max_num_batched_tokens: Annotated[int | None, _flag("The most tokens in one step.")] = None
    max_step_seconds: Annotated[float | None, _flag("Bounds a prefill step while others decode.")] = None
    enable_prefix_caching: Annotated[
        bool | None, _flag("Reuse computed prefixes.", "--enable-prefix-caching/--no-enable-prefix-caching")
    ] = None
    speculation: Annotated[
        bool | None, _flag("Verify guessed tokens in each step.", "--speculation/--no-speculation")
    ] = None
    load_format: Annotated[str | None, _flag("auto, or dummy for random weights.")] = None

    def load(self, model: str) -> "LLM":
        from sennit import LLM

        return LLM(model, **self.options())


@dataclass(frozen=True)
class SamplingFlags:
    """The fields of `SamplingParams` that shape a printed reply."""

    max_tokens: Annotated[int | None, _flag("By default, up to the end token or context limit.")] = None
    min_tokens: Annotated[int | None, _flag("Don't stop before this many tokens.")] = None
    temperature: Annotated[float | None, _flag("0 always takes the likeliest token.")] = None
    top_p: Annotated[float | None, _flag("Keep the likeliest tokens up to this probability.")] = None
    top_k: Annotated[int | None, _flag("Keep this many tokens; 0 keeps all.")] = None
    min_p: Annotated[float | None, _flag("Drop tokens below this share of the likeliest.")] = None
    seed: Annotated[int | None, _flag("Makes sampling repeatable.")] = None
    presence_penalty: Annotated[float | None, _flag("Subtracted once a token is in the reply.")] = None
    frequency_penalty: Annotated[float | None, _flag("Subtracted for each use in the reply.")] = None
    repetition_penalty: Annotated[float | None, _flag("Above 1, discourages tokens seen so far.")] = None
    logit_bias: Annotated[list[str] | None, _flag("ID=BIAS, added to a logit. Repeatable.")] = None
    stop: Annotated[list[str] | None, _flag("Stop before this text. Repeatable.")] = None
    stop_token_ids: Annotated[list[int] | None, _flag("Stop at this token. Repeatable.")] = None
    ignore_eos: Annotated[bool | None, _flag("Go on past the end token.", "--ignore-eos")] = None

    def params(self, llm: "LLM") -> "SamplingParams":
        return llm.default_sampling_params(**self.overrides())

    def overrides(self) -> dict[str, Any]:
        overrides = _given(self)
        if self.logit_bias:
            overrides["logit_bias"] = dict(map(_parse_logit_bias, self.logit_bias))
        return overrides


def _given(flags: MemoryFlags | SamplingFlags) -> dict[str, Any]:
    return {name: value for name, value in asdict(flags).items() if value is not None}


def _parse_logit_bias(text: str) -> tuple[int, float]:
    token_id, _, bias = text.partition("=")
    try:
        return int(token_id), float(bias)
    except ValueError:
        raise InvalidArgumentError(f"--logit-bias is {text!r}; expected ID=BIAS, such as 504=-5") from None


def parse_layers(flag: str, text: str) -> tuple[int | str, ...]:
    """The model checks their range."""
    from sennit.engine.connectors import NORMED

    try:
        words = text.strip("[] ").replace(",", " ").split()
        return tuple(word if word == NORMED else int(word) for word in words)
    except ValueError:
        raise check.refuse(flag, text, f"ids or {NORMED} with commas, such as 2,15,-1") from None


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each dataclass parameter as one flag per field, and gives the command the dataclass."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    expanded.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
