"""What differs between a GPU and the interpreter, which is too slow for the larger cases."""

import os

import pytest

ON_GPU = os.environ.get("TRITON_INTERPRET") != "1"
PLACE = "cuda" if ON_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def cases(everywhere, on_gpu):
    return [*everywhere, *(pytest.param(case, marks=needs_gpu) for case in on_gpu if case not in everywhere)]
