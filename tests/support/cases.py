"""Families as test cases."""

import pytest

from tests.support.families import FAMILIES, SLOW_FAMILIES


def family_cases(names=FAMILIES):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_FAMILIES)) for name in names]
