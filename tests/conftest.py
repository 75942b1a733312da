import contextlib
import os
import signal

import pytest

from sennit import LLM
from sennit.machine import available_isas

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# The agents' traces, and Pydantic AI's check for updates.
os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", ANTHROPIC_OPEN_TELEMETRY="false", DO_NOT_TRACK="1")
# A run that was started in the background ignores Ctrl-C, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("tests.support", "tests.jobs.commands")

from tests.support.cases import family_cases  # noqa: E402
from tests.support.checkpoints import checkpoint  # noqa: E402
from tests.support.families import FAMILIES  # noqa: E402


@pytest.fixture(params=available_isas())
def isa(request, monkeypatch):
    """Each instruction set that this machine has. It holds for every LLM that the test creates."""
    monkeypatch.setenv("SENNIT_ISA", request.param)
    return request.param


@pytest.fixture(params=family_cases())
def family(request):
    return request.param


@pytest.fixture
def open_llm():
    """Opens a tiny family by name, or a folder, on one thread unless told otherwise. Closes it afterwards."""
    with contextlib.ExitStack() as stack:

        def open_model(model="llama", **options):
            folder = checkpoint(model) if model in FAMILIES else model
            return stack.enter_context(LLM(folder, **{"threads": 1, **options}))

        yield open_model


@pytest.fixture(scope="module")
def llm():
    """The tiny Llama, for tests that don't mind what is in its cache."""
    with LLM(checkpoint("llama"), threads=1) as llm:
        yield llm
