"""Callers' arrays and tensors as NumPy views, and results in the caller's kind."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from sennit.checkpoint.files import one_line
from sennit.errors import InvalidArgumentError
from sennit.program.formats import Array
from sennit.validation import refuse

Tensor = Any  # a NumPy array, or a CPU tensor that speaks DLPack
Shape = tuple[int | str, ...]  # a name stands for any size

_BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
_FLOATS = {np.dtype(np.float32), np.dtype(np.float16), _BFLOAT16}


def _torch_of(value: Tensor) -> Any:
    """PyTorch, if `value` is one of its tensors. A caller who has one has imported it."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(value, torch.Tensor) else None


def is_on_gpu(value: Tensor) -> bool:
    return bool(_torch_of(value) and value.is_cuda)


def on_host(value: Tensor) -> Tensor:
    """A copy of a tensor that is on a GPU, which waits for it. Anything else passes through."""
    return value.cpu() if is_on_gpu(value) else value


def _refuse_gradient(name: str, value: Tensor) -> None:
    torch = _torch_of(value)
    if torch and value.requires_grad and torch.is_grad_enabled():
        raise InvalidArgumentError(
            f"{name} requires a gradient, and Sennit's ops have no backward pass; use torch.no_grad()", name
        )


def outline(name: str, value: Tensor, device: Any) -> Array | None:
    """A tensor's shape and dtype as an array without memory, for the checks below. It must be on `device`."""
    if value is None:
        return None
    if not _torch_of(value) or value.device != device:
        found = f"on {value.device}" if _torch_of(value) else f"a {type(value).__name__}"
        raise InvalidArgumentError(f"{name} is {found}; expected a tensor on {device}, as q is", name)
    _refuse_gradient(name, value)
    dtype = _view(name, value.new_empty(0, device="cpu")).dtype
    return np.broadcast_to(np.zeros((), dtype), tuple(value.shape))


def _view(name: str, value: Tensor) -> Array:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise refuse(name, value, "a NumPy array or a CPU tensor")
    _refuse_gradient(name, value)
    torch = _torch_of(value)
    try:
        if torch and value.dtype == torch.bfloat16:  # NumPy's DLPack has no bf16
            bits: Array = np.from_dlpack(value.detach().resolve_neg().view(torch.uint16))
            return bits.view(_BFLOAT16)
        return np.from_dlpack(value.detach().resolve_neg() if torch else value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"{name} can't be read through DLPack ({one_line(error)}); expected a dense CPU tensor", name
        ) from error


def _shaped(name: str, array: Array, shape: Shape | None) -> Array:
    if shape is None or array.shape == shape:
        return array
    if array.ndim != len(shape) or any(
        isinstance(wanted, int) and size != wanted for size, wanted in zip(array.shape, shape, strict=True)
    ):
        raise InvalidArgumentError(
            f"{name} has shape {list(array.shape)}; expected [{', '.join(map(str, shape))}]", name
        )
    return array


def floats(name: str, value: Tensor, shape: Shape | None = None) -> Array:
    array = _view(name, value)
    if array.dtype not in _FLOATS:
        raise InvalidArgumentError(f"{name} holds {array.dtype}; expected float32, float16 or bfloat16", name)
    return _shaped(name, array, shape)


def indices(name: str, value: Tensor, shape: Shape | None) -> Array:
    array = _view(name, value)
    if array.dtype not in (np.int32, np.int64):
        raise InvalidArgumentError(f"{name} holds {array.dtype}; expected int32 or int64", name)
    return _shaped(name, array, shape)


def rows(array: Array, num_rows: int) -> Array:
    """Floats as the kernels take them. They are copied only if a row isn't contiguous."""
    matrix = array.reshape(num_rows, -1)
    if matrix.strides[1] != matrix.itemsize or not matrix.flags.aligned:
        matrix = matrix.copy()
    return matrix.view(np.uint16) if matrix.dtype == _BFLOAT16 else matrix


def like(model: Tensor, array: Array) -> Tensor:
    """`array` as the kind of tensor that `model` is, in the same memory unless that is on a GPU."""
    if isinstance(model, np.ndarray):
        return array
    if torch := _torch_of(model):
        if array.dtype == _BFLOAT16:
            return torch.from_dlpack(array.view(np.uint16)).view(torch.bfloat16).to(model.device)
        return torch.from_dlpack(array).to(model.device)
    if hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().from_dlpack(array)
    return array
