import math
from types import SimpleNamespace

import pytest

from sennit import LLM
from sennit.server.api import Api
from sennit.server.settings import Settings
from tests.server.models import FULL_TEMPLATE, KEY, NAN_TOKEN, ORIGIN, TOOL_TEMPLATE
from tests.support.checkpoints import copy_checkpoint, edit_json, edit_weights

pytest.register_assert_rewrite("tests.server.harness", "tests.server.dialects")


def pytest_configure(config):
    """The official client warns at each call of /v1/completions."""
    config.addinivalue_line("filterwarnings", "ignore:deprecated:DeprecationWarning:tests.server.harness")


@pytest.fixture(scope="session")
def hybrid_folder(tmp_path_factory):
    """A hybrid whose template has tools and thinking."""
    folder = copy_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_5")
    edit_json(folder / "tokenizer_config.json", chat_template=TOOL_TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def server(hybrid_folder):
    from tests.server.harness import Server

    with Server(
        hybrid_folder, "--max-num-seqs=8", "--max-num-batched-tokens=128", "--keep-alive-seconds=0.2"
    ) as server:
        yield server


@pytest.fixture(scope="session")
def shown(tmp_path_factory):
    """For each dialect, a function from a body's fields to its prompt, under a template that shows them all."""
    folder = copy_checkpoint(tmp_path_factory.mktemp("shown"))
    edit_json(folder / "tokenizer_config.json", chat_template=FULL_TEMPLATE)
    with LLM(folder, threads=1) as llm:
        api = Api(llm.engine, Settings(model_name="tiny"))

        def showing(prepare):
            return lambda **body: prepare(body).requests[0].prompt.text

        yield SimpleNamespace(
            **{name: showing(getattr(api, name)) for name in ("chat", "response", "message")}
        )


@pytest.fixture(scope="session")
def states_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("states")


@pytest.fixture(scope="session")
def guarded(tmp_path_factory, states_folder):
    """The tiny Llama, with one poisoned token and every option that `server` leaves off."""
    from tests.server.harness import Server

    def poison(tensors):
        tensors["model.embed_tokens.weight"][NAN_TOKEN] = math.nan
        return tensors

    folder = copy_checkpoint(tmp_path_factory.mktemp("poisoned"))
    edit_weights(folder, poison)
    flags = ["--max-queued-sequences=4", "--max-body-size=64KiB", "--logprobs-mode=processed_logprobs"]
    flags += [f"--allowed-origins={ORIGIN}", "--allowed-hosts=models.test", "--model-aliases=a,b"]
    flags += [f"--hidden-states-dir={states_folder}", "--hidden-states-layers=-1,0"]
    with Server(folder, *flags, key=KEY) as server:
        yield server
