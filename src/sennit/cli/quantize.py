"""`sennit quantize`"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sennit.cli.info import format_size
from sennit.cli.options import Json, Model
from sennit.errors import InvalidArgumentError

if TYPE_CHECKING:
    from sennit.checkpoint import Checkpoint

# Beside its weights, the original needs room for a cache, a step's buffers and two models' logprobs.
_COMPARISON_BYTES = 1 << 30


def quantize(
    model: Model,
    out: Annotated[str, typer.Option(help="A new or empty folder.", show_default=False)],
    quantization: Annotated[str, typer.Option(help="int4 or int8.")] = "int4",
    text: Annotated[
        str | None, typer.Option(help="A file to compare the models on. By default, a short built-in text.")
    ] = None,
    threads: Annotated[int | None, typer.Option(help="By default, one per usable physical core.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub model.")] = None,
    as_json: Json = False,
) -> None:
    """Save a model with 8-bit or 4-bit weights.

    The saved model is then compared with the original.
    """
    from sennit.info import describe
    from sennit.quantize import save_quantized
    from sennit.quantize.save import open_original

    original = describe(model, revision=revision)
    checkpoint = open_original(model, revision)
    prompts = _read_prompts(checkpoint, text, original["max_model_len"])
    num_bytes = save_quantized(model, out, quantization, threads=threads, revision=revision)
    report = {"out": out, "quantization": quantization, "bytes": num_bytes}
    if not as_json:
        bits = 8 * num_bytes / original["num_parameters"]
        print(f"Saved {out} in {quantization}: {format_size(num_bytes)}, {bits:.2f} bits a weight")
    result = _compare(str(checkpoint.folder), out, prompts, original["weight_bytes"], threads)
    if as_json:
        print(json.dumps(report | result, indent=2))
    elif "not_compared" in result:
        print(f"Not compared with the original: {result['not_compared']}")
    else:
        print(
            f"Against the original on {result['num_tokens']:,} tokens: mean KL {result['mean_kl']:.4f}, "
            f"top-token agreement {result['top_token_agreement']:.1%}"
        )


def _read_prompts(checkpoint: "Checkpoint", text: str | None, context: int) -> list[list[int]]:
    """Before the long part, so that a bad text costs no time. There are none without a tokenizer."""
    from sennit.quantize.quality import CHUNK_TOKENS, read_sample
    from sennit.text import Tokenizer

    if tokenizer := Tokenizer.load(checkpoint.tokenizer_source):
        return read_sample(tokenizer, text, min(CHUNK_TOKENS, context))
    if text is not None:
        raise InvalidArgumentError(
            f"{checkpoint.name} has no tokenizer, which --text needs; leave --text out"
        )
    return []


def _compare(
    model: str, out: str, prompts: list[list[int]], original_bytes: int, threads: int | None
) -> dict[str, Any]:
    from sennit import system
    from sennit.llm import LLM
    from sennit.quantize import measure_agreement

    if not prompts:
        return {"not_compared": "the model has no tokenizer"}
    length = max(map(len, prompts))
    options: dict[str, Any] = {"threads": threads, "max_model_len": length, "enable_prefix_caching": False}
    with LLM(out, **options) as quantized:
        needed, available = original_bytes + _COMPARISON_BYTES, system.available_memory()
        if needed > available:
            sizes = f"it needs {format_size(needed)} and {format_size(available)} is free"
            return {"not_compared": f"the unquantized model doesn't fit in memory ({sizes})"}
        with LLM(model, **options) as reference:
            return asdict(measure_agreement(reference, [quantized], prompts)[0])
