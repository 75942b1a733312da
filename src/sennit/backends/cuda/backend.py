"""One NVIDIA GPU."""

from collections.abc import Sequence
from typing import NoReturn, cast

import numpy as np
import torch

from sennit.backends.cuda.device import Device
from sennit.backends.cuda.executor import CudaExecutor
from sennit.backends.cuda.memory import TORCH_TYPES, CudaPoolMemory, DeviceMatrix, Memory, host_tensor, padded
from sennit.errors import InvalidArgumentError
from sennit.program.formats import Array, Blocks, DType, Encoding, Matrix, MatrixRows, PageLayout
from sennit.program.limits import PAGE_TOKENS
from sennit.program.program import Program
from sennit.program.protocols import PoolMemory

_MAX_HEAD_DIM = 1024


def _refuse_quantized(name: str) -> NoReturn:
    raise InvalidArgumentError(
        f"the weights are quantized to {name}, and device='cuda' takes only floats; "
        "use a bfloat16, float16 or float32 model without quantization, or device='cpu'",
        "device",
    )


class CudaBackend:
    threads = 1

    def __init__(self, device: str = "cuda") -> None:
        self.device = Device.open(device)
        self.name = self.device.name
        self._memory = Memory(self.device)

    def available_memory(self) -> int:
        return self.device.available_memory()

    def input_dtype(self, weights: DType) -> DType:
        return weights

    def page_bytes(self, layout: PageLayout) -> int:
        if layout.quantized:
            raise InvalidArgumentError(
                "kv_cache_dtype is 'int8', which device='cuda' lacks; leave it out, or use device='cpu'",
                "kv_cache_dtype",
            )
        if (size := max(layout.key_dim, layout.value_dim)) > _MAX_HEAD_DIM:
            raise ValueError(f"the head size is {size}; expected 1 to {_MAX_HEAD_DIM}")
        channels = layout.key_dim + (0 if layout.latent else layout.value_dim)
        return int(layout.heads * PAGE_TOKENS * channels * TORCH_TYPES[layout.dtype].itemsize)

    def new_matrix(
        self, encoding: Encoding, outputs: int, inputs: int, groups: int, *, gated: bool
    ) -> Matrix:
        if encoding.dtype.is_quantized:
            _refuse_quantized(encoding.name)
        if min(groups, outputs, inputs) < 1 or groups >= 1 << 16 or max(outputs, inputs) >= 1 << 22:
            raise ValueError(f"a matrix of {groups} by {outputs} by {inputs} is empty or too large")
        packed = DeviceMatrix(self.device, encoding.dtype, (groups, outputs, 1 + gated, padded(inputs)))
        return Matrix(encoding.dtype, outputs, inputs, groups, gated, packed.num_bytes, packed)

    def new_floats(self, count: int) -> Array:
        return np.zeros(count, np.float32)

    def pack(self, rows: Array | Blocks, place: MatrixRows) -> None:
        if isinstance(rows, Blocks):
            _refuse_quantized("blocks")
        self.pack_tensor(host_tensor(rows).to(self.device.place), place)

    def pack_tensor(self, rows: torch.Tensor, place: MatrixRows) -> None:
        matrix = place.matrix
        matrix.packed.tensor[
            place.group, place.first : place.first + len(rows), int(place.up), : matrix.inputs
        ].copy_(rows)

    def finish_loading(self) -> None:
        self._memory.upload_constants()
        self.device.synchronize()

    def quantize(self, rows: Array, dtype: DType, importance: Array | None, *, search: bool) -> Blocks:
        _refuse_quantized(dtype.name)

    def pool_memory(self, num_units: int, unit_bytes: int, slab_bytes: int) -> CudaPoolMemory:
        with self.device.current():
            return CudaPoolMemory(self.device, num_units, unit_bytes, slab_bytes)

    def compile(self, program: Program, pools: Sequence[PoolMemory] = ()) -> CudaExecutor:
        try:
            return CudaExecutor(program, self._memory, cast(Sequence[CudaPoolMemory], pools))
        except torch.OutOfMemoryError:
            raise InvalidArgumentError(
                f"the GPU lacks the memory for the weights and a step of {program.max_rows} tokens; "
                "free some, or lower max_num_batched_tokens",
                "max_num_batched_tokens",
            ) from None
