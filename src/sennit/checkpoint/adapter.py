"""A LoRA adapter as PEFT saves it, read as changes to the model's tensors."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sennit.checkpoint.files import read_json
from sennit.checkpoint.folders import list_folder
from sennit.checkpoint.tensor import TensorSource, to_float32
from sennit.checkpoint.weights import list_file, type_name
from sennit.errors import CheckpointError
from sennit.program.formats import FLOAT_TYPES, Array

_CONFIG_FILE, _WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_MERGE_YOURSELF = "Merge it with PEFT's merge_and_unload, and load what that saves"
# PEFT turns on each variant of LoRA with a key of this form. An unknown one may change the result.
_VARIANT = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication|trainable_token_indices")
_KNOWN_VARIANTS = {"use_rslora", "use_dora"} | {
    f"{name}_config"
    for name in ("runtime", "megatron", "loftq", "eva", "corda", "astra", "lora_ga", "velora")
}
# The other ways to begin change the model's own weights, and the folder doesn't hold those.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# A layer's name, a `.base_layer` for each wrapper around this one, and the tensor's part in the layer.
_LORA_TENSOR = re.compile(
    r"(.+?)((?:\.base_layer)*)\.lora_(A\.weight|B\.weight|B\.bias|embedding_[AB]|magnitude_vector)(?:\.weight)?"
)
# The tensors that hold all experts, in the order that PEFT wraps them.
_STACKS = ("gate_up_proj", "up_proj", "down_proj")
# By model type, the layers whose weights transformers holds with inputs first.
_FLIPPED_LAYERS = {"gpt2": (".c_attn", ".c_proj", ".c_fc"), "gpt_oss": (".experts",)}


@dataclass
class Changes:
    """By the names and in the layouts of transformers. They apply in this order."""

    bases: dict[str, TensorSource] = field(
        default_factory=dict
    )  # the model's own tensors, as they were saved
    copies: dict[str, TensorSource] = field(default_factory=dict)  # trained whole, and so tied to no other
    deltas: dict[str, TensorSource] = field(default_factory=dict)
    lengths: dict[str, TensorSource] = field(default_factory=dict)  # DoRA's norm for each output


def adapter_files(folder: Path) -> list[Path]:
    names = list_folder(folder) if folder.is_dir() else []
    if _CONFIG_FILE not in names:
        raise CheckpointError(
            f"The adapter is {folder}, which is not a folder with {_CONFIG_FILE}. "
            "Pass the folder that PEFT's save_pretrained wrote."
        )
    if _WEIGHTS_FILE not in names:
        raise CheckpointError(
            f"{folder} has no {_WEIGHTS_FILE}, and pickles, which can run code, are never loaded. "
            "Save the adapter again with safe_serialization=True."
        )
    return [folder / _CONFIG_FILE, folder / _WEIGHTS_FILE]


class Adapter:
    """Opening one checks its settings and its header. Only `changes` reads tensors."""

    def __init__(self, folder: Path) -> None:
        self._config_path, self._weights_path = adapter_files(folder)
        self._settings = settings = read_json(self._config_path)
        if settings.get("peft_type") != "LORA":
            raise self._bad_setting("peft_type", f"'LORA'. {_MERGE_YOURSELF}")
        if settings.get("init_lora_weights") not in _PLAIN_STARTS:
            advice = "Save the adapter with path_initial_model_for_weight_conversion, or merge it with PEFT"
            raise self._bad_setting(
                "init_lora_weights", f"one that leaves the model's weights alone. {advice}"
            )
        for key, value in settings.items():
            if value and _VARIANT.fullmatch(key) and key not in _KNOWN_VARIANTS:
                raise self._bad_setting(key, f"plain LoRA, rsLoRA or DoRA. {_MERGE_YOURSELF}")
        self._tensors = list_file(self._weights_path)
        for name, source in self._tensors.items():
            if source.dtype not in FLOAT_TYPES or not math.prod(source.shape):
                found = f"is {type_name(source.dtype)} of shape {list(source.shape)}"
                raise self._bad_tensor(name, f"{found}; expected some floats of 16 or 32 bits")

    def changes(self, model_type: str) -> Changes:
        changes, flipped = Changes(), _FLIPPED_LAYERS.get(model_type, ())
        layers: dict[str, dict[int, dict[str, Array]]] = {}  # by name, wrapper and part
        for stored_name, source in self._tensors.items():
            name = stored_name.removeprefix("base_model.model.")
            if match := _LORA_TENSOR.fullmatch(name):
                if not np.isfinite(values := to_float32(source.read())).all():
                    raise self._bad_tensor(name, "holds NaN or infinity; use an earlier checkpoint")
                layers.setdefault(match[1], {}).setdefault(match[2].count("."), {})[match[3]] = values
            elif ".base_layer." in name:
                changes.bases[name.replace(".base_layer.", ".")] = source
            else:
                changes.copies[name] = source
        for layer, wrappers in layers.items():
            parameters: Sequence[str | None] = self._targeted_parameters(layer)
            parameters = parameters or [None]
            if len(wrappers) != len(parameters):
                raise self._bad_tensor(layer, "doesn't match the adapter's target_parameters")
            for parameter, depth in zip(parameters, sorted(wrappers, reverse=True), strict=True):
                self._add_layer(
                    changes, layer, parameter, wrappers[depth], is_flipped=layer.endswith(flipped)
                )
        return changes

    def _targeted_parameters(self, layer: str) -> list[str]:
        """Empty if PEFT has wrapped the layer as a module."""
        targets = self._settings.get("target_parameters") or []
        if not isinstance(targets, list):
            raise self._bad_setting("target_parameters", "a list of names")
        endings = tuple(f".{target}" for target in targets)
        names = _STACKS if layer.endswith(".experts") else ("weight",)
        return [name for name in names if f".{layer}.{name}".endswith(endings)]

    def _add_layer(
        self,
        changes: Changes,
        layer: str,
        parameter: str | None,
        parts: dict[str, Array],
        *,
        is_flipped: bool,
    ) -> None:
        place, weight = f"{layer}.{parameter}" if parameter else layer, f"{layer}.{parameter or 'weight'}"
        rank, alpha = (
            self._number("r", "rank_pattern", place),
            self._number("lora_alpha", "alpha_pattern", place),
        )
        is_embedding, is_dora = "embedding_A" in parts, bool(self._settings.get("use_dora"))
        if is_embedding and is_dora:
            raise self._bad_tensor(
                layer, f"is an embedding with DoRA; expected plain LoRA there. {_MERGE_YOURSELF}"
            )
        factors = ("embedding_A", "embedding_B") if is_embedding else ("A.weight", "B.weight")
        vectors = ["magnitude_vector"] * is_dora + ["B.bias"] * ("B.bias" in parts)
        shapes = {part: list(values.shape) for part, values in parts.items()}
        if not _fit(shapes, factors, vectors, rank, is_stack=parameter is not None):
            kind = "DoRA" if is_dora else "LoRA"
            raise self._bad_tensor(
                layer, f"has the parts {shapes}; expected a matrix's {kind} of rank {rank}"
            )

        scale = alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
        down, up = (parts[part] for part in factors)
        count = round(len(down) / rank)
        is_flipped |= is_embedding
        # A stack's experts take turns in `up`, and follow one another in `down`.
        pairs = [(up[:, index::count], rows) for index, rows in enumerate(np.split(down, count))]
        delta = TensorSource.join([_product(b, a, scale, is_flipped=is_flipped) for b, a in pairs])
        is_stack = count > 1 or parameter in _STACKS
        changes.deltas[weight] = delta.reshape((count, -1, delta.shape[1])) if is_stack else delta
        if "B.bias" in parts:
            changes.deltas[f"{layer}.bias"] = TensorSource.from_array(scale * parts["B.bias"])
        if is_dora:
            column = parts["magnitude_vector"][:, None]
            changes.lengths[weight] = TensorSource.from_array(column.T if is_flipped else column)

    def _number(self, key: str, patterns_key: str, place: str) -> float:
        """The value of the first pattern that matches the end of `place`, or else the general one."""
        try:
            patterns = self._settings.get(patterns_key) or {}
            found = [patterns[text] for text in patterns if re.fullmatch(rf"(.*\.)?({text})", place)]
        except (re.error, TypeError):
            raise self._bad_setting(patterns_key, "regular expressions, each with a number") from None
        value: Any = found[0] if found else self._settings.get(key, 8)
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise self._bad_setting(patterns_key if found else key, "a number")
        return value  # type: ignore[no-any-return]

    def _bad_setting(self, key: str, expected: str) -> CheckpointError:
        found = f"{self._settings.get(key)!r:.80}"
        return CheckpointError(f"{key} in {self._config_path} is {found}; expected {expected}.")

    def _bad_tensor(self, name: str, fault: str) -> CheckpointError:
        return CheckpointError(f"{name!r} in {self._weights_path} {fault}.")


def _fit(
    shapes: Mapping[str, list[int]],
    factors: tuple[str, str],
    vectors: list[str],
    rank: float,
    *,
    is_stack: bool,
) -> bool:
    """Whether a layer has just these parts: two factors of this rank, and vectors with a value for each output."""
    if shapes.keys() != {*factors, *vectors} or any(len(shapes[part]) != 2 for part in factors):
        return False
    (inner, _), (outputs, other_inner) = (shapes[part] for part in factors)
    has_rank = rank >= 1 and rank % 1 == 0 and (inner % rank == 0 if is_stack else inner == rank)
    return has_rank and inner == other_inner and all(shapes[part] == [outputs] for part in vectors)


def _product(up: Array, down: Array, scale: float, *, is_flipped: bool) -> TensorSource:
    """`scale * up @ down` or its transpose, with the same bits however BLAS orders the sums.

    Each row of one factor and column of the other is rounded to a grid so coarse that float64 adds their
    products without error. That keeps 24 bits at rank 32, and 22 at rank 512.
    """
    num_bits = min((53 - (len(down) - 1).bit_length()) // 2, 24)
    left, right = _on_grid(up, num_bits), _on_grid(down.T, num_bits)
    if is_flipped:
        left, right = right, left

    def rows(start: int, stop: int) -> Array:
        exact = left[start:stop].astype(np.float64) @ right.T.astype(np.float64)
        return np.multiply(exact, scale, dtype=np.float32)

    return TensorSource.of_rows((len(left), len(right)), np.dtype(np.float32), rows)


def _on_grid(rows: Array, num_bits: int) -> Array:
    """Each row as whole multiples of one power of two, none above 2 ** `num_bits`."""
    shift = num_bits - np.frexp(np.abs(rows).max(axis=1, keepdims=True))[1]
    return np.ldexp(np.rint(np.ldexp(rows, shift)), -shift)  # type: ignore[no-any-return]
