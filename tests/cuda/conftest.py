"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import os

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from tests.cuda.support import ON_GPU


@pytest.fixture(autouse=True)
def _interpret_faster(monkeypatch):
    """The interpreter patches the whole language again at each call within a kernel, which is most of its time."""
    call, seen = InterpretedFunction.__call__, set()

    def call_patched(function, *arguments, **keywords):
        if function.fn.__module__.startswith("sennit") or function.fn.__module__ in seen:
            return function.rewrite()(*arguments, **keywords)
        seen.add(function.fn.__module__)
        return call(function, *arguments, **keywords)

    if not ON_GPU:
        monkeypatch.setattr(InterpretedFunction, "__call__", call_patched)


@pytest.fixture(autouse=True)
def _sum_every_row_alike(monkeypatch):
    """The interpreter's `dot` is OpenBLAS's, whose AVX2 kernel gives equal rows unequal bits by their place in a tile."""

    def create_dot(builder, a, b, total, *precision):
        product = np.einsum("...ik,...kj->...ij", a.data, b.data, dtype=total.data.dtype)
        return TensorHandle(product + total.data, total.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)
