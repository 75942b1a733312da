"""The commands, run as real processes."""

import json
import os
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest

from sennit import LLM
from tests.support.checkpoints import TRAINED_MODEL as MODEL
from tests.support.checkpoints import copy_checkpoint, edit_json

PROMPT = "The capital of France is"
GREEDY = ["--temperature=0", "--max-tokens=12"]
ENDLESS = ["--temperature=0", "--logit-bias=260=100"]  # " the the the", with no line break


def start(*arguments, python_flags=()):
    command = [sys.executable, *python_flags, "-m", "sennit", *arguments]
    environment = {**os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error"}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, env=environment, **pipes)


def finish(process, stdin=b""):
    try:
        stdout, stderr = process.communicate(stdin, timeout=300)
    finally:
        process.kill()
    return process.returncode, stdout.decode(), stderr.decode()


def output_of(*arguments, stdin=b""):
    status, stdout, stderr = finish(start(*arguments), stdin)
    assert status == 0, stderr
    return stdout


def error_of(*arguments, stdin=b""):
    status, stdout, stderr = finish(start(*arguments), stdin)
    [line] = stderr.splitlines()
    assert status > 0 and stdout == "" and line.startswith("error: ")
    return line


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL) as llm:
        yield llm


@pytest.fixture(scope="module")
def greedy(llm):
    return llm.default_sampling_params(temperature=0, max_tokens=12)


def test_help_has_a_short_flag_and_cuts_no_summary_short():
    assert "..." not in output_of("-h").partition("Commands:")[2]
    assert "--max-tokens" in output_of("generate", "-h")


def test_version_is_the_packages():
    assert output_of("--version") == f"sennit {version('sennit')}\n"


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"numpy", "tokenizers", "huggingface_hub"}),
        (["generate", MODEL, PROMPT, "--max-tokens=1"], {"rich", "torch", "transformers"}),
    ],
)
def test_start_up_imports_only_what_it_needs(llm, arguments, unwanted):
    status, _, log = finish(start(*arguments, python_flags=["-X", "importtime"]))
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert status == 0 and "typer" in imported
    assert not imported & unwanted


def test_generate_prints_what_the_library_returns(llm, greedy):
    [output] = llm.generate([PROMPT], greedy)
    assert "Paris" in output.outputs[0].text
    assert output_of("generate", MODEL, PROMPT, *GREEDY) == output.outputs[0].text + "\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_prompt_saved_on_windows_reads_like_a_clean_one(llm, greedy, encoding):
    prompt = "[bold]é[/bold]\n[bold]é[/bold]\n[bold]é"
    [output] = llm.generate([prompt], greedy)
    saved = f"{prompt}\n".replace("\n", "\r\n").encode(encoding)
    assert output_of("generate", MODEL, "-", *GREEDY, stdin=saved) == output.outputs[0].text + "\n"


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["generate", MODEL, ""], b"", "empty"),
        (["generate", MODEL, "-"], b"caf\xe9 au lait", "UTF-8"),
        (["generate", MODEL, PROMPT, "--temperature=nan"], b"", "temperature"),
        (["generate", MODEL, PROMPT, "--logit-bias=[/five]"], b"", "[/five]"),
        (["generate", MODEL, PROMPT, "--threads=many"], b"", "--threads"),
        (["bench", MODEL, "--workloads=sprint"], b"", "sprint"),
    ],
)
def test_bad_input_gets_one_line(arguments, stdin, cause):
    assert cause in error_of(*arguments, stdin=stdin)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: edit_json(folder / "config.json", model_type="t5"), "'t5'"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=3), "missing"),
        (lambda folder: edit_json(folder / "config.json", max_position_embeddings=8), "context"),
        (lambda folder: os.truncate(folder / "model.safetensors", 10_000), "truncated"),
    ],
)
def test_a_model_that_cannot_serve_the_prompt_gets_one_line(tmp_path, spoil, cause):
    spoil(copy_checkpoint(tmp_path))
    assert cause in error_of("generate", tmp_path, PROMPT)


def test_a_closed_pipe_is_quiet():
    process = start("generate", MODEL, PROMPT, *ENDLESS)
    assert process.stdout.read(1)
    process.stdout.close()
    assert process.stderr.read() == b""
    assert process.wait() == 1


def test_chat_keeps_the_conversation_past_an_overlong_turn(llm, greedy):
    messages, expected = [{"role": "system", "content": "Be brief."}], ""
    for turn in ("My name is Ada.", "What is my name?"):
        messages.append({"role": "user", "content": turn})
        reply = "".join(delta.text for delta in llm.stream(messages, greedy))
        messages.append({"role": "assistant", "content": reply})
        expected += reply + "\n"

    process = start("chat", MODEL, "--system=Be brief.", "--max-model-len=128", *GREEDY)
    status, stdout, stderr = finish(process, b"My name is Ada.\n" + b"word " * 200 + b"\nWhat is my name?\n")
    [error] = stderr.splitlines()
    assert (status, stdout) == (1, expected)
    assert "128" in error


def test_generate_sends_a_whole_document_as_one_message(llm, greedy):
    text = "Ada lives in Rome.\n\nWhere does Ada live?"
    [output] = llm.chat([{"role": "user", "content": text}], greedy)
    assert (
        output_of("generate", MODEL, "-", "--chat", *GREEDY, stdin=text.encode())
        == output.outputs[0].text + "\n"
    )


def test_piped_chat_drops_old_turns_and_says_so_apart_from_the_replies():
    process = start("chat", MODEL, "--max-model-len=128", "--max-tokens=8", *ENDLESS)
    status, stdout, stderr = finish(process, b"Tell me something about rivers.\n" * 6)
    assert (status, len(stdout.splitlines())) == (0, 6)
    assert stderr.startswith("note: the context of 128 tokens is full")


def test_ctrl_c_stops_only_the_reply():
    process = start("chat", MODEL, *ENDLESS)
    for _ in range(2):
        process.stdin.write(b"Say the alphabet.\n")
        process.stdin.flush()
        assert process.stdout.read(20)
        process.send_signal(signal.SIGINT)
        process.stdout.readline()
    status, _, stderr = finish(process)
    assert (status, stderr) == (0, "")


def test_info_describes_the_machine_and_the_model():
    facts = json.loads(output_of("info", MODEL, "--json", "--cache-memory=1GiB"))
    assert facts["isa"] in facts["available_isas"] and facts["threads"] >= 1
    assert facts["cache_budget_bytes"] == 2**30
    assert facts["bytes_per_token"] == 30 * 2 * 3 * 64 * 2  # layers, K and V, heads, width, bf16
    assert "22.5 KiB a token" in output_of("info", MODEL)


def test_bench_measures_what_fits_and_names_what_does_not():
    flags = ["--workloads=decode,prefill", "--max-model-len=128", "--repeats=1", "--profile"]
    report = json.loads(output_of("bench", MODEL, *flags, "--json"))
    decode = report["results"]["decode"]
    assert decode["bytes_per_token"] == pytest.approx(2 * 135e6, rel=0.05)
    assert decode["bandwidth_share"] > 0 and 0 < decode["python_share"] < 1
    assert sum(decode["op_seconds"].values()) > 0
    assert [each["threads"] for each in decode["estimates"]] == [16, 64]
    assert all(each["phases_per_step"] > 30 and 0 < each["efficiency"] <= 1 for each in decode["estimates"])
    assert list(report["skipped"]) == ["prefill"]


def test_info_warns_that_an_export_is_downloaded_whole():
    assert "ONNX export, which is downloaded whole" in " ".join(output_of("info", "--help").split())
