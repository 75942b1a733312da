"""An ONNX file as plain data. External tensors are checked here, and read only when they are needed."""

import math
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from sennit.checkpoint import BFLOAT16, TensorSource
from sennit.checkpoint.files import is_inside, one_line
from sennit.checkpoint.weights import read_elements
from sennit.errors import CheckpointError
from sennit.validation import refuse

DTYPES: dict[str, np.dtype[Any]] = {
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
    **{name: np.dtype(name) for name in ("float16", "bool", "int8", "uint8", "int32", "int64")},
}
_NIBBLES = ("int4", "uint4")
_LITERALS = {"value_int": "int64", "value_ints": "int64", "value_float": "float32", "value_floats": "float32"}
_STORAGE = {**DTYPES, "bfloat16": BFLOAT16, **dict.fromkeys(_NIBBLES, np.dtype(np.uint8))}


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, described as onnxruntime describes it."""

    name: str
    type: str
    shape: list[int | str | None]

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.type.removeprefix("tensor(").removesuffix(")")]


@dataclass(frozen=True)
class Constant:
    """For the 4-bit types, `source` is the flat run of bytes, each of which holds two elements."""

    name: str
    type: str
    shape: tuple[int, ...]
    source: TensorSource


@dataclass(frozen=True)
class Node:
    op: str  # with its domain, unless that is the default one
    name: str
    inputs: tuple[str, ...]  # an empty name stands for one that is left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def output(self, index: int) -> str:
        return self.outputs[index] if index < len(self.outputs) else ""


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]  # without the Constant nodes, whose values are among the constants
    constants: dict[str, Constant]
    inputs: dict[str, NodeArg]
    outputs: dict[str, NodeArg]


def read_graph(model: str | os.PathLike[str] | bytes) -> Graph:
    if not isinstance(model, str | os.PathLike | bytes):
        raise refuse("the model", model, "the path of an ONNX file, or its bytes")
    if isinstance(model, bytes):
        label, folder = "the model", None
    else:
        model = Path(os.path.expanduser(model)).absolute()
        label, folder = str(model), model.parent
    try:
        proto = onnx.ModelProto.FromString(model if isinstance(model, bytes) else model.read_bytes())
        if not proto.graph.output:
            raise DecodeError("it has no outputs")
        return _graph(proto.graph, folder)
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"Can't read {label}: {error.strerror}. Pass an .onnx file.") from error
    except (DecodeError, ValueError, TypeError) as error:
        raise CheckpointError(
            f"{label} is truncated or is not an ONNX model ({one_line(error)}). Export it again."
        ) from error


def type_name(element_type: int) -> str:
    return str(TensorProto.DataType.Name(element_type)).lower()


def _graph(proto: onnx.GraphProto, folder: Path | None) -> Graph:
    constants = {tensor.name: _constant(tensor.name, tensor, folder) for tensor in proto.initializer}
    nodes = []
    for node in proto.node:
        op = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        if op == "Constant" and len(node.output) == 1 and (tensor := _literal(node)) is not None:
            constants[node.output[0]] = _constant(node.output[0], tensor, folder)
        else:
            attributes = {attribute.name: _attribute(attribute, folder) for attribute in node.attribute}
            nodes.append(Node(op, node.name, tuple(node.input), tuple(node.output), attributes))
    inputs = {value.name: _argument(value) for value in proto.input if value.name not in constants}
    return Graph(nodes, constants, inputs, {value.name: _argument(value) for value in proto.output})


def _literal(node: onnx.NodeProto) -> TensorProto | None:
    """A Constant node's value, however it is spelled."""
    if len(node.attribute) != 1:
        return None
    [attribute] = node.attribute
    if (dtype := _LITERALS.get(attribute.name)) is not None:
        return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype))
    return attribute.t if attribute.name == "value" else None


def _attribute(attribute: AttributeProto, folder: Path | None) -> Any:
    if attribute.type == AttributeProto.GRAPH:
        return _graph(attribute.g, folder)
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _argument(value: onnx.ValueInfoProto) -> NodeArg:
    tensor = value.type.tensor_type
    if (name := type_name(tensor.elem_type)) not in DTYPES:
        raise CheckpointError(f"the graph's {value.name!r} holds {name}; expected one of {', '.join(DTYPES)}")
    shape = [  # some tools write -1 for any size
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    return NodeArg(value.name, f"tensor({name})", shape)


def _constant(name: str, tensor: TensorProto, folder: Path | None) -> Constant:
    kind, shape = type_name(tensor.data_type), tuple(tensor.dims)
    if kind not in _STORAGE or min(shape, default=0) < 0:
        raise CheckpointError(
            f"the tensor {name!r} is {kind} of shape {list(shape)}; expected one of {', '.join(_STORAGE)}"
        )
    dtype = _STORAGE[kind]
    stored_shape = (-(-math.prod(shape) // 2),) if kind in _NIBBLES else shape
    if tensor.data_location == TensorProto.EXTERNAL:
        path, offset = _locate(name, tensor, folder, math.prod(stored_shape) * dtype.itemsize)
        source = TensorSource(stored_shape, dtype, partial(read_elements, path, offset, dtype))
    else:
        raw = tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        source = TensorSource.from_array(np.frombuffer(raw, dtype).reshape(stored_shape))
    return Constant(name, kind, shape, source)


def _locate(name: str, tensor: TensorProto, folder: Path | None, num_bytes: int) -> tuple[Path, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    if folder is None:
        raise CheckpointError(
            f"the tensor {name!r} is stored in {location!r}; pass the model's path, not bytes"
        )
    if not is_inside(location):
        raise CheckpointError(
            f"the tensor {name!r} is stored in {location!r}; expected a path inside the model's folder"
        )
    path = folder / location
    if not os.path.isfile(path):
        raise CheckpointError(f"The weights file {path} is missing. Export or download the model again.")
    # A link may lead out of the folder only as the hub cache's do: to its repository's blobs, or the shared ones.
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    homes = [folder, *(owner / "blobs" for repo in repositories for owner in (repo, repo.parent))]
    if not any(path.resolve().is_relative_to(home.resolve()) for home in homes):
        raise CheckpointError(f"{path} is a link out of the model's folder; copy the file there instead")
    length, size = int(entries.get("length", num_bytes)), path.stat().st_size
    if length != num_bytes or not 0 <= offset <= size - num_bytes:
        raise CheckpointError(
            f"the tensor {name!r} needs {num_bytes} bytes and claims {length} at offset {offset} of {path}, "
            f"which has {size}. Export or download the model again."
        )
    return path, offset
