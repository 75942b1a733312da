"""From the tensors of a quantized folder to those of the model that it was made from."""

import re
from collections.abc import Mapping

from sennit.checkpoint.config import Config
from sennit.checkpoint.prequantized.layouts import Finder
from sennit.checkpoint.prequantized.method import Method
from sennit.checkpoint.prequantized.numbers import widen
from sennit.checkpoint.reader import TensorEntry
from sennit.checkpoint.tensor import TensorSource
from sennit.checkpoint.weights import E4M3, E5M2
from sennit.errors import CheckpointError

# For rounding activations and the cache, which Sennit keeps in its own formats.
_ACTIVATION_SCALES = re.compile(
    r"[._](input|output|activation|[qkv]|kv|prob)_(scale|global_scale|scale_ub|zero_point)$"
)
# What follows the part of a name that fused matrices and the experts of a layer have in common.
_PROJECTION = re.compile(r"(\.\d+)?\.[^.]+\.weight$")


def decode(
    stored: Mapping[str, TensorSource], method: Method | None, config: Config, *, headers_only: bool = False
) -> dict[str, TensorEntry]:
    """Tensors under the names and in the shapes of the model before it was quantized.

    Scales and group indices are read, to choose each encoding. With `headers_only`, the usual one is assumed.
    """
    if method is None:
        for name, source in stored.items():
            if (is_packed := name.endswith(".qweight")) or source.dtype in (E4M3, E5M2):
                raise CheckpointError(
                    f"The tensor {name} is quantized with {'GPTQ or AWQ' if is_packed else 'FP8'}, but the "
                    "config has no quantization_config to say how. Add it, or use the original model."
                )
        return {name: TensorEntry.of(source) for name, source in stored.items()}
    rest = {name: source for name, source in stored.items() if not _ACTIVATION_SCALES.search(name)}
    finder = Finder(method, rest, headers_only)
    found = list(finder.matrices())
    wide = {
        _PROJECTION.sub("", each.name)
        for each in found
        if any(matrix.needs_wide(headers_only=headers_only) for matrix in each.matrices)
    }
    tensors = {}
    for each in found:
        if each.name in rest or each.name in tensors:
            raise CheckpointError(
                f"The tensor {each.name} is stored twice. Save or download the model again."
            )
        parts = [matrix.source(wide=_PROJECTION.sub("", each.name) in wide) for matrix in each.matrices]
        source = TensorSource.join(parts)
        if each.stack:
            source = source.reshape((each.stack, -1, source.shape[1]))
        if method.name in ("GPTQ", "AWQ"):
            if (
                config.model_type == "gpt2" and each.name != "lm_head.weight"
            ):  # it stores a row for each input
                source = source.transposed()
            if not headers_only:
                _drop_filler_bias(rest, each.name.removesuffix("weight") + "bias", config.text_config())
        kind = each.matrices[0].kind
        label = f"{method.name} {kind}" if kind.startswith("int") else kind
        tensors[each.name] = TensorEntry(source, label, each.num_bytes, is_quantized=kind != "FP8")
    return tensors | {name: TensorEntry.of(source) for name, source in rest.items()}


def _drop_filler_bias(tensors: dict[str, TensorSource], name: str, config: Config) -> None:
    """AutoGPTQ saved a bias of zeros for each layer that has none."""
    is_declared = config.raw.get("attention_bias" if "attn" in name else "mlp_bias") is True
    if name in tensors and not is_declared and not widen(tensors[name].read()).any():
        del tensors[name]
