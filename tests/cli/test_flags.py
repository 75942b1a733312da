"""Help, flags of other engines, and --config."""

import shlex

import pytest
import typer.main

from sennit.cli import app
from sennit.cli.command import UsageError
from sennit.cli.serve import _split

COMMANDS = typer.main.get_command(app).commands


def parse(name, *words):
    return COMMANDS[name].make_context(name, list(map(str, words)), help_option_names=["-h", "--help"]).params


@pytest.mark.parametrize("name", COMMANDS)
def test_the_example_in_the_help_is_a_valid_command(name, capsys):
    with pytest.raises(typer.Exit):
        parse(name, "--help")
    example = capsys.readouterr().out.partition("Example:")[2].partition("<")[0]
    assert parse(*shlex.split(example)[1:])["model"]


def test_help_has_groups_and_defaults(capsys):
    with pytest.raises(typer.Exit):
        parse("serve", "-h")
    text = capsys.readouterr().out
    assert all(f"\n{title}:\n" in text for title in ("Model", "Cache", "Speed", "Access and limits", "Logs"))
    assert "in one step. [default: 64]" in " ".join(text.split())


@pytest.mark.parametrize(
    ("command", "flag", "advice"),
    [
        ("serve", "-c", "use --max-model-len"),
        ("serve", "--ctx-size=4096", "use --max-model-len"),
        ("serve", "--max_model_len", "use --max-model-len"),
        ("serve", "-hf", "first argument"),
        ("serve", "-ngl", "offloads no layers"),
        ("serve", "-dev", "use --device"),
        ("serve", "-c4096", "use --max-model-len"),
        ("serve", "--speculative-config.method", "--draft-model"),
        ("serve", "--api-key-file", "SENNIT_API_KEY"),
        ("serve", "--reasoning-format", "leave it out"),
        ("serve", "--ssl-keyfile", "no TLS"),
        ("bench", "-p", "use --workloads"),
        ("batch", "--prompt", "use --prompt-column"),
        ("serve", "--gpu-memory-utilization", "use --cache-memory"),
        ("serve", "--tensor-parallel-size", "use --threads"),
        ("serve", "--jinja", "leave it out"),
        ("serve", "--temp", "each request"),
        ("serve", "--seed", "each request"),
        ("serve", "--prot", "did you mean --port?"),
        ("chat", "--temp", "use --temperature"),
        ("chat", "--zzz", "--help"),
    ],
)
def test_an_unknown_flag_gets_the_name_to_use(command, flag, advice):
    with pytest.raises(UsageError) as caught:
        parse(command, "model", flag, "1")
    assert advice in caught.value.format_message()


@pytest.mark.parametrize(
    ("theirs", "ours"), [("run", "chat"), ("pull", "chat"), ("show", "info"), ("stop", "serve")]
)
def test_another_engines_command_gets_the_one_to_use(theirs, ours):
    with pytest.raises(UsageError, match=f"no command {theirs}: .*`sennit {ours}[ `]"):
        app([theirs, "model"], standalone_mode=False)


def test_a_value_may_look_like_a_flag():
    found = parse("generate", "model", "--stop", "-c", "--ignore-eos", "--", "-t")
    assert (list(found["stop"]), found["prompt"]) == (["-c"], "-t")


@pytest.mark.parametrize("text", ["http://a, [::1]", '["http://a", "[::1]"]'])
def test_names_may_be_a_list_in_json_as_in_vllm(text):
    assert _split(text) == ("http://a", "[::1]")


def test_a_config_gives_defaults_and_the_command_line_wins(tmp_path):
    lines = ["model = 'a.gguf'", "port = 1", "max_model_len = 64", "max-step-seconds = 0.5"]
    lines += ["no-speculation = true", "allowed-hosts = ['a', 'b']", "log-level = 'DEBUG'"]
    (path := tmp_path / "sennit.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    expected = {"model": "a.gguf", "port": 2, "max_model_len": 64, "max_step_seconds": 0.5}
    expected |= {"speculation": False, "allowed_hosts": "a,b", "log_level": "debug"}
    assert expected.items() <= parse("serve", "--port=2", "--config", path).items()
    assert parse("serve", "b.gguf", "--config", path)["model"] == "b.gguf"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"ctx-size = 4096", "use max-model-len"),
        (b"gpu_memory_utilization = 0.9", "use cache-memory"),
        (b"thread = 4", "did you mean threads?"),
        (b"[serve]\nport = 1", "no heading"),
        (b"port: 1", "not TOML"),
        ("port = 1".encode("utf-16"), "UTF-8"),
        (b"port = 1.5", "integer"),
        (b"api-key = true", "a number or text"),
        (b"api-key = ['a', 'b']", "expected one value"),
        (b"speculation = 'no'", "true or false"),
        (b"max-model-len = 1\nmax_model_len = 2", "twice"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, data, cause):
    (path := tmp_path / "sennit.toml").write_bytes(data)
    with pytest.raises(typer.TyperException) as caught:
        parse("serve", "model", "--config", path)
    assert cause in caught.value.format_message()
