import numpy as np
import pytest

from sennit import _native
from tests.kernels.rig import ROUNDING


@pytest.fixture(params=_native.available_kernels(), ids=lambda kernels: kernels.name)
def kernels(request):
    return request.param


@pytest.fixture(params=list(ROUNDING), ids=lambda dtype: dtype.name)
def dtype(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
