"""Flags that several commands share. A flag that is not given leaves the Python default in force."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sennit import validation as check
from sennit.errors import InvalidArgumentError
from sennit.options import EngineOptions, OptionFacts

if TYPE_CHECKING:
    from sennit.engine.params import SamplingParams
    from sennit.llm import LLM


_GROUPS = {  # of the engine's options, by a word in their names. The rest are the model's.
    "Cache": ("cache", "caching"),
    "Speed": ("threads", "max_num", "step", "speculation", "draft"),
}


def _flag(text: str, *names: str, group: str = "Sampling") -> Any:
    return typer.Option(*names, help=text, show_default=False, rich_help_panel=group)


Model = Annotated[
    str, typer.Argument(help="A GGUF file, a folder, or a Hugging Face hub id such as owner/name:Q4_K_M.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _engine_flags(wanted: Callable[[OptionFacts], bool]) -> inspect.Signature:
    parameters = []
    for name, about in EngineOptions.about().items():
        if wanted(about):
            kebab = name.replace("_", "-")
            spellings = [f"--{kebab}/--no-{kebab}"] if about.flag_type is bool else []
            group = next(
                (title for title, words in _GROUPS.items() if any(x in name for x in words)), "Model"
            )
            default = getattr(EngineOptions, name)
            text = (
                about.help
                if default is None
                else f"{about.help}  [default: {'on' if default is True else default}]"
            )
            annotation = Annotated[about.flag_type | None, _flag(text, *spellings, group=group)]  # type: ignore[name-defined]
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=None, annotation=annotation))
    return inspect.Signature(parameters)


class MemoryFlags:
    """The options of `LLM` that decide what fits in memory."""

    __signature__ = _engine_flags(lambda about: about.decides_memory)

    def __init__(self, **values: Any) -> None:
        self._values = _given(values)

    def options(self) -> dict[str, Any]:
        return dict(self._values)


class EngineFlags(MemoryFlags):
    """The options of `LLM`."""

    __signature__ = _engine_flags(lambda _: True)

    def load(self, model: str, **defaults: Any) -> "LLM":
        from sennit.llm import LLM

        return LLM(model, **defaults | self.options())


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
        overrides = _given(asdict(self))
        if self.logit_bias:
            overrides["logit_bias"] = dict(map(_parse_logit_bias, self.logit_bias))
        return overrides


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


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
    """Shows Typer each group of flags as one flag per field, and gives the command the group."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        kind = parameter.annotation
        if isinstance(kind, type) and (is_dataclass(kind) or issubclass(kind, MemoryFlags)):
            groups[name] = kind
            parameters += inspect.signature(kind).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{flag: values.pop(flag) for flag in inspect.signature(group).parameters})
        command(**values)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    expanded.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
