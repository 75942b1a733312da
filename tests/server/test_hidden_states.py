import base64
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.server.harness import COMPLETIONS, error_of, wait_for
from tests.server.models import NAN_TOKEN
from tests.support.logprobs import random_tokens

PROMPT = random_tokens(20)


def as_array(states):
    return np.frombuffer(base64.b64decode(states["data"]), "<f4").reshape(states["shape"])


@pytest.mark.parametrize("pooling", [None, "mean"])
def test_inline_states_are_the_offline_ones(server, open_llm, hybrid_folder, pooling):
    wanted = {"layers": [-1, 0, "norm"], "pooling": pooling}
    [expected] = open_llm(hybrid_folder).hidden_states([PROMPT], **wanted)
    [choice] = server.complete(PROMPT, {"hidden_states": wanted}, max_tokens=0).choices
    assert choice.hidden_states["layers"] == [3, 0, "norm"]
    np.testing.assert_array_equal(as_array(choice.hidden_states), expected)


def test_a_chat_can_include_its_reply(server):
    reply = server.chat(
        extra={"hidden_states": {"include_output_tokens": True}, "ignore_eos": True}, max_tokens=5
    )
    assert reply.choices[0].hidden_states["shape"] == [reply.usage.total_tokens - 1, 1, 72]


def test_the_request_of_speculators_gets_a_finished_file(guarded, llm, states_folder):
    reply = guarded.complete(PROMPT, {"return_token_ids": True}, max_tokens=1)
    path = Path(reply.kv_transfer_params["hidden_states_path"])
    assert reply.choices[0].prompt_token_ids == PROMPT
    assert path.parent == states_folder
    assert Path(f"{path}.lock").read_bytes() == b""
    tensors = load_file(path)
    assert tensors["token_ids"].tolist() == PROMPT
    np.testing.assert_array_equal(tensors["hidden_states"], llm.hidden_states([PROMPT], [0, -1])[0])


def test_each_choice_has_a_file_of_its_own(guarded):
    extra = {"kv_transfer_params": {"include_output_tokens": True}, "guided_regex": "[a-z]{3}"}
    reply = guarded.chat(extra=extra, n=2)
    paths = {choice.hidden_states_path for choice in reply.choices}
    assert [len(load_file(path)["token_ids"]) for path in paths] == [reply.usage.prompt_tokens + 2] * 2


def test_a_failed_call_leaves_no_files(guarded, states_folder):
    before = set(states_folder.iterdir())
    error_of(guarded.post(COMPLETIONS, prompt=[[1, 2], [NAN_TOKEN]], max_tokens=1), 500)
    guarded.complete([1], {"hidden_states": {}}, max_tokens=0)  # connectors work in order, so they are done
    wait_for(lambda: set(states_folder.iterdir()) == before)


def test_a_request_cant_name_its_file(guarded, tmp_path):
    response = guarded.post(
        COMPLETIONS, prompt="a", kv_transfer_params={"hidden_states_path": str(tmp_path / "a")}
    )
    assert error_of(response)["param"] == "kv_transfer_params.hidden_states_path"
    assert not any(tmp_path.iterdir())
