"""One rule for each op: from a node and its operands to the steps that compute it.

A rule raises ValueError for a use of its op that a decoder has no need of.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto

from sennit.checkpoint import to_float32
from sennit.layers.norm import Norm
from sennit.onnx import fusion
from sennit.onnx.graph import Constant, Node, NodeArg
from sennit.onnx.matrices import OnnxBlocks, Weight
from sennit.onnx.steps import Attend, Columns, LastToken, Lookup, Normalize, Project, Rotate, Step
from sennit.onnx.support import ATTENTION, ATTENTION_ATTRIBUTES, Rules
from sennit.ops.group_query import read_window
from sennit.program.formats import FLOAT_TYPES, Activation, Array
from sennit.validation import integer, number


@dataclass(frozen=True)
class Runs:
    """A step's rows, reshaped so that the last axis is `width` columns of them, as for a norm on each head."""

    step: Step
    width: int


@dataclass(frozen=True)
class Picked:
    """Each sequence's last row of a step, until it gets its axis of tokens back."""

    step: Step


@dataclass(frozen=True)
class OnHost:
    """A tensor that NumPy computes for each call."""


# An input of the graph is a NodeArg.
Operand = Step | Runs | Picked | Constant | NodeArg | OnHost | None
Kind = TypeVar("Kind")
_KINDS = {Step: "hidden states", Constant: "a constant", NodeArg: "an input of the graph"}
_LAST_AXIS = (-1, 2)
_TRANSPOSED = " transposed"

RULES = Rules()


def _as(kind: type[Kind], operand: Operand) -> Kind:
    if not isinstance(operand, kind):
        raise ValueError(f"one of its inputs must be {_KINDS[kind]}")
    return operand


def _optional(operand: Operand) -> Constant | None:
    return None if operand is None else _as(Constant, operand)


def _floats(operand: Operand, size: int) -> Array:
    constant = _as(Constant, operand)
    is_vector = math.prod(constant.shape) == size == math.prod(constant.shape[-1:])
    if not is_vector or constant.source.dtype not in FLOAT_TYPES:
        raise ValueError(f"{constant.name!r} has shape {list(constant.shape)}, not {size} floats")
    return np.array(to_float32(constant.source.read()).reshape(size))


def _optional_floats(operand: Operand, size: int) -> Array | None:
    return None if operand is None else _floats(operand, size)


def _integers(operand: Operand) -> list[int]:
    return [int(value) for value in _as(Constant, operand).source.read().reshape(-1)]


def _rows_first(a: Operand, b: Operand) -> tuple[Step, Operand]:
    return (a, b) if isinstance(a, Step) else (_as(Step, b), a)


def _project(x: Operand, weight: Weight, bias: Operand = None) -> Step:
    if (rows := _as(Step, x)).width != weight.inputs:
        raise ValueError(f"its input has {rows.width} columns and its matrix takes {weight.inputs}")
    return Project(weight.outputs, rows, weight, _optional_floats(bias, weight.outputs))


@RULES.add("Identity", 1)
def _identity(_: Node, x: Operand) -> Operand:
    return x


@RULES.add("Cast", 1, to=(TensorProto.FLOAT, TensorProto.FLOAT16), saturate=int)
def _cast(_: Node, x: Operand) -> Operand:
    """Rows are fp32 throughout."""
    return x if isinstance(x, Runs) else _as(Step, x)


@RULES.add("Transpose", 1, perm=([1, 0],))
def _transpose(_: Node, x: Operand) -> Constant:
    matrix = _as(Constant, x)
    if len(matrix.shape) != 2:
        raise ValueError(f"{matrix.name!r} is not a matrix")
    name = (
        matrix.name.removesuffix(_TRANSPOSED)
        if matrix.name.endswith(_TRANSPOSED)
        else matrix.name + _TRANSPOSED
    )
    return Constant(name, matrix.type, matrix.shape[::-1], matrix.source.transposed())


@RULES.add("Reshape", 2, allowzero=(0,))
def _reshape(_: Node, x: Operand, shape: Operand) -> Operand:
    sizes = _integers(shape)
    if isinstance(x, Constant):
        source = x.source.reshape(sizes)
        return replace(x, shape=source.shape, source=source)
    step = x.step if isinstance(x, Runs) else _as(Step, x)
    if len(sizes) != 3 or sizes[:2] != [0, -1] or sizes[2] < 1 or step.width % sizes[2]:
        raise ValueError(f"it reshapes rows of {step.width} to {sizes}, not to [0, -1, a divisor]")
    return step if sizes[2] == step.width else Runs(step, sizes[2])


@RULES.add("Split", 2, range(64), axis=_LAST_AXIS, num_outputs=int)
def _split(node: Node, x: Operand, sizes: Operand = None) -> list[Step]:
    rows, count = _as(Step, x), len(node.outputs)
    widths = [rows.width // count] * count if sizes is None else _integers(sizes)
    if "axis" not in node.attributes or sum(widths) != rows.width or min(widths) < 1:
        raise ValueError(f"it doesn't split the {rows.width} columns into {widths}")
    firsts = itertools.accumulate(widths, initial=0)
    return [Columns(width, rows, first) for width, first in zip(widths, firsts, strict=False)]


@RULES.add("Gather", 2, axis=(0, 1))
def _gather(node: Node, table: Operand, ids: Operand) -> Operand:
    if node.attributes.get("axis"):
        if _as(Constant, ids).shape or _integers(ids) != [-1]:
            raise ValueError("it picks tokens other than the last")
        return Picked(_as(Step, table))
    weight = Weight.of_rows(_as(Constant, table))
    return Lookup(weight.inputs, weight, _as(NodeArg, ids).name)


@RULES.add("Unsqueeze", 2)
def _unsqueeze(_: Node, x: Operand, axes: Operand) -> Step:
    if not isinstance(x, Picked) or _integers(axes) != [1]:
        raise ValueError("it does more than give the last token an axis")
    return LastToken(x.step.width, x.step)


@RULES.add(
    "com.microsoft.GatherBlockQuantized",
    4,
    bits=(2, 4, 8),
    block_size=int,
    gather_axis=(0,),
    quantize_axis=(1, -1),
)
def _gather_quantized(
    node: Node, table: Operand, ids: Operand, scales: Operand, zeros: Operand = None
) -> Step:
    codes = _as(Constant, table)
    bits = node.attributes.get("bits", 4) if codes.type == "uint8" else 4
    count, width = codes.shape
    width *= 8 // bits if codes.type == "uint8" else 1
    blocks = (count, width, bits, node.attributes.get("block_size", 128))
    quantized = OnnxBlocks(codes, _as(Constant, scales), _optional(zeros), *blocks)
    return Lookup(width, quantized.weight(stays_quantized=True), _as(NodeArg, ids).name)


@RULES.add("MatMul", 2)
def _matmul(node: Node, x: Operand, matrix: Operand) -> Step:
    return _project(x, Weight.of_rows(_transpose(node, matrix)))


@RULES.add(
    "com.microsoft.MatMulNBits",
    (0, 1, 2, 3, 5),
    K=int,
    N=int,
    bits=(2, 4, 8),
    block_size=int,
    accuracy_level=(0, 1, 2, 3, 4),
    weight_prepacked=(0,),
)
def _matmul_quantized(
    node: Node,
    x: Operand,
    codes: Operand,
    scales: Operand,
    zeros: Operand = None,
    _: Operand = None,
    bias: Operand = None,
) -> Step:
    """The kernels round activations to 8 bits, which only accuracy level 4 allows."""
    settings = {"bits": 4, "accuracy_level": 0, **node.attributes}
    blocks = (settings[name] for name in ("N", "K", "bits", "block_size"))
    quantized = OnnxBlocks(_as(Constant, codes), _as(Constant, scales), _optional(zeros), *blocks)
    return _project(x, quantized.weight(stays_quantized=settings["accuracy_level"] == 4), bias)


@RULES.add("Add", 2)
def _add(_: Node, a: Operand, b: Operand) -> Step:
    rows, other = _rows_first(a, b)
    if isinstance(other, Step):
        return fusion.add(rows, other)
    return fusion.add_bias(rows, _floats(other, rows.width))


@RULES.add("Mul", 2)
def _multiply(_: Node, a: Operand, b: Operand) -> Step:
    rows, other = _rows_first(a, b)
    if isinstance(other, Step):
        return fusion.multiply(rows, other)
    return fusion.scale(rows, _floats(other, 1).item())


@RULES.add("Div", 2)
def _divide(_: Node, x: Operand, divisor: Operand) -> Step:
    return fusion.scale(_as(Step, x), 1 / _floats(divisor, 1).item())


def _add_activation(op: str, activation: Activation, **attributes: Any) -> None:
    RULES.add(op, 1, **attributes)(lambda _, x: fusion.activate(_as(Step, x), activation))


_add_activation("Sigmoid", Activation.sigmoid)
_add_activation("Swish", Activation.silu, alpha=(1.0,))
_add_activation("Tanh", Activation.tanh)
_add_activation("Relu", Activation.relu)
_add_activation("com.microsoft.Gelu", Activation.gelu)
_add_activation("com.microsoft.FastGelu", Activation.gelu_tanh)


@RULES.add("Gelu", 1, approximate=("none", "tanh"))
def _gelu(node: Node, x: Operand) -> Step:
    is_tanh = node.attributes.get("approximate") == "tanh"
    return fusion.activate(_as(Step, x), Activation.gelu_tanh if is_tanh else Activation.gelu)


@RULES.add("SimplifiedLayerNormalization", 2, axis=_LAST_AXIS, epsilon=float, stash_type=(1,))
@RULES.add("LayerNormalization", 3, axis=_LAST_AXIS, epsilon=float, stash_type=(1,))
def _normalize(
    node: Node, x: Operand, weight: Operand, bias: Operand = None, epsilon: float = 1e-5
) -> Operand:
    runs = x if isinstance(x, Runs) else Runs(rows := _as(Step, x), rows.width)
    vectors = _floats(weight, runs.width), _optional_floats(bias, runs.width)
    norm = Norm(runs.width, node.attributes.get("epsilon", epsilon), *vectors, "Simplified" not in node.op)
    normed = Normalize(runs.step.width, runs.step, norm)
    return Runs(normed, runs.width) if isinstance(x, Runs) else normed


@RULES.add("com.microsoft.SkipSimplifiedLayerNormalization", 3, (0, 3), epsilon=float)
@RULES.add("com.microsoft.SkipLayerNormalization", 4, (0, 3), epsilon=float)
def _add_and_normalize(
    node: Node, a: Operand, b: Operand, weight: Operand, bias: Operand = None
) -> list[Operand]:
    total = fusion.add(_as(Step, a), _as(Step, b))
    return [_normalize(node, total, weight, bias, epsilon=1e-12), None, None, total]


@RULES.add(ATTENTION, (*range(9), 11), range(3), **ATTENTION_ATTRIBUTES)
def _attend(node: Node, query: Operand, key: Operand, value: Operand, *others: Operand) -> list[Operand]:
    settings = node.attributes
    heads, kv_heads = (integer(name, settings[name], 1) for name in ("num_heads", "kv_num_heads"))
    counts = (heads, kv_heads, kv_heads)
    given = [_as(Step, x) for x in ((query,) if key is None and value is None else (query, key, value))]
    is_packed = len(given) == 1
    size = given[0].width // (sum(counts) if is_packed else heads)
    widths = [count * size for count in counts]
    if heads % kv_heads or [x.width for x in given] != ([sum(widths)] if is_packed else widths):
        raise ValueError(f"its inputs don't hold {heads} query heads and {kv_heads} KV heads of one size")
    past_key, past_value, *operands = others
    for past in (past_key, past_value):
        _as(NodeArg, past)
    if not all(
        isinstance(x, Constant | NodeArg | OnHost) for x in operands[: 4 if settings.get("do_rotary") else 2]
    ):
        raise ValueError("its lengths or its rotary tables are missing, or depend on hidden states")
    if settings.get("do_rotary"):
        tables, interleaved = (node.inputs[7], node.inputs[8]), bool(settings.get("rotary_interleaved"))
        for index, count in enumerate([heads + kv_heads] if is_packed else counts[:2]):
            given[index] = Rotate(given[index].width, given[index], tables, count, size, interleaved)
    if is_packed:
        given = [Columns(width, given[0], sum(widths[:index])) for index, width in enumerate(widths)]
    sinks = np.zeros(heads, np.float32) if settings.get("smooth_softmax") == 1 else None
    attended = Attend(
        widths[0],
        given[0],
        given[1],
        given[2],
        node,
        (kv_heads, size),
        settings.get("scale") or size**-0.5,
        number("softcap", settings.get("softcap", 0.0), 0, 3e38),
        read_window(settings.get("local_window_size", -1), settings.get("sliding_window_cache", 0)),
        _floats(operands[6], heads) if node.input(11) else sinks,
    )
    return [attended, None, None]
