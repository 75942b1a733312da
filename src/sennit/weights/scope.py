"""A layer's view of the model under construction: its place in the checkpoint's names, and the cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sennit.cache.specs import CacheLayout
from sennit.checkpoint import TensorSource, to_float32
from sennit.program.formats import Array, DType, MatrixRows
from sennit.weights.packer import Packer
from sennit.weights.weights import Weights


@dataclass(frozen=True)
class Scope:
    weights: Weights
    cache: CacheLayout
    prefix: str = ""

    def __truediv__(self, child: str | int) -> Scope:
        return replace(self, prefix=f"{self.prefix}{child}.")

    def name(self, tensor: str) -> str:
        return self.prefix + tensor

    def floats(
        self,
        tensor: str,
        *shape: int,
        into: Array | None = None,
        convert: Callable[[Array], Array] = lambda values: values,
    ) -> Array:
        """Declare a small tensor, kept in fp32. `convert` maps it to the form of `into`, by default flat."""
        target = self.weights.new_floats(int(np.prod(shape))) if into is None else into

        def fill(source: TensorSource, _: Packer) -> None:
            target[...] = convert(to_float32(source.read())).reshape(target.shape)

        self.weights.declare(self.name(tensor), shape, DType.float32, fill)
        return target

    def rows(self, tensor: str, count: int, place: MatrixRows) -> None:
        self.weights.declare_rows(self.name(tensor), count, place)
