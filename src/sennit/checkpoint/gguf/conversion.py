"""Undoing what llama.cpp's converter does to tensors. Nothing is read until a tensor is."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sennit.checkpoint.config import Config
from sennit.checkpoint.gguf import names
from sennit.checkpoint.gguf.architectures import Architecture
from sennit.checkpoint.tensor import TensorSource, to_float32
from sennit.errors import CheckpointError

_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(.+)")
_FLOAT32 = np.dtype(np.float32)


def _changed(source: TensorSource, change: Callable[[NDArray[np.float32]], NDArray[Any]]) -> TensorSource:
    return TensorSource.computed(
        source.shape, _FLOAT32, lambda: change(to_float32(source.read())).astype(_FLOAT32)
    )


def _respelled(name: str, table: Mapping[str, str]) -> str | None:
    stem, dot, suffix = name.partition(".")
    return table.get(name) or (table[stem] + dot + suffix if stem in table else None)


class Conversion:
    """From a file's tensors to those that the family reads."""

    def __init__(self, file_name: str, architecture: Architecture, config: Config, num_blocks: int) -> None:
        self._file_name = file_name
        self._architecture = architecture
        self._config = config
        self._num_blocks = num_blocks
        self._layer_names = {**names.USUAL, **architecture.layer_names}
        self._outer_names = {**names.OUTSIDE_LAYERS, **architecture.outer_names}
        # Endings of the tensors that are weights of their own, although they are named like a matrix's scale.
        self.own_scales = tuple(f".{name}" for name in self._layer_names if name.endswith(".scale"))

    def undo(self, stored: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
        tensors: dict[str, TensorSource] = {}
        for stored_name, stored_source in stored.items():
            for name, source in self._undo_one(stored_name, stored_source, stored):
                if tensors.setdefault(name, source) is not source:
                    raise self._refuse(stored_name, f"holds {name}, and so does another tensor")
        return tensors

    def _refuse(self, name: str, fault: str) -> CheckpointError:
        return CheckpointError(
            f"In {self._file_name}, the tensor {name!r:.100} {fault}. Convert the model again."
        )

    def _undo_one(
        self, name: str, source: TensorSource, stored: Mapping[str, TensorSource]
    ) -> Iterator[tuple[str, TensorSource]]:
        prefix, table, parts = "", self._outer_names, {name: source}
        if (match := _LAYER.fullmatch(name)) and (layer := int(match[1])) < self._num_blocks:
            if layer >= (num_layers := self._config.integer("num_hidden_layers")):
                if layer == num_layers:
                    with suppress(CheckpointError):  # the head is then incomplete, and the model still whole
                        yield from self._undo_mtp(name, layer, match[2], stored)
                return
            prefix, table = f"model.layers.{layer}.", self._layer_names
            parts = self._regrouped(name, layer, match[2], stored)
        for part, part_source in parts.items():
            if (spelled := _respelled(part, table)) is None:
                raise self._refuse(name, f"has no place in a {self._config.model_type} model")
            yield prefix + spelled, self._restored(name, part, part_source)

    def _undo_mtp(
        self, name: str, layer: int, local_name: str, stored: Mapping[str, TensorSource]
    ) -> Iterator[tuple[str, TensorSource]]:
        """The first block that drafts tokens gets Qwen's names, whatever the family."""
        if local_name in names.AROUND_MTP:
            kind = "output_norm.weight" if "norm" in local_name else local_name
            yield names.AROUND_MTP[local_name], self._restored(name, kind, stored[name])
            return
        for part, source in self._regrouped(name, layer, local_name, stored).items():
            if spelled := _respelled(part, self._layer_names):
                yield f"mtp.layers.0.{spelled}", self._restored(name, part, source)

    def _regrouped(
        self, name: str, layer: int, local_name: str, stored: Mapping[str, TensorSource]
    ) -> dict[str, TensorSource]:
        """Split what the converter joined, and join what it split. The results still have GGUF's names."""
        config, source = self._config, stored[name]
        stem, dot, suffix = local_name.partition(".")
        num_rows = source.shape[0]
        is_recurrent = config.items("layer_types", default=[])[layer : layer + 1] == ["linear_attention"]
        if stem == "attn_qkv" and not (is_recurrent and stem in self._layer_names):
            heads = config.section("per_layer_config").section(str(layer))
            heads = heads if heads.raw else config
            kv_rows = heads.integer("num_key_value_heads") * heads.integer("head_dim", default=1)
            kv_rows = num_rows // 3 if is_recurrent else kv_rows
            widths = {"attn_q": num_rows - 2 * kv_rows, "attn_k": kv_rows, "attn_v": kv_rows}
        elif stem == "attn_qkv_gate" and "linear_value_head_dim" in config:
            gate_rows = config.integer("linear_num_value_heads") * config.integer("linear_value_head_dim")
            widths = {"attn_qkv": num_rows - gate_rows, "attn_gate": gate_rows}
        elif stem == "ssm_beta_alpha":
            widths = {"ssm_beta": num_rows - num_rows // 2, "ssm_alpha": num_rows // 2}
        elif local_name in ("attn_k_b.weight", "attn_v_b.weight") and "kv_lora_rank" in config:
            expansion = self._latent_expansion(layer, stored)
            return {"attn_kv_b.weight": expansion} if stem == "attn_k_b" else {}
        else:
            return {local_name: source}
        if min(widths.values()) <= 0:
            raise self._refuse(name, f"has only {num_rows} rows, too few for its parts")
        parts, first = {}, 0
        for part, width in widths.items():
            parts[part + dot + suffix] = source.narrow(first, first + width)
            first += width
        return parts

    def _latent_expansion(self, layer: int, stored: Mapping[str, TensorSource]) -> TensorSource:
        """Each head's rows for keys and then for values. The file has the former transposed."""
        heads, rank, key_dim, value_dim = map(
            self._config.integer, ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
        )
        shapes = {"k": (heads, rank, key_dim), "v": (heads, value_dim, rank)}
        halves = []
        for part, shape in shapes.items():
            name = f"blk.{layer}.attn_{part}_b.weight"
            if name not in stored or stored[name].shape != shape:
                raise self._refuse(name, f"is missing or hasn't the shape {list(shape)}")
            halves.append(stored[name])
        keys, values = halves

        dtype = keys.dtype if keys.dtype == values.dtype else _FLOAT32

        def join() -> NDArray[Any]:
            first, second = (
                half.read() if half.dtype == dtype else to_float32(half.read()) for half in halves
            )
            return np.concatenate([first.swapaxes(1, 2), second], axis=1)

        return TensorSource.computed((heads * (key_dim + value_dim), rank), dtype, join)

    def _restored(self, name: str, local_name: str, source: TensorSource) -> TensorSource:
        """One tensor's original order, values and shape. Files differ in the axes of size 1 that they keep."""
        stem, architecture = local_name.partition(".")[0], self._architecture
        if stem in ("attn_q", "attn_k") and architecture.interleaves_rotary:
            return self._in_halves(name, source)
        if stem == "ssm_a":
            is_kimi = self._config.model_type == "kimi_linear"
            logs = _changed(source, lambda rates: self._log_rates(name, rates))
            return logs.reshape((1, 1, -1, 1) if is_kimi else (-1,))
        if stem in ("ssm_d", "ssm_norm"):
            return source.reshape((-1,))
        if local_name.startswith(("ssm_conv1d", "shortconv.conv.")) and local_name.endswith(".weight"):
            return source.reshape((-1, 1, source.shape[-1]))
        if stem == "ffn_gate_inp_shexp":
            return source.reshape((1, -1))
        if stem.endswith("_norm") and architecture.norms_include_one:
            return _changed(source, lambda weight: weight - 1)  # exact for any weight that is such a sum
        return source

    def _in_halves(self, name: str, source: TensorSource) -> TensorSource:
        """In each head, rows 2j and 2j + 1 go back to j and j + dim / 2."""
        dim, num_rows = self._config.integer("head_dim"), source.shape[0]
        if dim % 2 or num_rows % dim:
            raise self._refuse(
                name, f"has {num_rows} rows, which aren't whole heads of {dim} paired channels"
            )
        order = np.arange(num_rows).reshape(-1, dim // 2, 2).swapaxes(1, 2).reshape(-1)
        return source.take_rows(order)

    def _log_rates(self, name: str, rates: NDArray[np.float32]) -> NDArray[Any]:
        """The file has -exp(A_log)."""
        if not (rates <= 0).all():
            raise self._refuse(name, "holds a rate of decay that isn't negative")
        return np.log(np.maximum(-rates.astype(np.float64), np.finfo(np.float32).smallest_subnormal))
