"""Arithmetic on steps, folded into the kernel before it where that kernel has room.

Folding makes a new step and leaves the old one for any other reader, so it is always correct.
"""

from dataclasses import replace

from sennit.onnx.steps import Columns, Lookup, Map, Project, Step, Summand
from sennit.program.formats import Activation, Array


def _open_projection(step: Step, *, activated: bool = False) -> Project | None:
    """`step` as a matmul whose store still has room, if it is one or some columns of one."""
    if isinstance(step, Columns) and (whole := _open_projection(step.x)):
        bias = None if whole.bias is None else whole.bias[step.first : step.first + step.width]
        return Project(step.width, whole.x, whole.weight.narrow(step.first, step.width), bias)
    if not isinstance(step, Project) or step.onto or step.up or step.scale != 1:
        return None
    return step if activated or step.activation == Activation.none else None


def _is_open_map(step: Step) -> bool:
    return isinstance(step, Map) and not (step.onto or step.factor)


def _require_same_width(a: Step, b: Step) -> None:
    if a.width != b.width:
        raise ValueError(f"its inputs have {a.width} and {b.width} columns")


def activate(x: Step, activation: Activation) -> Step:
    if projection := _open_projection(x):
        return replace(projection, activation=activation)
    if isinstance(x, Map) and _is_open_map(x) and x.activation == Activation.none:
        return Map(x.width, x.x, activation, x.input_scale * x.scale)
    return Map(x.width, x, activation)


def scale(x: Step, factor: float) -> Step:
    if isinstance(x, Lookup | Project | Map) and x.overwritten is None:
        return replace(x, scale=x.scale * factor)
    return Map(x.width, x, scale=factor)


def add_bias(x: Step, bias: Array) -> Step:
    if (projection := _open_projection(x)) is None:
        raise ValueError("it adds a constant to something other than a matmul's result")
    return replace(projection, bias=bias if projection.bias is None else projection.bias + bias)


def add(a: Step, b: Step) -> Step:
    _require_same_width(a, b)
    older, newer = sorted((a, b), key=lambda step: step.serial)
    if isinstance(newer, Summand) and newer.onto is None:
        return replace(newer, onto=older)
    # A parallel block sums its two branches and then adds the stream, which the first can do instead.
    match newer:
        case Project(onto=Project(onto=None) as first) if first.serial > older.serial:
            return replace(newer, onto=add(first, older))
    return Map(a.width, newer, onto=older)


def multiply(a: Step, b: Step) -> Step:
    _require_same_width(a, b)
    for first, second in ((a, b), (b, a)):
        gate, up = _open_projection(first, activated=True), _open_projection(second)
        if gate and up and gate.x is up.x and gate.weight.encoding == up.weight.encoding:
            return replace(gate, up=up.weight, up_bias=up.bias)
    if isinstance(a, Map) and _is_open_map(a):
        return replace(a, factor=b)
    return Map(a.width, a, factor=b)
