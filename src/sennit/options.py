"""The options of an engine, checked before anything is read or downloaded."""

import os
import re
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeVar

from sennit import validation as check
from sennit.errors import InvalidArgumentError
from sennit.program.limits import MAX_STEP_TOKENS, MAX_THREADS
from sennit.proposers import Proposer

Value = TypeVar("Value")

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float32", "fp32", "float"), "float32"),
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
    "auto": "auto",
}
_DISK_LIMIT = "10GiB"
ADVICE = {
    "gpu_memory_utilization": "use cache_memory, such as cache_memory='4GiB'",
    "kv_cache_memory_bytes": "use cache_memory",
    "swap_space": "use cache_memory",
    "block_size": "pages have a fixed size; use cache_memory to size the cache",
    "tensor_parallel_size": "use threads",
    "pipeline_parallel_size": "use threads",
    "enforce_eager": "there is no compile step; leave it out",
    "trust_remote_code": "a model's code is never run; leave it out",
    "enable_chunked_prefill": "prefill is always chunked; use max_num_batched_tokens",
    "speculative_config": "prompt lookup is on by default; use speculation or draft_model",
    "seed": "use SamplingParams(seed=...)",
    "logprobs_mode": "use SamplingParams(logprobs_mode=...)",
}


def parse_size(name: str, size: Any) -> int:
    """Bytes, from a number or from text such as "512MB" or "2GiB"."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d{1,9})?)\s*(?:([KMGT])(I?))?B?\s*", size.upper())
        if match is None:
            raise check.refuse(name, size, "a number of bytes, or a size such as '2GiB'")
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
    return check.integer(name, int(size) if isinstance(size, float) and size.is_integer() else size, 1, 2**44)


def _parse_folder(name: str, path: Any) -> str:
    """An absolute path, so that it keeps its meaning if the process changes its folder."""
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)) or "\0" in text:
        raise check.refuse(name, path, "the path of a folder")
    return os.path.abspath(os.path.expanduser(text))


@dataclass(frozen=True)
class OptionFacts:
    """What the commands, the cache and the jobs need to know of an option."""

    flag_type: type
    help: str
    decides_bits: bool = False  # else it changes only how fast a result comes
    decides_memory: bool = False  # so `sennit info` takes it


def _option(default: Value, flag_type: type, help: str, **decides: bool) -> Value:
    return field(default=default, metadata={"about": OptionFacts(flag_type, help, **decides)})


_FORMAT = {"decides_bits": True, "decides_memory": True}


@dataclass(kw_only=True)
class EngineOptions:
    """The one list of options. `LLM`, `Rollout`, the commands' flags and the jobs all take theirs from here."""

    dtype: str = _option("auto", str, "auto (as stored), bfloat16, float16 or float32.", **_FORMAT)
    quantization: str | None = _option(None, str, "int8 or int4: quantize the weights at load.", **_FORMAT)
    kv_cache_dtype: str = _option("auto", str, "auto, or int8 for a smaller cache.", **_FORMAT)
    cache_memory: int | str | None = _option(
        None, str, "The cache budget: bytes, or a size such as 2GiB.", decides_memory=True
    )
    # Some rotary scalings depend on it.
    max_model_len: int | None = _option(None, int, "The longest sequence, prompt included.", **_FORMAT)
    device: str = _option("cpu", str, "cpu, or cuda for an NVIDIA GPU.", **_FORMAT)
    revision: str | None = _option(None, str, "A branch, tag or commit of a hub model.", decides_memory=True)
    chat_template: str | os.PathLike[str] | None = _option(  # noqa: RUF009
        None, str, "A Jinja file, or a template's text, to use instead of the model's."
    )
    adapter: str | os.PathLike[str] | None = _option(  # noqa: RUF009
        None, str, "A PEFT LoRA folder, to merge into the weights at load.", decides_bits=True
    )
    threads: int | None = _option(None, int, "By default, one per usable physical core.")
    max_num_seqs: int = _option(64, int, "The most sequences in one step.")
    max_num_batched_tokens: int = _option(512, int, "The most tokens in one step.")
    max_step_seconds: float | None = _option(None, float, "Bounds a prefill step while others decode.")
    enable_prefix_caching: bool = _option(True, bool, "Reuse computed prefixes.")
    prefix_cache_dir: str | os.PathLike[str] | None = _option(  # noqa: RUF009
        None, str, "A folder in which computed prefixes outlive eviction and restarts."
    )
    prefix_cache_disk: int | str = _option(_DISK_LIMIT, str, "The most that they take there.")
    speculation: bool | Proposer = _option(True, bool, "Verify guessed tokens in each step.")  # noqa: RUF009
    draft_model: str | os.PathLike[str] | None = _option(  # noqa: RUF009
        None, str, "A small model with the same vocabulary, or a draft head, that guesses tokens."
    )
    keep_quantized: bool = _option(
        True, bool, "Keep a large model that is quantized at load, for the next start."
    )
    load_format: str = _option("auto", str, "auto, or dummy for random weights.", decides_bits=True)

    @classmethod
    def about(cls) -> dict[str, OptionFacts]:
        return {option.name: option.metadata["about"] for option in fields(cls)}

    def deciding(self) -> tuple[tuple[str, Any], ...]:
        """The names and values of the options that decide a token's bits."""
        return tuple(
            (name, getattr(self, name)) for name, about in self.about().items() if about.decides_bits
        )

    @classmethod
    def parse(cls, **options: Any) -> Self:
        known = list(cls.about())
        for name in options.keys() - known:
            advice = ADVICE.get(name, f"use {', '.join(known)}")
            raise InvalidArgumentError(f"Sennit has no option {name!r}: {advice}", name)
        return cls(**options)

    def __post_init__(self) -> None:
        dtype = str(self.dtype).removeprefix("torch.")
        if dtype not in _DTYPES:
            raise check.refuse("dtype", self.dtype, "'auto', 'bfloat16', 'float16' or 'float32'")
        self.dtype = _DTYPES[dtype]
        check.choice("quantization", self.quantization, [None, "int8", "int4"])
        check.choice("kv_cache_dtype", self.kv_cache_dtype, ["auto", "int8"])
        check.choice("load_format", self.load_format, ["auto", "dummy"])
        self.device = str(self.device)  # it may be a torch.device
        if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", self.device):
            raise check.refuse("device", self.device, "'cpu', 'cuda' or a numbered GPU such as 'cuda:1'")
        if not isinstance(self.revision, str | None) or self.revision == "":
            raise check.refuse("revision", self.revision, "a branch, a tag or a commit")
        if not isinstance(self.chat_template, str | os.PathLike | None):
            raise check.refuse("chat_template", self.chat_template, "a Jinja file, or a template's text")
        if self.adapter is not None:
            self.adapter = _parse_folder("adapter", self.adapter)
            if self.load_format == "dummy":
                raise check.refuse("adapter", self.adapter, "none with random weights; leave it out")
        check.flag("keep_quantized", self.keep_quantized)
        if self.threads is not None:
            self.threads = check.integer("threads", self.threads, 1, MAX_THREADS)
        if self.cache_memory is not None:
            self.cache_memory = parse_size("cache_memory", self.cache_memory)
        if self.max_model_len is not None:
            self.max_model_len = check.integer("max_model_len", self.max_model_len, 1)
        self.max_num_seqs = check.integer("max_num_seqs", self.max_num_seqs, 1, MAX_STEP_TOKENS)
        self.max_num_batched_tokens = check.integer(
            "max_num_batched_tokens", self.max_num_batched_tokens, 1, MAX_STEP_TOKENS
        )
        check.flag("enable_prefix_caching", self.enable_prefix_caching)
        self._check_disk()
        if not isinstance(self.speculation, bool | Proposer) or isinstance(self.speculation, type):
            raise check.refuse(
                "speculation", self.speculation, "True, False or an object with propose(context)"
            )
        if self.draft_model is not None:
            if not isinstance(self.draft_model, str | os.PathLike) or not os.fspath(self.draft_model):
                raise check.refuse("draft_model", self.draft_model, "a GGUF file, a folder or a hub id")
            if self.device != "cpu":
                raise check.refuse("draft_model", self.draft_model, "none on a GPU; leave it out")
        if self.max_step_seconds is not None:
            self.max_step_seconds = check.number(
                "max_step_seconds", self.max_step_seconds, 0, 3600, above=True
            )

    def _check_disk(self) -> None:
        if self.prefix_cache_dir is None:
            if self.prefix_cache_disk != _DISK_LIMIT:
                raise check.refuse("prefix_cache_disk", self.prefix_cache_disk, "prefix_cache_dir beside it")
            return
        self.prefix_cache_dir = _parse_folder("prefix_cache_dir", self.prefix_cache_dir)
        self.prefix_cache_disk = parse_size("prefix_cache_disk", self.prefix_cache_disk)
        if self.device != "cpu":
            raise check.refuse("prefix_cache_dir", self.prefix_cache_dir, "none on a GPU; leave it out")
        if not self.enable_prefix_caching:
            raise check.refuse(
                "prefix_cache_dir", self.prefix_cache_dir, "none without prefix caching; leave it out"
            )
