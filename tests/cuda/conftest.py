"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from triton.runtime.interpreter import InterpretedFunction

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
