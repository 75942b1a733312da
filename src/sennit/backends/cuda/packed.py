"""The delta rule on a caller's tensors, for `sennit.ops`, which has checked their shapes."""

import torch
from torch import Tensor
from triton import cdiv

from sennit.backends.cuda import tiles
from sennit.backends.cuda.device import Device
from sennit.backends.cuda.kernels.recurrent import packed_delta_rule
from sennit.backends.cuda.launch import Call


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float,
    normalize: bool,
    beta_range: float,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float,
    bounds: Tensor | None,
    initial: Tensor | None,
    v_first: bool,
    want_final: bool,
    chunk_size: int,
    num_chunks: int | None,
) -> tuple[Tensor, ...]:
    """The output, the final states or None, and given `num_chunks` the state that enters each chunk."""
    (batch_size, tokens, key_heads, key_dim), (heads, value_dim) = q.shape, v.shape[2:]

    def turned(states: Tensor) -> Tensor:
        return states if v_first else states.transpose(-1, -2)

    if bounds is None:
        bounds = torch.arange(batch_size + 1, device=q.device) * tokens
    num_sequences, state_shape = len(bounds) - 1, (heads, value_dim, key_dim)
    out = q.new_empty(v.shape)
    final = q.new_empty((num_sequences, *state_shape), dtype=torch.float32) if want_final else None
    entering = first_chunks = None
    if num_chunks is not None:
        entering = k.new_empty((batch_size, num_chunks // max(batch_size, 1), *state_shape))
        counts = (bounds.diff() + chunk_size - 1) // chunk_size
        first_chunks = counts.cumsum(0) - counts
    given = {
        "queries": q,
        "keys": k,
        "values": v,
        "gates": g,
        "betas": beta,
        "a_log": a_log,
        "dt_bias": dt_bias,
        "bounds": bounds,
        "initial": None if initial is None else turned(initial),
    }
    block = tiles.scan_block(key_dim, value_dim)
    arguments = {name: None if x is None else _aligned(x) for name, x in given.items()} | {
        "out": out,
        "final": final,
        "entering": entering,
        "first_chunks": first_chunks,
        "num_tokens": batch_size * tokens,
        "num_chunks": num_chunks or 0,
        "scale": scale,
        "NORMALIZE": normalize,
        "BETA_RANGE": beta_range,
        "LOWER_BOUND": lower_bound,
        "CHUNK": chunk_size,
        "KEY_HEADS": key_heads,
        "HEADS": heads,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "PER_CHANNEL": g.ndim == 4,
        "BLOCK": block,
        "num_warps": tiles.SCAN_WARPS,
    }
    with Device.open(str(q.device)).current():
        Call(
            packed_delta_rule, (num_sequences * cdiv(value_dim, block), heads), arguments, "delta rule"
        ).run()
    results = out, None if final is None else turned(final).contiguous()
    return results if entering is None else (*results, turned(entering).contiguous())


def _aligned(x: Tensor) -> Tensor:
    """Triton lays out its sums by a pointer's alignment, which must therefore be the same in every call."""
    x = x.detach().resolve_neg().contiguous()
    return x.clone() if x.data_ptr() % 16 else x
