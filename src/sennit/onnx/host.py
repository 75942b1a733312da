"""The nodes that NumPy evaluates: the few that turn a mask into lengths, and pick a rotary table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from sennit.checkpoint.files import one_line
from sennit.errors import CheckpointError, InvalidArgumentError, SennitError
from sennit.onnx.graph import DTYPES, Graph, Node, type_name
from sennit.onnx.support import Rules
from sennit.program.formats import Array

HOST_RULES = Rules()
_CAST_TYPES = tuple(TensorProto.DataType.Value(name.upper()) for name in DTYPES)

HOST_RULES.add("Add", 2)(np.add)
HOST_RULES.add("Sub", 2)(np.subtract)
HOST_RULES.add("Mul", 2)(np.multiply)
HOST_RULES.add("Greater", 2)(np.greater)
HOST_RULES.add("Identity", 1)(lambda x: x)
HOST_RULES.add("Shape", 1)(lambda x: np.array(x.shape, np.int64))
HOST_RULES.add("Cast", 1, to=_CAST_TYPES, saturate=int)(lambda x, to, **_: x.astype(DTYPES[type_name(to)]))
HOST_RULES.add("Gather", 2, axis=int)(lambda x, ids, axis=0: np.take(x, ids, axis))
HOST_RULES.add("Unsqueeze", 2)(lambda x, axes: np.expand_dims(x, tuple(axes.reshape(-1))))
HOST_RULES.add("Squeeze", 2)(lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes)))


@HOST_RULES.add("ReduceSum", 2, keepdims=(0, 1), noop_with_empty_axes=(0,))
def _reduce_sum(x: Array, axes: Array | None = None, keepdims: int = 1, **_: int) -> Any:
    return x.sum(None if axes is None else tuple(axes) or None, x.dtype, keepdims=bool(keepdims))


@HOST_RULES.add("Reshape", 2, allowzero=(0,))
def _reshape(x: Array, shape: Array, **_: int) -> Array:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


@HOST_RULES.add("If", 1, range(64), then_branch=Graph, else_branch=Graph)
def _if(condition: Array, then_branch: Graph, else_branch: Graph) -> list[Array]:
    """Only between constants, as with Phi-3's two rotary tables."""
    branch = then_branch if condition else else_branch
    return [branch.constants[name].source.read() for name in branch.outputs]


class Values(dict[str, Array]):
    """Tensors by name. A constant is read when it is first asked for, and kept for later calls."""

    def __init__(self, host: "Host", feeds: Mapping[str, Array]) -> None:
        super().__init__(feeds)
        self._host = host

    def __missing__(self, name: str) -> Array:
        return self._host.constant(name)

    def optional(self, name: str) -> Array | None:
        return self[name] if name else None


class Host:
    def __init__(self, graph: Graph, nodes: Sequence[Node]) -> None:
        self._graph, self._nodes = graph, nodes
        self._read: dict[str, Array] = {}

    def constant(self, name: str) -> Array:
        if name not in self._read:
            self._read[name] = self._graph.constants[name].source.read()
        return self._read[name]

    def table_width(self, name: str) -> int:
        """The columns of a constant matrix, or of those that an If chooses between."""
        choices = [self._graph.constants.get(name)]
        for node in self._nodes:
            if node.op == "If" and name in node.outputs:
                place, branches = node.outputs.index(name), node.attributes.values()
                choices = [branch.constants.get(list(branch.outputs)[place]) for branch in branches]
        widths = {choice.shape[1] if choice and len(choice.shape) == 2 else 0 for choice in choices}
        if len(widths) != 1 or 0 in widths:
            raise CheckpointError(
                f"the graph's {name!r} is not a constant table of one width; export it again"
            )
        return widths.pop()

    def evaluate(self, feeds: Mapping[str, Array]) -> Values:
        values = Values(self, feeds)
        for node in self._nodes:
            try:
                results = HOST_RULES[node.op].apply(*map(values.optional, node.inputs), **node.attributes)
                listed = results if isinstance(results, list) else [results]
                values.update(zip(node.outputs, map(np.asarray, listed), strict=True))
            except SennitError:
                raise
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                raise InvalidArgumentError(
                    f"{node.op} node {node.name!r} failed on these inputs ({one_line(error)}); check their shapes"
                ) from error
        return values
