"""From ops to launches."""

from collections.abc import Sequence
from typing import Any

import torch
from triton import cdiv, next_power_of_2

from sennit.backends.cuda import tiles
from sennit.backends.cuda.builder import Builder
from sennit.backends.cuda.fusion import AfterNorm, BeforeNorm, GatedAttention
from sennit.backends.cuda.kernels import attention, experts, recurrent, rowwise
from sennit.backends.cuda.kernels.records import CHUNK_ROWS
from sennit.backends.cuda.launch import Shape
from sennit.backends.cuda.matmul import lower_linear
from sennit.program import ops
from sennit.program.formats import Activation

_MAX_NORM_WIDTH = 1 << 16


def lower(builder: Builder, part: Sequence[ops.Op]) -> None:
    for op in part:
        _lower(builder, op)


def _lower(builder: Builder, op: ops.Op) -> None:
    builder.label = op.label
    add_rowwise = builder.add_rowwise
    match op:
        case ops.Linear():
            lower_linear(builder, op, op)
        case BeforeNorm() | AfterNorm():
            lower_linear(builder, op.linear, op)
        case ops.Embed():
            table = op.table.packed.tensor[0, :, 0]
            add_rowwise(
                rowwise.embed,
                op.out.width,
                table=table,
                out=op.out,
                scale=float(op.scale),
                ADD_POSITIONS=op.add_positions,
            )
        case ops.Norm():
            _norm(builder, op)
        case ops.Map():
            add_rowwise(
                rowwise.map_rows,
                op.x.width,
                x=op.x,
                out=op.out,
                factor=op.factor,
                weight=op.weight,
                input_scale=float(op.input_scale),
                scale=float(op.scale),
                ACTIVATION=op.activation,
                FACTOR_RUN=1 if op.factor is None else op.x.width // op.factor.width,
                ACCUMULATE=op.accumulate,
            )
        case ops.RotaryTable():
            add_rowwise(
                rowwise.rotary_table,
                op.frequencies.size,
                frequencies=op.frequencies,
                out=op.out,
                scale=float(op.scale),
            )
        case ops.TemperatureTable():
            builder.add(
                rowwise.temperature_table,
                _by_row,
                out=op.out,
                period=float(op.period),
                scale=float(op.scale),
                SHIFT=op.shift,
            )
        case ops.Rotate():
            half = op.table.width // 2
            add_rowwise(
                rowwise.rotate,
                op.x.width // op.head_dim * half,
                x=op.x,
                table=op.table,
                HEAD_DIM=op.head_dim,
                HALF=half,
                INTERLEAVED=op.interleaved,
            )
        case ops.WriteCache():
            _write_cache(builder, op)
        case ops.Attention():
            _attention(builder, op, None)
        case GatedAttention():
            _attention(builder, op.attention, op.gate)
        case ops.Convolve():
            _convolve(builder, op)
        case ops.DeltaRule():
            _delta_rule(builder, op)
        case ops.MambaScan():
            _mamba(builder, op)
        case ops.Route():
            _route(builder, op)
        case ops.Combine():
            add_rowwise(
                experts.combine,
                op.out.width,
                x=op.sorted,
                out=op.out,
                places=op.places,
                weights=op.weights,
                scale=float(op.scale),
                TOP_K=op.places.width,
            )
        case ops.Tap():
            _tap(builder, op)
        case ops.GatherPicked():
            with builder.only_if(lambda shape: shape.picked > 0):
                add_rowwise(
                    rowwise.gather_picked,
                    op.x.width,
                    lambda shape: min(shape.picked, op.out.storage.rows),
                    x=op.x,
                    out=op.out,
                )
        case ops.BeginTail():
            pass  # a captured graph has one number of rows
        case ops.GatherOutputs():
            add_rowwise(rowwise.gather_outputs, op.x.width, x=op.x, out=op.out)
        case _:
            raise ValueError(f"a GPU has no kernel for {type(op).__name__}; use device='cpu'")


def _by_row(shape: Shape) -> tuple[int]:
    return (shape.rows,)


def _tap(builder: Builder, op: ops.Tap) -> None:
    with builder.only_if(lambda shape: op.pages.track in shape.taps):
        lower(builder, op.prepare)
        builder.label = op.label
        builder.add_rowwise(rowwise.store_rows, op.x.width, x=op.x, **builder.cache(op.pages, "pages"))
    builder.tap_ends[op.pages.track] = len(builder.launches)


def _norm(builder: Builder, op: ops.Norm) -> None:
    if op.width > _MAX_NORM_WIDTH:
        raise ValueError(f"a norm spans {op.width} channels; a GPU takes up to {_MAX_NORM_WIDTH}")
    runs, width = op.x.width // op.width, next_power_of_2(op.width)
    group = min(max(tiles.NORM_BLOCK // width, 1), next_power_of_2(runs))
    builder.add(
        rowwise.norm,
        lambda shape: (shape.rows, cdiv(runs, group)),
        x=op.x,
        out=op.out,
        weight=op.weight,
        bias=op.bias,
        gate=op.gate,
        epsilon=float(op.epsilon),
        SPANS_ROW=any(entries is not None and entries.size != op.width for entries in (op.weight, op.bias)),
        CENTER=op.center,
        GATE_ACTIVATION=op.gate_activation,
        GATE_FIRST=op.gate_first,
        ACCUMULATE=op.accumulate,
        WIDTH=op.width,
        RUNS=runs,
        GROUP=group,
        num_warps=min(max(group * width // 128, 1), 8),
    )


def _write_cache(builder: Builder, op: ops.WriteCache) -> None:
    layout = op.layout
    builder.add(
        attention.write_cache,
        lambda shape: (shape.rows, layout.heads),
        keys=op.keys,
        values=op.values,
        **builder.cache(op.pages, "pages", layout.dtype),
        HEADS=layout.heads,
        KEY_DIM=layout.key_dim,
        VALUE_DIM=layout.value_dim,
        num_warps=2,
    )


def _attention(builder: Builder, op: ops.Attention, gate: ops.Map | None) -> None:
    layout, query_heads = op.layout, op.queries.width // op.layout.key_dim
    group, splits = query_heads // layout.heads, tiles.attention_splits(layout.heads)
    key_block, value_block = tiles.attention_blocks(layout.key_dim, layout.value_dim, layout.dtype)
    num_parts, queries = layout.heads * cdiv(layout.value_dim, value_block) * splits, tiles.ATTENTION_QUERIES
    shared = {
        "partials": builder.scratch("partials", query_heads * splits * layout.value_dim),
        "softmaxes": builder.scratch("softmaxes", query_heads * splits * 2),
        "SLIDING": op.window.sliding,
        "CHUNK": op.window.chunk,
        "VALUE_DIM": layout.value_dim,
        "SPLITS": splits,
    }
    builder.add(
        attention.attend,
        lambda shape: (shape.chunks, cdiv(shape.chunk_rows * group, queries), num_parts),
        **shared,
        **builder.cache(op.pages, "pages", layout.dtype),
        queries=op.queries,
        scale=float(op.scale),
        SOFTCAP=float(op.softcap),
        HEADS=layout.heads,
        GROUP=group,
        KEY_DIM=layout.key_dim,
        LATENT=layout.latent,
        QUERIES=queries,
        KEY_BLOCK=key_block,
        VALUE_BLOCK=value_block,
        num_warps=tiles.ATTENTION_WARPS,
        num_stages=tiles.ATTENTION_STAGES,
    )
    builder.add(
        attention.merge,
        lambda shape: (shape.rows, query_heads),
        **shared,
        sinks=op.sinks,
        gate=None if gate is None else gate.x,
        out=(gate or op).out,
        GATE_ACTIVATION=Activation.none if gate is None else gate.activation,
    )


def _convolve(builder: Builder, op: ops.Convolve) -> None:
    (num_taps, channels), block = op.taps.shape, tiles.CONVOLUTION_BLOCK
    if not 1 < num_taps <= CHUNK_ROWS.value:
        raise ValueError(f"a convolution has {num_taps} taps; a GPU takes 2 to {CHUNK_ROWS.value}")
    builder.add(
        recurrent.convolve,
        lambda shape: (shape.chunks, cdiv(channels, block)),
        x=op.x,
        out=op.out,
        taps=op.taps,
        bias=op.bias,
        **builder.cache(op.states, "states"),
        ACTIVATION=op.activation,
        CHANNELS=channels,
        TAPS=num_taps,
        BLOCK=block,
        num_warps=2,
    )


def _scan(
    builder: Builder, op: ops.DeltaRule | ops.MambaScan, heads: int, key_dim: int, **values: Any
) -> None:
    value_dim = op.out.width // heads
    block = tiles.scan_block(key_dim, value_dim)
    builder.add(
        recurrent.scan,
        lambda shape: (shape.sequences * cdiv(value_dim, block), heads),
        **values,
        out=op.out,
        **builder.cache(op.states, "states"),
        a_log=op.a_log,
        dt_bias=op.dt_bias,
        HEADS=heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        BLOCK=block,
        STAGES=tiles.SCAN_STAGES,
        num_warps=tiles.SCAN_WARPS,
    )


def _delta_rule(builder: Builder, op: ops.DeltaRule) -> None:
    _scan(
        builder,
        op,
        op.value_heads,
        op.keys.width // op.key_heads,
        queries=op.queries,
        keys=op.keys,
        values=op.values,
        gates=op.gates,
        betas=op.betas,
        skip=None,
        scale=float(op.scale),
        min_step=0.0,
        max_step=0.0,
        KEY_HEADS=op.key_heads,
        TILED_HEADS=op.tiled_heads,
        PER_CHANNEL=op.gates.width != op.value_heads,
    )


def _mamba(builder: Builder, op: ops.MambaScan) -> None:
    _scan(
        builder,
        op,
        op.dt.width,
        op.b.width // op.groups,
        queries=op.c,
        keys=op.b,
        values=op.x,
        gates=op.dt,
        betas=None,
        skip=op.skip,
        scale=1.0,
        min_step=float(op.min_step),
        max_step=min(float(op.max_step), torch.finfo(torch.float32).max),
        KEY_HEADS=op.groups,
        TILED_HEADS=False,
        PER_CHANNEL=False,
    )


def _route(builder: Builder, op: ops.Route) -> None:
    count, top_k = op.logits.width, op.places.width
    if op.group_experts > 2:
        raise ValueError(f"group_experts is {op.group_experts}; a GPU ranks a group by 1 or 2 of its experts")
    choices = builder.scratch("choices", top_k, torch.int32)
    builder.add(
        experts.choose,
        _by_row,
        logits=op.logits,
        bias=op.bias,
        expert_scales=op.expert_scales,
        choices=choices,
        weights=op.weights,
        epsilon=float(op.epsilon),
        scale=float(op.scale),
        SIGMOID=op.sigmoid,
        RENORMALIZE=op.renormalize,
        EXPERTS=count,
        TOP_K=top_k,
        GROUPS=op.groups,
        TOP_GROUPS=op.top_groups,
        PAIRS=min(op.group_experts, count // op.groups) == 2,
        num_warps=1,
    )
    builder.add(
        experts.place,
        lambda _: (count + 1,),
        choices=choices,
        offsets=op.offsets,
        places=op.places,
        TOP_K=top_k,
    )
    builder.add_rowwise(
        experts.scatter,
        op.x.width,
        x=op.x,
        out=op.sorted,
        places=op.places,
        weights=op.weights if op.weigh_inputs else None,
        TOP_K=top_k,
    )
