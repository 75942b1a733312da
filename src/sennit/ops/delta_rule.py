"""The gated delta rule, with flash-linear-attention's arguments and results."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sennit.errors import InvalidArgumentError
from sennit.ops.arrays import Tensor, floats, indices, is_on_gpu, like, outline, rows
from sennit.ops.chunks import check_chunk_indices, host_bounds, sequence_lengths
from sennit.ops.runtime import one_step
from sennit.program.formats import Array
from sennit.program.step import NO_UNIT, state_table
from sennit.validation import choice, integer, number, refuse


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    **kwargs: Any,
) -> tuple[Tensor, ...]:
    """Gated DeltaNet: q and k are [B, T, H, K], v is [B, T, HV, V], and g and beta are [B, T, HV].

    Returns the output, the final states or None, and if asked for the state that enters each chunk.
    """
    _refuse_gpu_modes(cp_context, use_graph)
    state_v_first = _read_extras(kwargs, state_v_first)
    choice("chunk_size", integer("chunk_size", chunk_size, 1), (16, 32, 64))
    if use_gate_in_kernel and A_log is None:
        raise refuse("A_log", None, "a value for each head, as use_gate_in_kernel is set")
    return _delta_rule(
        q,
        k,
        v,
        g,
        beta,
        scale,
        use_qk_l2norm_in_kernel,
        _beta_range(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        _Gate(A_log, dt_bias) if use_gate_in_kernel else None,
        _Packing(cu_seqlens, cu_seqlens_cpu, chunk_indices, chunk_size),
        _States(initial_state, output_final_state, return_intermediate_states, state_v_first),
        per_channel=False,
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    chunk_indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, ...]:
    """Kimi Delta Attention: as `chunk_gated_delta_rule`, but g is [B, T, HV, K], a decay per key channel."""
    _refuse_gpu_modes(cp_context, use_graph)
    state_v_first = _read_extras(kwargs, state_v_first)
    choice("chunk_size", integer("chunk_size", chunk_size, 1), (32, 64))
    gate = None
    if use_gate_in_kernel:
        if safe_gate or lower_bound is not None:
            lower_bound = number("lower_bound", lower_bound, -5 if safe_gate else -3e38, 0)
            if np.float32(lower_bound) == 0:
                raise refuse("lower_bound", lower_bound, "a negative number")
        gate = _Gate(A_log, dt_bias, lower_bound or 0.0)
    return _delta_rule(
        q,
        k,
        v,
        g,
        beta,
        scale,
        use_qk_l2norm_in_kernel,
        _beta_range(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        gate,
        _Packing(cu_seqlens, cu_seqlens_cpu, chunk_indices, chunk_size),
        _States(initial_state, output_final_state, return_intermediate_states, state_v_first),
        per_channel=True,
    )


def _refuse_gpu_modes(cp_context: object, use_graph: bool) -> None:
    if cp_context is not None:
        raise refuse("cp_context", cp_context, "None, as a sequence can't be split between processes")
    if use_graph:
        raise refuse(
            "use_graph", use_graph, "False; on a GPU, pass chunk_indices and capture the call yourself"
        )


def _read_extras(extras: dict[str, Any], state_v_first: bool) -> bool:
    """Returns `state_v_first`. As in flash-linear-attention, keywords that mean nothing here are ignored."""
    if extras.get("head_first"):
        raise refuse("head_first", extras["head_first"], "tensors of [B, T, H, ...]; transpose them")
    if "transpose_state_layout" not in extras:
        return state_v_first
    if state_v_first:
        raise InvalidArgumentError(
            "transpose_state_layout is the old name of state_v_first; pass only one", "state_v_first"
        )
    warnings.warn("transpose_state_layout is deprecated; use state_v_first", DeprecationWarning, stacklevel=3)
    return bool(extras["transpose_state_layout"])


def _beta_range(use_sigmoid: bool, allow_neg_eigval: bool) -> float:
    if allow_neg_eigval and not use_sigmoid:
        raise refuse("allow_neg_eigval", allow_neg_eigval, "False unless use_beta_sigmoid_in_kernel is set")
    return 2.0 if allow_neg_eigval else 1.0 if use_sigmoid else 0.0


def _parameter(name: str, value: Tensor, size: int) -> Array:
    """Checkpoints give these several shapes, such as [1, 1, HV, 1]."""
    return rows(floats(name, floats(name, value).reshape(-1), (size,)).astype(np.float32, copy=False), 1)


@dataclass
class _Gate:
    a_log: Tensor | None
    dt_bias: Tensor | None
    lower_bound: float = 0.0  # zero: the softplus gate
    is_used: bool = True

    def arguments(self, heads: int, columns: int) -> tuple[Array, Array | None, float]:
        a_log = np.zeros(heads, np.float32) if self.a_log is None else _parameter("A_log", self.a_log, heads)
        dt_bias = None if self.dt_bias is None else _parameter("dt_bias", self.dt_bias, columns)
        return a_log, dt_bias, self.lower_bound


@dataclass
class _Packing:
    cu_seqlens: Tensor | None
    cu_seqlens_cpu: Tensor | None
    chunk_indices: Tensor | None
    chunk_size: int

    def lengths(self, batch_size: int, tokens: int) -> list[int]:
        if self.cu_seqlens is None:
            if self.cu_seqlens_cpu is not None:
                raise refuse("cu_seqlens", None, "the same values as cu_seqlens_cpu")
            lengths = [tokens] * batch_size
        else:
            lengths = sequence_lengths(self.cu_seqlens, self.cu_seqlens_cpu)
            if (batch_size, tokens) != (1, sum(lengths)):
                raise InvalidArgumentError(
                    f"q has {batch_size} rows of {tokens} tokens; with this cu_seqlens, expected 1 row of {sum(lengths)}",
                    "cu_seqlens",
                )
        if self.chunk_indices is not None:
            check_chunk_indices(self.chunk_indices, lengths, self.chunk_size)
        return lengths

    def counts_on_gpu(self, batch_size: int, tokens: int, device: Any) -> tuple[int, int]:
        """The sequences and the chunks. With `chunk_indices` both are shapes, and the GPU isn't read."""
        if self.cu_seqlens is None:
            lengths = replace(self, chunk_indices=None).lengths(batch_size, tokens)
        else:
            bounds = indices("cu_seqlens", outline("cu_seqlens", self.cu_seqlens, device), ("N + 1",))
            if self.chunk_indices is not None and batch_size == 1 and len(bounds):
                chunks = indices(
                    "chunk_indices", outline("chunk_indices", self.chunk_indices, device), ("NT", 2)
                )
                return len(bounds) - 1, len(chunks)
            host = indices("cu_seqlens_cpu", host_bounds(self.cu_seqlens, self.cu_seqlens_cpu), bounds.shape)
            lengths = _Packing(host, None, None, self.chunk_size).lengths(batch_size, tokens)
        return len(lengths), sum(-(-length // self.chunk_size) for length in lengths)


@dataclass
class _States:
    initial: Tensor | None
    want_final: bool
    want_intermediate: bool
    v_first: bool

    def turned(self, states: Array) -> Array:
        """From the caller's order of axes to the kernel's, or back."""
        return states.swapaxes(-1, -2) if self.v_first else states

    def read_initial(self, shape: tuple[int, ...], *, float32_only: bool) -> Array | None:
        if self.initial is None:
            return None
        stored_shape = (*shape[:2], shape[3], shape[2]) if self.v_first else shape
        initial = floats("initial_state", self.initial, stored_shape)
        if float32_only and initial.dtype != np.float32:
            raise InvalidArgumentError(
                f"initial_state holds {initial.dtype}; expected float32", "initial_state"
            )
        return self.turned(initial)

    def lay_out(
        self, initial: Array | None, shape: tuple[int, ...], lengths: list[int], chunk_size: int
    ) -> tuple[Array, list[list[int]]]:
        """The kernel's slots, one per sequence and then one per chunk, and each sequence's table of them."""
        stores: list[list[tuple[int, int]]] = [[] for _ in lengths]
        chunks = [
            (index, offset)
            for index, length in enumerate(lengths if self.want_intermediate else ())
            for offset in range(0, length, chunk_size)
        ]
        slots = np.empty((len(lengths) + len(chunks), *shape[1:]), np.float32)
        for slot, (index, offset) in enumerate(chunks, len(lengths)):
            if offset:
                stores[index].append((offset, slot))
            else:
                slots[slot] = 0 if initial is None else initial[index]
        for index, length in enumerate(lengths if self.want_final else ()):
            if length:
                stores[index].append((length, index))
            else:
                slots[index] = 0 if initial is None else initial[index]
        sources = [NO_UNIT if initial is None else index for index in range(len(lengths))]
        return slots, list(map(state_table, sources, stores))


def _checked(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, per_channel: bool
) -> tuple[Array, ...]:
    queries = floats("q", q, ("B", "T", "H", "K"))
    batch_size, tokens, key_heads, key_dim = queries.shape
    keys, values = floats("k", k, queries.shape), floats("v", v, (batch_size, tokens, "HV", "V"))
    heads, value_dim = values.shape[2:]
    if 0 in (key_heads, key_dim, heads, value_dim) or heads % key_heads:
        raise InvalidArgumentError(
            f"v has {heads} heads of {value_dim} and q has {key_heads} of {key_dim}; "
            "expected sizes above 0, and v's heads to be a multiple of q's",
            "v",
        )
    gates = floats("g", g, (*values.shape[:3], key_dim) if per_channel else values.shape[:3])
    betas = floats("beta", beta, values.shape[:3])
    return queries, keys, values, gates, betas


def _scale(scale: float | None, key_dim: int) -> float:
    return float(key_dim**-0.5 if scale is None else number("scale", scale, -3e38, math.inf))


def _delta_rule_on_gpu(
    inputs: tuple[Tensor, ...],
    scale: float | None,
    normalize: bool,
    beta_range: float,
    gate: _Gate | None,
    packing: _Packing,
    states: _States,
    *,
    per_channel: bool,
) -> tuple[Tensor, ...]:
    """The same checks, on shapes alone."""
    from sennit.backends.cuda.packed import delta_rule

    device, gate = inputs[0].device, gate or _Gate(None, None, is_used=False)
    outlines = (
        outline(name, x, device) for name, x in zip(("q", "k", "v", "g", "beta"), inputs, strict=True)
    )
    queries, _, values, gates, _ = _checked(*outlines, per_channel=per_channel)
    (batch_size, tokens, _, key_dim), (heads, value_dim) = queries.shape, values.shape[2:]
    _Gate(outline("A_log", gate.a_log, device), outline("dt_bias", gate.dt_bias, device)).arguments(
        heads, math.prod(gates.shape[2:])
    )
    num_sequences, num_chunks = packing.counts_on_gpu(batch_size, tokens, device)
    replace(states, initial=outline("initial_state", states.initial, device)).read_initial(
        (num_sequences, heads, key_dim, value_dim), float32_only=per_channel
    )
    return delta_rule(
        *inputs,
        scale=_scale(scale, key_dim),
        normalize=bool(normalize),
        beta_range=beta_range,
        a_log=inputs[0].new_zeros(heads) if gate.is_used and gate.a_log is None else gate.a_log,
        dt_bias=gate.dt_bias,
        lower_bound=gate.lower_bound,
        bounds=packing.cu_seqlens,
        initial=states.initial,
        v_first=states.v_first,
        want_final=states.want_final,
        chunk_size=packing.chunk_size,
        num_chunks=num_chunks if states.want_intermediate else None,
    )


def _delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    normalize: bool,
    beta_range: float,
    gate: _Gate | None,
    packing: _Packing,
    states: _States,
    *,
    per_channel: bool,
) -> tuple[Tensor, ...]:
    if is_on_gpu(q):
        return _delta_rule_on_gpu(
            (q, k, v, g, beta), scale, normalize, beta_range, gate, packing, states, per_channel=per_channel
        )
    queries, keys, values, gates, betas = _checked(q, k, v, g, beta, per_channel=per_channel)
    (batch_size, tokens, key_heads, key_dim), (heads, value_dim) = queries.shape, values.shape[2:]
    scale = _scale(scale, key_dim)
    a_log, dt_bias, lower_bound = (
        gate.arguments(heads, math.prod(gates.shape[2:])) if gate else (None, None, 0.0)
    )
    lengths = packing.lengths(batch_size, tokens)
    shape = (len(lengths), heads, key_dim, value_dim)
    initial = states.read_initial(shape, float32_only=per_channel)

    slots, tables = states.lay_out(initial, shape, lengths, packing.chunk_size)
    out = np.empty(values.shape, queries.dtype)
    if num_rows := batch_size * tokens:
        with one_step(num_rows) as (plan, batch):
            plan.delta_rule(
                rows(queries, num_rows),
                rows(keys, num_rows),
                rows(values, num_rows),
                rows(gates, num_rows),
                rows(betas, num_rows),
                rows(out, num_rows),
                rows(slots, len(slots)),
                0,
                key_heads,
                heads,
                scale,
                bool(normalize),
                a_log,
                dt_bias,
                lower_bound,
                beta_range,
                packed=False,
                sources=None
                if initial is None
                else rows(initial.astype(np.float32, copy=False), len(initial)),
            )
            for length, table in zip(lengths, tables, strict=True):
                if length:
                    batch.add_sequence([0] * length, 0, [table])

    final, entering = states.turned(slots[: len(lengths)]), states.turned(slots[len(lengths) :])
    results = (like(q, out), like(q, np.ascontiguousarray(final)) if states.want_final else None)
    if not states.want_intermediate:
        return results
    entering = entering.reshape(batch_size, len(entering) // max(batch_size, 1), *entering.shape[1:])
    return (*results, like(q, np.ascontiguousarray(entering, keys.dtype)))
