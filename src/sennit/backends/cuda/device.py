"""Finding the GPU, or Triton's interpreter in its place."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton

from sennit import system
from sennit.backends.cuda.kernels.common import INTERPRETED
from sennit.errors import InvalidArgumentError

_OLDEST, _FIRST_OVERLAPPING = (8, 0), (9, 0)


@dataclass(frozen=True)
class Device:
    place: torch.device  # of tensors
    name: str
    overlaps: bool  # a kernel can start before the one ahead of it ends
    shared_bytes: int = 99 << 10  # that one program may use

    @property
    def is_real(self) -> bool:
        return bool(self.place.type == "cuda")

    @classmethod
    def open(cls, name: str) -> "Device":
        if INTERPRETED:
            _mend_interpreter()
            return cls(torch.device("cpu"), "Triton's interpreter", overlaps=False)
        if not torch.cuda.is_available():
            cause = "finds no NVIDIA GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
            if torch.version.cuda is None:
                cause = "is built without CUDA; install a build that has it"
            raise _refuse(name, f"PyTorch {torch.__version__} {cause}")
        index = int(name.partition(":")[2] or torch.cuda.current_device())
        if index >= (count := torch.cuda.device_count()):
            raise _refuse(name, f"the GPUs are numbered 0 to {count - 1}; name one of them")
        model, capability = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
        if capability < _OLDEST:
            raise _refuse(name, f"a {model} is too old; use a GPU of compute capability 8.0 or later")
        described = f"{model}, Triton {triton.__version__}"
        shared_bytes = torch.cuda.get_device_properties(index).shared_memory_per_block_optin
        overlaps = capability >= _FIRST_OVERLAPPING
        return cls(torch.device("cuda", index), described, overlaps=overlaps, shared_bytes=shared_bytes)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Within the block, this thread's kernels go to this device."""
        # The interpreter also computes the lanes that a mask discards.
        with torch.cuda.device(self.place) if self.is_real else np.errstate(all="ignore"):
            yield

    def available_memory(self) -> int:
        if not self.is_real:
            return system.available_memory()
        cached = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
        return int(torch.cuda.mem_get_info(self.place)[0] + cached)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        # One made in a caller's inference mode could not be written outside it.
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=dtype, device=self.place)

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """Starts a copy, which may be read after `synchronize`."""
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=self.is_real)
        return host.copy_(tensor, non_blocking=True)

    def synchronize(self) -> None:
        if self.is_real:
            torch.cuda.current_stream(self.place).synchronize()


def _refuse(name: str, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"device is {name!r}, but {reason}, or use device='cpu'", "device")


@functools.cache
def _mend_interpreter() -> None:
    """Triton 3.6 turns a loop's bound into an integer in a way that NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index
