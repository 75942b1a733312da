"""The engine's exactness holds with integer weights and int8 pages."""

import functools
import itertools

import pytest

from sennit.machine import available_isas
from tests.engine import test_exactness as exactness
from tests.support.families import FAMILIES

events = exactness.events  # a fixture

FORMS = {
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "kv8": {"kv_cache_dtype": "int8"},
    "int4-kv8": {"quantization": "int4", "kv_cache_dtype": "int8"},
}
QUICK = {("llama", "int8"), ("llama", "kv8"), ("qwen3_5_moe", "int4"), ("kimi_linear", "int4-kv8")}
every_case = pytest.mark.parametrize(
    ("family", "form", "isa"),
    [
        pytest.param(
            *case, marks=() if case[:2] in QUICK and case[2] == available_isas()[-1] else pytest.mark.slow
        )
        for case in itertools.product(FAMILIES, FORMS, available_isas())
    ],
    indirect=["isa"],
)


@every_case
def test_any_schedule_gives_the_bits_of_solo_runs(family, form, isa, open_llm, events):
    open_quantized = functools.partial(open_llm, **FORMS[form])
    exactness.test_any_schedule_gives_the_bits_of_solo_runs(
        family, isa, "bfloat16", 0, open_quantized, events
    )


@every_case
def test_rescoring_gives_the_bits_of_generating(family, form, isa, open_llm):
    open_quantized = functools.partial(open_llm, **FORMS[form])
    exactness.test_rescoring_gives_the_bits_of_generating(family, isa, "float32", open_quantized)
