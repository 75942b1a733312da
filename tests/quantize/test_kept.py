"""The cache of models that are quantized at load, and the line of progress."""

import errno
import io
import os
import shutil
import sys

import pytest

from sennit import LLM
from sennit.backends.cpu import CpuBackend
from sennit.load import kept, saving
from sennit.machine import available_isas
from tests.support.checkpoints import checkpoint, copy_checkpoint, edit_weights
from tests.support.logprobs import random_tokens, score

TOKENS = random_tokens(20)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SENNIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(kept, "MIN_WEIGHTS", 0)
    return tmp_path / "cache"


@pytest.fixture
def start(monkeypatch):
    """Gives a model's logprobs, and whether it had to be quantized."""
    calls, quantize = [], CpuBackend.quantize
    monkeypatch.setattr(CpuBackend, "quantize", lambda *a, **k: calls.append(1) or quantize(*a, **k))

    def run(model=None, **options):
        calls.clear()
        with LLM(model or checkpoint(), **{"quantization": "int4", "threads": 1, **options}) as llm:
            return score(llm, TOKENS).tobytes(), bool(calls)

    return run


def entries(cache):
    return list(cache.glob("quantized/*/*"))


@pytest.mark.parametrize(
    ("name", "options"), [("llama", {"dtype": "bfloat16"}), ("qwen3_5_moe", {}), ("gpt2", {})]
)
def test_the_second_start_quantizes_nothing_and_has_the_same_bits(name, options, cache, start, caplog):
    expected, _ = start(model := checkpoint(name), keep_quantized=False, **options)
    assert not cache.exists()
    assert start(model, **options) == (expected, True)
    assert start(model, threads=2, cache_memory="64MiB", **options) == (expected, False)
    [message], [entry] = caplog.messages, entries(cache)
    assert str(entry) in message and "--no-keep-quantized" in message


def test_a_small_model_is_not_kept(cache, start, monkeypatch):
    monkeypatch.setattr(kept, "MIN_WEIGHTS", 500_000_000)
    assert start()[1] and not cache.exists()


def test_all_that_decides_the_codes_is_in_the_key(cache, start, tmp_path, monkeypatch):
    start(model := copy_checkpoint(tmp_path / "model"))
    for change in (
        {"quantization": "int8"},
        {"dtype": "float16"},
        {"kv_cache_dtype": "int8"},
        {"max_model_len": 99},
    ):
        assert start(model, **change) == start(model, keep_quantized=False, **change)
    before, _ = start(model)
    edit_weights(model, lambda tensors: tensors | {"lm_head.weight": -tensors["lm_head.weight"]})
    after, was_quantized = start(model)
    assert was_quantized and after != before
    monkeypatch.setattr(kept, "build_fingerprint", lambda: "another")
    assert start(model)[1]
    for isa in available_isas():
        monkeypatch.setenv("SENNIT_ISA", isa)
        assert start(model)[0] == start(model, keep_quantized=False)[0]
    assert len(entries(cache)) == 3


def flip_a_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("quantized-00001.safetensors", flip_a_bit),
        ("quantized-00001.safetensors", os.unlink),
        ("quantized.json", lambda path: os.truncate(path, 50)),
        ("quantized.json", lambda path: path.write_text(path.read_text().replace(" 72\n", " 71\n"))),
    ],
)
def test_a_damaged_entry_is_made_again(file, damage, cache, start):
    expected, _ = start()
    damage(entries(cache)[0] / file)
    assert [start(), start()] == [(expected, True), (expected, False)]


def fail(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("trouble", ["Not a directory", "too little room", "No space left"])
def test_a_cache_that_cant_be_written_costs_only_time(trouble, cache, start, monkeypatch, caplog):
    if trouble == "Not a directory":
        cache.touch()
    elif trouble == "too little room":
        usage = shutil.disk_usage(cache.parent)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    else:
        monkeypatch.setattr(saving, "save_file", fail)
    assert start() == start(keep_quantized=False)
    [message] = caplog.messages
    assert trouble in message and not entries(cache)


def test_of_two_writers_the_first_to_finish_wins(cache, start, monkeypatch, caplog):
    write, results = saving.write_quantized, []

    def overtaken(*arguments):
        monkeypatch.setattr(saving, "write_quantized", write)
        results.append(start()[0])
        return write(*arguments)

    monkeypatch.setattr(saving, "write_quantized", overtaken)
    assert [start()[0]] == results
    assert len(entries(cache)) == len(caplog.messages) == 1


def test_an_entry_may_be_removed_while_it_is_read(cache, start, monkeypatch):
    expected, read = start(), kept.KeptWeights.read
    monkeypatch.setattr(kept.KeptWeights, "read", lambda self: (read(self), shutil.rmtree(cache))[0])
    assert start() == expected


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_is_drawn_on_a_terminal_only_and_is_erased(start, monkeypatch, capsys):
    checkpoint()
    capsys.readouterr()
    start(quantization=None)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    start(quantization=None)
    _, *lines, blank, last = terminal.getvalue().split("\r")
    percents = [int(line[-4:-1]) for line in lines]
    assert percents == sorted(set(percents)) and len(percents) > 5 and percents[-1] == 100
    assert (blank, last) == (" " * len(lines[-1]), "")
