"""The ops, as frozen records. Each works on all the rows of a step.

An `Array` here is a small float32 constant on the host, such as a norm's weight. Loading new weights
overwrites those that came from `Backend.new_floats`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar, dataclass_transform

from sennit.program.buffers import Bound, Buffer, CacheSlice
from sennit.program.formats import Activation, Array, Matrix, PageLayout, Window

_Kind = TypeVar("_Kind")


@dataclass_transform(frozen_default=True, eq_default=False)
def _record(kind: type[_Kind]) -> type[_Kind]:
    return dataclass(frozen=True, eq=False)(kind)


class Op:
    if TYPE_CHECKING:

        @property
        def label(self) -> str:
            """What a profile counts it under. Each kind of op has a default."""


@_record
class Embed(Op):
    """out = scale * table[token], or with `add_positions` out += scale * table[position]."""

    table: Matrix
    out: Buffer
    scale: float = 1.0
    add_positions: bool = False
    label: str = "embed"


@_record
class Linear(Op):
    """out (+)= scale * activation(x W + bias), times the up half if the matrix is gated.

    With `offsets`, group g takes rows offsets[g] to offsets[g + 1]. Without, each group takes all rows,
    and its columns of x and out lie `x_step` and `out_step` after the previous group's.
    """

    x: Buffer
    matrix: Matrix
    out: Buffer
    bias: Array | None = None  # a row has every group's outputs, and a gated matrix has two rows
    activation: Activation = Activation.none
    scale: float = 1.0
    accumulate: bool = False
    offsets: Buffer | None = None
    x_step: int = 0
    out_step: int = 0
    multiply: bool = False  # out *= the result, where a gate and its up half have different encodings
    label: str = "linear"


@_record
class Norm(Op):
    """RMS norm, or with `center` layer norm, over each run of `width` columns.

    The weight and bias span one run or the whole row. gate_activation(gate) multiplies the result, or with
    `gate_first` the input.
    """

    x: Buffer
    out: Buffer
    weight: Array | None
    bias: Array | None
    width: int
    epsilon: float
    center: bool = False
    gate: Buffer | None = None
    gate_activation: Activation = Activation.none
    gate_first: bool = False
    accumulate: bool = False
    label: str = "norm"


@_record
class Map(Op):
    """out (+)= scale * activation(input_scale * x) * factor * weight.

    Each column of the factor applies to an equal run of x's, such as a head or the whole row.
    """

    x: Buffer
    out: Buffer
    activation: Activation = Activation.none
    input_scale: float = 1.0
    scale: float = 1.0
    factor: Buffer | None = None
    accumulate: bool = False
    weight: Array | None = None  # one row
    label: str = "map"


@_record
class AddSquares(Op):
    """Adds the square of each row of x, in order, to the one row of `out`."""

    x: Buffer
    out: Buffer
    label: str = "calibration"


@_record
class RotaryTable(Op):
    """out = scale * [cos | sin](position * frequencies)"""

    frequencies: Array
    out: Buffer
    scale: float = 1.0
    label: str = "rotary"


@_record
class TemperatureTable(Op):
    """out = 1 + scale * log(1 + floor((position + shift) / period))"""

    out: Buffer
    period: float
    scale: float
    shift: int = 1
    label: str = "rotary"


@_record
class Rotate(Op):
    """Rotates the first `table.width` channels of each head of x, in place."""

    x: Buffer
    table: Buffer
    head_dim: int
    interleaved: bool = False
    label: str = "rotary"


@_record
class WriteCache(Op):
    """Stores each row's keys and values at its position."""

    keys: Buffer
    values: Buffer | None
    pages: CacheSlice | Bound
    layout: PageLayout
    label: str = "write cache"


@_record
class Attention(Op):
    """Each row attends to the stored tokens of its sequence, up to itself, that the window shows."""

    queries: Buffer
    out: Buffer
    pages: CacheSlice | Bound
    layout: PageLayout
    scale: float
    window: Window
    softcap: float = 0.0
    sinks: Array | None = None  # for each query head, a logit that has no value
    label: str = "attention"


@_record
class BidirectionalAttention(Op):
    """Each row attends to all the rows of its sequence, which must be whole in the step. Nothing is stored."""

    queries: Buffer
    keys: Buffer
    values: Buffer
    out: Buffer
    layout: PageLayout  # keys and values are rounded to its type
    scale: float
    label: str = "attention"


@_record
class Convolve(Op):
    """out = activation(bias + the sum over taps of a tap times an earlier row). The last tap is the row's own.

    The state is the last taps - 1 rows of x.
    """

    x: Buffer
    out: Buffer
    taps: Array  # [taps, channels]
    bias: Array | None
    activation: Activation
    states: CacheSlice
    label: str = "convolution"


@_record
class DeltaRule(Op):
    """The gated delta rule, on queries and keys that it scales to unit length, with beta = sigmoid(betas).

    The log decay is -exp(a_log) * softplus(gates + dt_bias). `gates` has a column for each value head, or
    for each key channel of each. The state is a [key_dim, value_dim] matrix for each value head.
    """

    queries: Buffer
    keys: Buffer
    values: Buffer
    gates: Buffer
    betas: Buffer
    out: Buffer
    states: CacheSlice
    key_heads: int
    value_heads: int
    scale: float
    a_log: Array
    dt_bias: Array
    tiled_heads: bool = False  # value head j reads key head j % key_heads, and not that of its run
    label: str = "delta rule"


@_record
class MambaScan(Op):
    """Mamba2's scan. The step is softplus(dt + dt_bias) within its limits, with a column for each head."""

    x: Buffer
    b: Buffer
    c: Buffer
    dt: Buffer
    out: Buffer
    states: CacheSlice
    groups: int
    a_log: Array
    dt_bias: Array
    skip: Array
    min_step: float
    max_step: float
    label: str = "mamba scan"


@_record
class Route(Op):
    """Picks each row's experts, and copies the row of x into each one's run of `sorted`.

    Expert e's run starts at offsets[e]. `places` and `weights` get a column for each choice, best first.
    """

    logits: Buffer
    x: Buffer
    sorted: Buffer
    offsets: Buffer
    places: Buffer
    weights: Buffer
    sigmoid: bool = False  # else softmax
    renormalize: bool = False
    scale: float = 1.0
    bias: Array | None = None  # added to sigmoid scores for the choice, and not for the weight
    groups: int = 1
    top_groups: int = 1
    weigh_inputs: bool = False
    group_experts: int = 2  # a group is as good as this many of its best experts together
    epsilon: float = 1e-20  # added to the sum that renormalizes
    expert_scales: Array | None = None  # a last factor on each expert's weight
    label: str = "route"


@_record
class Combine(Op):
    """out += scale * the sum over a row's choices of weight * sorted[place]"""

    sorted: Buffer
    places: Buffer
    weights: Buffer | None
    out: Buffer
    scale: float = 1.0
    label: str = "route"


@_record
class Tap(Op):
    """Stores rows of x as float32, for the sequences that ask for this track.

    `prepare` computes x first, and is skipped with it in a step where no sequence asks.
    """

    x: Buffer
    pages: CacheSlice
    prepare: tuple[Op, ...] = ()
    label: str = "tap"


@_record
class GatherPicked(Op):
    """Copies the step's `picked_rows` of x to the start of `out`."""

    x: Buffer
    out: Buffer
    label: str = "journal"


@_record
class BeginTail(Op):
    """The rest of the body stores nothing, so in a step without taps it may skip the rows that have no output.

    `carried` are all the buffers that it reads from the ops before it.
    """

    carried: tuple[Buffer, ...]
    label: str = "tail"


@_record
class GatherStored(Op):
    """Copies the step's `picked_rows` of a tap's pool to the start of `out`. Unit u has rows 32u to 32u + 31."""

    pages: CacheSlice
    out: Buffer
    label: str = "gather"


@_record
class GatherOutputs(Op):
    """Begins a head: copies the step's `output_rows` of x."""

    x: Buffer
    out: Buffer
    label: str = "gather"


@_record
class Sample(Op):
    """Ends a head: samples or scores a token for each output."""

    logits: Buffer
    label: str = "sample"
