"""Weights that are already in memory: a mapping of arrays, or a PyTorch module with its LoRA adapters.

PyTorch and PEFT are never imported here. Whoever holds one of their objects has imported them.
"""

import sys
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sennit import validation as check
from sennit.checkpoint.tensor import TensorSource, as_numpy
from sennit.errors import CheckpointError

Module = Any  # a torch.nn.Module
# Where DeepSpeed's engine and DistributedDataParallel, torch.compile and checkpointing keep what they wrap.
_WRAPPED = ("module", "_orig_mod", "_checkpoint_wrapped_module")


@dataclass(frozen=True)
class _Adapted:
    """A tensor of the module, and the (LoRA layer, adapter name) pairs that add to it."""

    base: Any
    adapters: tuple[tuple[Module, str], ...] = ()


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def unwrap(module: Module) -> Module:
    """The model inside a trainer's wrappers. LoRA layers stay in it."""
    peft = sys.modules.get("peft")
    children = dict(module.named_children())
    if inner := next((name for name in _WRAPPED if name in children), None):
        return unwrap(children[inner])
    if peft is None or not isinstance(module, peft.PeftModel):
        return module
    if module.active_peft_config.is_prompt_learning:
        raise _unmergeable("the model", type(module.active_peft_config).__name__)
    return unwrap(module.get_base_model())


def live_tensors(weights: Mapping[str, Any] | Module, *, widen: bool = True) -> dict[str, TensorSource]:
    """Views of the weights. Names for the same memory get the same source, so tied ones need no comparing.

    A tensor with adapters is merged when it is read, in float32. Without `widen` it is then rounded to its
    own type.
    """
    if is_module(weights):
        named = dict(_walk(weights, ""))
    elif isinstance(weights, Mapping):
        named = {str(name): _Adapted(value) for name, value in weights.items()}
        if adapter := next((name for name in named if ".lora_" in name), None):
            raise CheckpointError(
                f"weight {adapter!r} is part of an adapter, whose scale a mapping lacks; pass the PEFT model itself"
            )
    else:
        raise check.refuse("weights", weights, "a mapping from names to arrays, or a PyTorch module")
    views: dict[Hashable, TensorSource] = {}
    tensors = {}
    for name, tensor in named.items():
        if _is_on_gpu(tensor.base):
            base, source = tensor.base, _gpu_source(name, tensor, widen)
            address = (base.device, base.data_ptr(), base.shape, base.stride(), base.dtype)
            tensors[name] = source if tensor.adapters else views.setdefault(address, source)
            continue
        array = as_numpy(tensor.base, f"weight {name!r}")
        if tensor.adapters:
            dtype = np.dtype(np.float32) if widen else array.dtype
            tensors[name] = TensorSource.computed(array.shape, dtype, partial(_merge_on_host, tensor, widen))
        else:
            place = (array.ctypes.data, array.shape, array.strides, array.dtype)
            tensors[name] = views.setdefault(place, TensorSource.from_array(array))
    return tensors


def gpu_of(module: Module) -> str | None:
    """The GPU that has the first of a module's weights, such as "cuda:0"."""
    first: Any = next(module.parameters(), None)
    return str(first.device) if _is_on_gpu(first) else None


def _is_on_gpu(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and bool(value.is_cuda)


def _gpu_source(name: str, tensor: _Adapted, widen: bool) -> TensorSource:
    base = tensor.base
    dtype = as_numpy(base.new_empty(0, device="cpu"), f"weight {name!r}").dtype

    def fetch(first: int, count: int) -> Any:
        whole = _merge(tensor, widen) if tensor.adapters else base.detach()
        return whole.reshape(-1)[first : first + count]

    return TensorSource.on_device(
        tuple(base.shape), np.dtype(np.float32) if tensor.adapters and widen else dtype, fetch
    )


def _walk(module: Module, prefix: str) -> Iterator[tuple[str, _Adapted]]:
    """The state dict that the module would have with its active adapters merged and unloaded."""
    module, peft = unwrap(module), sys.modules.get("peft")
    if peft is not None and isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
        yield from _walk_adapted(module, prefix).items()
    elif peft is not None and isinstance(module, peft.utils.ModulesToSaveWrapper):
        active = [] if module.disable_adapters else module.active_adapters
        copies = [module.modules_to_save[name] for name in active if name in module.modules_to_save]
        yield from _walk(copies[0] if copies else module.original_module, prefix)
    else:
        # The public iterators leave out the second name of whatever is shared.
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield prefix + name, _Adapted(tensor)
        for name, child in module._modules.items():
            if child is not None:
                yield from _walk(child, f"{prefix}{name}.")


def _walk_adapted(layer: Module, prefix: str) -> dict[str, _Adapted]:
    lora, place = sys.modules["peft"].tuners.lora, f"layer {prefix[:-1]!r}"
    if not isinstance(layer, lora.Linear | lora.Embedding | lora.ParamWrapper):
        raise _unmergeable(place, f"{type(layer).__module__}.{type(layer).__name__}")
    if layer.merged and layer.disable_adapters:
        raise CheckpointError(f"{place} has an adapter that is merged but disabled; call unmerge_adapter()")
    tensors = dict(_walk(layer.base_layer, prefix))
    target = prefix + (layer.parameter_name if isinstance(layer, lora.ParamWrapper) else "weight")
    for adapter in () if layer.merged or layer.disable_adapters else layer.active_adapters:
        if adapter in layer.lora_variant:
            raise _unmergeable(place, type(layer.lora_variant[adapter]).__name__)
        if layer.lora_bias.get(adapter):
            raise _unmergeable(place, "lora_bias")
        if adapter in layer.scaling:
            tensors[target] = _Adapted(tensors[target].base, (*tensors[target].adapters, (layer, adapter)))
    return tensors


def _merge(tensor: _Adapted, widen: bool) -> Any:
    torch = sys.modules["torch"]
    with torch.no_grad(), torch.autocast(tensor.base.device.type, enabled=False):
        merged = tensor.base
        for layer, adapter in tensor.adapters:  # in the delta's memory, never the trainer's
            merged = layer.get_delta_weight(adapter).float().add_(merged)
        return merged if widen else merged.to(tensor.base.dtype)


def _merge_on_host(tensor: _Adapted, widen: bool) -> NDArray[Any]:
    return as_numpy(_merge(tensor, widen))


def _unmergeable(place: str, kind: str) -> CheckpointError:
    return CheckpointError(f"{place} is adapted with {kind}; expected plain LoRA, or a model that is merged")
