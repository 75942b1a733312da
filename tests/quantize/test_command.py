"""`sennit quantize`, and the other commands on what it saves."""

import json
import re
import sys

import pytest

from sennit import cli, machine, system
from tests.support.checkpoints import checkpoint, copy_checkpoint, edit_weights


@pytest.fixture
def sennit(monkeypatch, capsys):
    """Runs a command in this process. Returns what it printed, or its one line of error."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["sennit", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        output, error = capsys.readouterr()
        assert (bool(ended.value.code), error.count("\n")) == (fails, fails), error
        return error if fails else output

    return run


def test_it_reports_size_and_quality_and_other_commands_take_the_folder(sennit, tmp_path, monkeypatch):
    output = sennit("quantize", checkpoint(), "--out", tmp_path, "--threads=1")
    assert re.fullmatch(
        r"Saved .* in int4: [\d.]+ KiB, [\d.]+ bits a weight\n"
        r"Against the original on 1,\d+ tokens: mean KL 0\.\d+, top-token agreement [\d.]+%\n",
        output,
    )
    assert "KiB in int4" in sennit("info", tmp_path)
    assert sennit("generate", tmp_path, "Hello", "--max-tokens=3", "--threads=1")

    monkeypatch.setattr(machine, "read_bandwidth", lambda _: 1e9)
    flags = ["bench", tmp_path, "--workloads=decode", "--repeats=1", "--threads=1"]
    table, report = sennit(*flags), json.loads(sennit(*flags, "--json"))
    assert "in int4" in table and "GOP/s" in table and "GFLOP/s" not in table
    decode = report["results"]["decode"]
    assert (report["quantization"], decode["peak_flops"], decode["compute_share"]) == ("int4", None, None)


def test_it_compares_on_a_given_text(sennit, tmp_path):
    (text := tmp_path / "text.txt").write_text("0123456789" * 30, encoding="utf-16")
    flags = ["--quantization=int8", "--text", text, "--threads=1", "--json"]
    report = json.loads(sennit("quantize", checkpoint(), "--out", out := tmp_path / "out", *flags))
    assert report["bytes"] == sum(path.stat().st_size for path in out.glob("*.safetensors"))
    assert (
        report["num_tokens"] == 300 and 0 < report["mean_kl"] < 0.01 and report["top_token_agreement"] > 0.8
    )


def test_it_saves_and_says_why_if_it_cannot_compare(sennit, tmp_path, monkeypatch):
    model = copy_checkpoint(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(system, "available_memory", lambda: 256 << 20)
        assert "doesn't fit in memory" in sennit("quantize", model, "--out", tmp_path / "a")
    for path in model.glob("tokenizer*"):
        path.unlink()
    assert "has no tokenizer" in sennit("quantize", model, "--out", tmp_path / "b")
    assert "--text needs" in sennit("quantize", model, "--out", tmp_path / "c", "--text=x", fails=True)
    assert sorted(path.parent.name for path in tmp_path.glob("*/quantized.json")) == ["a", "b"]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--quantization=q4_0", "'q4_0'"),
        ("--text=absent.txt", "Can't read absent.txt"),
        ("--text=/dev/null", "has 0 tokens"),
        ("--threads=0", "threads"),
        ("--out=.", "current folder"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(sennit, tmp_path, monkeypatch, flag, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in sennit("quantize", checkpoint(), "--out=out", flag, fails=True)
    assert not any(tmp_path.iterdir())


def test_a_weight_beyond_the_scales_range_is_not_saved_clipped(sennit, tmp_path):
    model, name = copy_checkpoint(tmp_path / "model"), "model.layers.0.mlp.down_proj.weight"
    edit_weights(model, lambda tensors: tensors | {name: tensors[name] * 1e8})
    assert "int4 holds at most" in sennit("quantize", model, "--out", tmp_path / "out", fails=True)
    assert list(tmp_path.iterdir()) == [model]
