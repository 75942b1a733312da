"""What a config says of its quantization, and whether Sennit can compute it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sennit.checkpoint.config import Config
from sennit.checkpoint.files import read_json
from sennit.errors import CheckpointError

_COMPRESSED_FORMATS = (
    "dense",
    "mixed-precision",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4", "W4A16_NVFP4")
# Each changes a layer's inputs or adds to its outputs.
_TRANSFORMS = ("rotation", "adapter", "transform_config", "moe_sparsity_config")


class Scheme(NamedTuple):
    """One way in which a model's matrices are quantized."""

    bits: int
    block_rows: int = 1  # that share a scale
    block_inputs: int | None = None  # None is all of a row


@dataclass(frozen=True)
class Method:
    """Tensors' names and shapes say the rest, since a model may mix schemes and leave layers in floats."""

    name: str
    schemes: tuple[Scheme, ...] = ()
    zero_offset: int = 0  # the first GPTQ format stores each zero less one
    reorders_inputs: bool = False

    @staticmethod
    def of(model: str, folder: Path, config: Config) -> "Method | None":
        if (section := _find_section(folder, config)) is None:
            return None
        default = "modelopt" if "quant_algo" in section else "an unnamed method"
        name = section.text("quant_method", default=default).lower()
        try:
            if name not in _PARSERS:
                raise _UnsupportedError(name, "GPTQ, AWQ, compressed-tensors, ModelOpt, FP8 or MXFP4")
            for key in _TRANSFORMS:
                if section.raw.get(key):
                    raise _UnsupportedError(f"{name} and has a {key}", "only quantized weights")
            return _PARSERS[name](section)
        except _UnsupportedError as error:
            found, expected = error.args
            raise CheckpointError(
                f"{model} is quantized with {found}; Sennit reads {expected}. Use the original model or a GGUF file."
            ) from None


class _UnsupportedError(Exception):
    """Has what was found, and what is read."""


def _find_section(folder: Path, config: Config) -> Config | None:
    for part in (config, config.text_config()):
        if (section := part.section("quantization_config")).raw:
            return section
    if content := read_json(folder / "hf_quant_config.json", optional=True):
        return Config(content).section("quantization").with_defaults(quant_method="modelopt")
    for file, name in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if content := read_json(folder / file, optional=True):
            return Config(content).with_defaults(quant_method=name)
    return None


def _require(method: str, key: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        raise _UnsupportedError(f"{method}, with {key} {value}", ", ".join(map(str, allowed)))


def _group_size(section: Config, *keys: str) -> int | None:
    size = section.integer(*keys, default=-1, minimum=-1)
    return size if size > 0 else None


def _blocks(section: Config, key: str) -> tuple[int, int] | None:
    match section.items(key, default=None):
        case None:
            return None
        case [int(rows), int(inputs)] if min(rows, inputs) > 0:
            return rows, inputs
    raise CheckpointError(
        f"The config's {key} is {section.raw[key]}; expected two sizes. Correct config.json."
    )


def _gptq(section: Config) -> Method:
    default = "marlin" if section.flag("is_marlin_format", default=False) else "gptq"
    layout = section.text("checkpoint_format", "format", default=default).lower()
    _require("gptq", "the format", layout, ("gptq", "gptq_v2"))
    _require("gptq", "bits", bits := section.integer("bits", default=4), (2, 3, 4, 8))
    return Method(
        "GPTQ",
        (Scheme(bits, block_inputs=_group_size(section, "group_size")),),
        zero_offset=int(layout == "gptq"),
        reorders_inputs=section.flag("desc_act", default=False),
    )


def _awq(section: Config) -> Method:
    for key in ("version", "checkpoint_format", "format"):
        _require("awq", f"the {key}", section.text(key, default="gemm").lower(), ("gemm",))
    if "llm" in (backend := section.text("backend", default="autoawq").lower()):
        raise _UnsupportedError(f"awq, with the backend {backend}", "AutoAWQ's layout")
    _require("awq", "bits", section.integer("bits", "w_bit", default=4), (4,))
    return Method("AWQ", (Scheme(4, block_inputs=_group_size(section, "group_size", "q_group_size")),))


def _compressed_tensors(section: Config) -> Method:
    name = "compressed-tensors"
    _require(name, "the format", section.text("format", default="dense"), _COMPRESSED_FORMATS)
    _require(
        name, "the sparsity", section.section("sparsity_config").text("format", default="dense"), ("dense",)
    )
    groups, schemes = section.section("config_groups"), []
    for group in map(groups.section, groups.raw):
        _require(name, "the format", group.text("format", default="dense"), _COMPRESSED_FORMATS)
        if not (weights := group.section("weights")).raw:
            continue
        # Before that, the weights are floats that have yet to be rounded by the scales beside them.
        _require(
            name, "the status", section.text("quantization_status", default="compressed"), ("compressed",)
        )
        _require(name, "the type", kind := weights.text("type", default="int"), ("int", "float"))
        bits = weights.integer("num_bits", default=8)
        _require(name, f"{kind} bits", bits, tuple(range(1, 9)) if kind == "int" else (4, 8))
        blocks = _blocks(weights, "block_structure") or (1, _group_size(weights, "group_size"))
        schemes.append(Scheme(bits, *blocks))
    return Method(name, tuple(schemes), reorders_inputs=True)  # it stores an order only if it has changed it


def _modelopt(section: Config) -> Method:
    layers = section.section("quantized_layers")
    is_mixed = section.text("quant_algo", default=None) == "MIXED_PRECISION"
    for part in map(layers.section, layers.raw) if is_mixed else [section]:
        if algorithm := part.text("quant_algo", default=None):  # with none, only the cache is quantized
            _require("modelopt", "the algorithm", algorithm, _MODELOPT_ALGORITHMS)
    return Method("ModelOpt", (Scheme(8, 128, 128),))


def _fp8(section: Config) -> Method:
    blocks = _blocks(section, "weight_block_size")
    return Method("FP8", (Scheme(8, *blocks),) if blocks else ())


_PARSERS: dict[str, Callable[[Config], Method]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "modelopt_mixed": _modelopt,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp8": _fp8,
    "mxfp4": lambda _: Method("MXFP4"),
}
