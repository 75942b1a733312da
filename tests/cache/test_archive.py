"""Prefixes that come back from `prefix_cache_dir`, with the same bits, whatever has happened to the folder."""

import errno
import fcntl
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from sennit import LLM, InvalidArgumentError, SamplingParams
from sennit.cache import folder as folders
from sennit.cache import transfers
from sennit.cache.folder import Folder
from sennit.engine import core as cores
from sennit.load import loader
from sennit.machine import available_isas
from tests.support import engine
from tests.support.checkpoints import checkpoint, copy_checkpoint, edit_weights, reference
from tests.support.families import FAMILIES
from tests.support.logprobs import bits, random_tokens
from tests.support.serving import serving

GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=-1)
PROMPT = random_tokens(203)
# Each kind of recurrent layer; windows beside full layers, alone and in chunks; only full attention.
KINDS = ["qwen3_5", "kimi_linear", "granite_hybrid", "gemma3", "mistral", "llama4", "llama"]


@pytest.fixture
def start(open_llm, tmp_path):
    return lambda model="qwen3_5", **options: open_llm(model, prefix_cache_dir=tmp_path / "cache", **options)


@pytest.fixture
def run(start, open_llm):
    """Starts an engine for one prompt, checks the bits against a cold one's, and gives the tokens reused."""

    def run_once(prompt=PROMPT, model="qwen3_5", **options):
        with start(model, **options) as llm:
            [output] = llm.generate([prompt], GREEDY)
            assert llm.stats().num_restored_tokens == output.num_cached_tokens
        options.pop("prefix_cache_disk", None)
        assert_cold(open_llm(model, **options), output)
        return output.num_cached_tokens

    return run_once


def assert_cold(cold, output):
    [expected] = cold.generate([output.prompt_token_ids], GREEDY)
    assert bits(output.outputs[0].logprobs) == bits(expected.outputs[0].logprobs)


def entries(tmp_path):
    return sorted(path for path in tmp_path.glob("cache/*/*.sennit") if len(path.stem) == 64)


def finish_writing(core):
    while any(not saving.is_done for saving in core.archive._savings):
        core.archive.wait(0.01)
        core.archive.collect()


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in KINDS else pytest.mark.slow) for kind in FAMILIES]
)
def test_a_restart_computes_only_the_last_token(run, kind):
    assert [run(model=kind), run(model=kind)] == [0, len(PROMPT) - 1]


@pytest.mark.parametrize("length", [33, 64, 65, 89, 128, 129])
@pytest.mark.parametrize("kind", ["qwen3_5", "llama4"])
def test_at_the_edges_of_pages_and_windows(run, kind, length):
    assert [run(PROMPT[:length], kind, kv_cache_dtype="int8") for _ in range(2)] == [0, length - 1]


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3", "llama"])
def test_a_system_message_serves_other_chats_after_a_restart(start, open_llm, kind):
    system = {"role": "system", "content": "Answer in one line, and name your sources. " * 3}
    for question in ("Why?", "Who won the cup?"):
        with start(kind) as llm:
            [output] = llm.chat([system, {"role": "user", "content": question}], GREEDY)
    assert output.num_cached_tokens > len(system["content"])
    assert_cold(open_llm(kind), output)


def test_a_fork_is_found_across_restarts(run):
    assert [run([*PROMPT[:170], first, *PROMPT[:40]]) for first in range(3)] == [0, 0, 160]


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3", "llama"])
def test_an_evicted_prefix_comes_back_and_is_read_once(start, open_llm, kind):
    llm = start(kind)
    llm.generate([PROMPT], GREEDY)
    engine.on_engine(llm, finish_writing)
    engine.on_engine(llm, engine.assert_nothing_is_held)
    outputs = llm.generate([PROMPT] * 3, GREEDY)
    assert [output.num_cached_tokens for output in outputs] == [len(PROMPT) - 1] * 3
    assert llm.stats().num_restored_tokens == len(PROMPT) - 1
    assert_cold(open_llm(kind), outputs[-1])


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(["qwen3_5", "gemma3", "mistral", "llama"])))
def test_bits_hold_under_churn_in_little_memory(start, open_llm, kind, seed):
    rng = random.Random(seed)
    jobs, cold = engine.random_jobs(rng, 14), open_llm(kind)
    expected = [cold.generate([tokens], params)[0] for tokens, params in jobs]
    budget, num_restored = 3 * engine.budget_for(cold, 200), 0
    for _ in range(3):
        llm = start(kind, cache_memory=budget, max_model_len=200, max_num_batched_tokens=48, max_num_seqs=4)
        requests = [engine.make_request(llm, *job) for job in jobs]

        def drive(core, pending):
            scheduler = core.scheduler
            while pending or core.has_work:
                if pending and rng.random() < 0.3:
                    core.add(pending.pop())
                core.step(rng.randint(1, 48))
                assert core.model.cache.budget.committed_bytes <= budget
                if scheduler.running and rng.random() < 0.05:
                    scheduler.preempt(rng.choice(list(scheduler.running)))
                if core.has_work and rng.random() < 0.01:
                    core.abort(rng.choice([*scheduler.running, *scheduler.waiting]).request)
            engine.assert_nothing_is_held(core)

        pending = rng.sample(requests, len(requests))
        engine.on_engine(llm, lambda core, pending=pending: drive(core, pending))
        for request, solo in zip(requests, expected, strict=True):
            engine.assert_same_start(request.output, solo)
        num_restored += llm.stats().num_restored_tokens
        llm.close()
    assert num_restored


def test_all_that_decides_bits_is_in_the_key(run, start, tmp_path, monkeypatch):
    model = copy_checkpoint(tmp_path / "model", "qwen3_5")
    assert [run(model=model), run(model=model, threads=2, max_num_batched_tokens=50)] == [0, len(PROMPT) - 1]
    for change in ({"dtype": "bfloat16"}, {"quantization": "int8"}, {"kv_cache_dtype": "int8"}):
        assert run(model=model, **change) == 0
    salted = [run({"prompt_token_ids": PROMPT, "cache_salt": salt}, model) for salt in "aba"]
    assert salted == [0, 0, len(PROMPT) - 1]
    for target, name in ((loader, "build_fingerprint"), (cores, "installation_fingerprint")):
        with monkeypatch.context() as patch:
            patch.setattr(target, name, lambda: "another")
            assert run(model=model) == 0
    for isa in available_isas()[:2]:
        with monkeypatch.context() as patch:
            patch.setenv("SENNIT_ISA", isa)
            assert run(PROMPT[::-1], model) == 0
    edit_weights(model, lambda tensors: {name: 1.1 * tensor for name, tensor in tensors.items()})
    assert run(model=model) == 0


def test_new_weights_find_nothing_of_the_old_and_leave_nothing_for_them(run, start):
    run()
    with start() as llm:
        llm.load_weights({name: 1.1 * value for name, value in reference("qwen3_5").state_dict().items()})
        assert [out.num_cached_tokens for out in llm.generate([PROMPT, PROMPT[::-1]], GREEDY)] == [0, 0]
    assert [run(), run(PROMPT[::-1])] == [len(PROMPT) - 1, 0]


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def swap_contents(paths):
    paths = sorted(paths, key=lambda path: path.stat().st_size)
    contents = [path.read_bytes() for path in paths]
    for path, data in zip(paths, contents[1:] + contents[:1], strict=True):
        path.write_bytes(data)


DAMAGE = {
    "a flipped bit": lambda paths: [flip(path, 100) for path in paths],
    "another version": lambda paths: [flip(path, 8) for path in paths],
    "cut short": lambda paths: [os.truncate(path, 40) for path in paths],
    "zeros": lambda paths: [path.write_bytes(bytes(path.stat().st_size)) for path in paths],
    "under other names": swap_contents,
    "pipes": lambda paths: [(path.unlink(), os.mkfifo(path)) for path in paths],
    "removed": lambda paths: shutil.rmtree(paths[0].parents[1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_one_cold_start(run, tmp_path, damage):
    run()
    DAMAGE[damage](entries(tmp_path))
    assert [run(), run()] == [0, len(PROMPT) - 1]


def test_what_precedes_a_damaged_page_is_used(run, tmp_path):
    run(model="llama")
    flip(sorted(entries(tmp_path), key=lambda path: -path.stat().st_mtime_ns)[3], -1)
    assert [run(model="llama"), run(model="llama")] == [96, len(PROMPT) - 1]


def test_a_prompt_beyond_the_limit_keeps_its_start(run, tmp_path):
    run(model="llama")
    limit = 5 * (entries(tmp_path)[0].stat().st_size + 4096)
    for _ in range(2):
        assert run(model="llama", prefix_cache_disk=limit) >= 96 and entries(tmp_path)
        assert sum(path.stat().st_size for path in entries(tmp_path)) <= limit


def test_a_full_disk_is_reported_once_and_keeps_what_it_has(run, tmp_path, monkeypatch, caplog):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(PROMPT[:100])
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(folders.os, "replace", fail)
    assert run() == 99
    [record] = caplog.records
    assert "No space left" in record.message and sorted(tmp_path.rglob("*")) == before


def test_a_file_in_place_of_the_entries_is_left_alone(run, tmp_path, caplog):
    (tmp_path / "cache").mkdir()
    (path := tmp_path / "cache" / f"sennit-prefixes-{os.geteuid()}").write_text("mine")
    assert run() == 0
    assert path.read_text() == "mine" and "Can't use the prefix cache" in caplog.text


KILLED = """
import os, signal, sys
from sennit import LLM, SamplingParams

def replace(*names, **folders):
    if len(os.listdir(folders["src_dir_fd"])) > 4:
        os.truncate(os.open(names[0], os.O_WRONLY, dir_fd=folders["src_dir_fd"]), 100)
        os.kill(os.getpid(), signal.SIGKILL)
    rename(*names, **folders)

rename, os.replace = os.replace, replace if sys.argv[3] == "kill" else os.replace
llm = LLM(sys.argv[1], prefix_cache_dir=sys.argv[2], threads=1)
llm.generate([list(map(int, sys.argv[4:]))], SamplingParams(max_tokens=1))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status", "num_kept"), [("kill", -signal.SIGKILL, 96), ("exit", 0, 202)])
def test_a_process_that_is_killed_in_mid_write_or_never_closes(run, tmp_path, ending, status, num_kept):
    words = [checkpoint("llama"), tmp_path / "cache", ending, *PROMPT]
    assert subprocess.run([sys.executable, "-c", KILLED, *map(str, words)]).returncode == status
    assert len(list(tmp_path.rglob("partial.sennit"))) == (ending == "kill")
    assert [run(model="llama"), run(model="llama")] == [num_kept, len(PROMPT) - 1]
    assert not list(tmp_path.rglob("partial.sennit"))


def test_two_engines_share_entries_and_a_limit(start, open_llm, tmp_path, caplog):
    limit, cold = 600_000, open_llm("qwen3_5")
    pair = [start(prefix_cache_disk=limit, cache_memory=engine.budget_for(cold, 600)) for _ in range(2)]
    pair[0].generate([PROMPT], GREEDY)
    engine.on_engine(pair[0], finish_writing)
    assert pair[1].generate([PROMPT], GREEDY)[0].num_cached_tokens == len(PROMPT) - 1

    def serve(llm):
        with llm:
            return [llm.generate([random_tokens(150, seed % 5)], GREEDY)[0] for seed in range(12)]

    with ThreadPoolExecutor(2) as threads:
        for outputs in threads.map(serve, pair):
            for output in outputs:
                assert_cold(cold, output)
    assert limit / 2 < sum(path.stat().st_size for path in entries(tmp_path)) <= limit
    assert not caplog.records


@pytest.mark.slow
def test_two_running_servers_and_a_restarted_one_share_a_system_message(tmp_path):
    command = [sys.executable, "-m", "sennit", "serve", checkpoint("qwen3_5"), "--threads=1"]
    shared = [*command, "--prefix-cache-dir", tmp_path / "cache", "--prefix-cache-disk=20MB"]

    def ask(url, question):
        messages = [{"role": "system", "content": "Be brief. " * 20}, {"role": "user", "content": question}]
        body = {"messages": messages, "max_tokens": 4, "temperature": 0, "logprobs": True, "top_logprobs": 5}
        reply = httpx.post(f"{url}/chat/completions", json=body, timeout=60).raise_for_status().json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]

    with serving(shared) as second:
        with serving(shared) as first:
            assert ask(first, "Why?")[0] == 0
        beside = ask(second, "Who?")
    with serving(shared) as third, serving(command) as cold:
        for question, (num_cached, choices) in {"Who?": beside, "How?": ask(third, "How?")}.items():
            assert num_cached > 200 and choices == ask(cold, question)[1]


@pytest.mark.parametrize("call", ["has", "read", "write"])
def test_a_disk_that_hangs_holds_up_nobody_else(run, start, open_llm, monkeypatch, call):
    run(PROMPT[:100])
    entered, freed, original = threading.Event(), threading.Event(), getattr(Folder, call)

    def hang(*arguments):
        assert threading.current_thread().name.startswith("sennit-disk")
        entered.set()
        freed.wait()
        return original(*arguments)

    monkeypatch.setattr(Folder, call, hang)
    monkeypatch.setattr(transfers, "_PATIENCE_SECONDS", 60)
    llm = start()
    request = engine.make_request(llm, PROMPT, GREEDY)
    try:
        llm.engine.submit([request])
        assert entered.wait(30)
        assert len(llm.generate([PROMPT[:20]], GREEDY)[0].outputs[0].token_ids) == 4
        assert call == "write" or not request.future.done()
        monkeypatch.setattr(transfers, "_PATIENCE_SECONDS", 0.05)
        assert_cold(open_llm("qwen3_5"), request.future.result(30))
        llm.close()
    finally:
        freed.set()


def test_memory_that_waits_to_be_written_gives_way(run, start, open_llm, tmp_path):
    run(PROMPT[:40])
    cold, prompts = open_llm("qwen3_5"), [random_tokens(200, seed) for seed in range(1, 5)]
    with next(tmp_path.rglob("ledger.sennit")).open() as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)  # as a stopped server would
        llm = start(cache_memory=2 * engine.budget_for(cold, 210))
        for prompt in prompts:
            assert_cold(cold, llm.generate([prompt], GREEDY)[0])
    llm.close()
    assert run(prompts[0]) == 0  # its memory has been used again, and nothing of that was saved in its name


def test_closing_ends_the_threads(start):
    start().close()
    deadline = time.monotonic() + 10  # those of an engine whose disk hung may still be ending
    while any(thread.name.startswith("sennit-disk") for thread in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix_cache_dir": __file__}, "prefix_cache_dir is .*it is a file"),
        ({"prefix_cache_dir": f"{__file__}/inside"}, "prefix_cache_dir is .* can't be made a folder"),
        ({"prefix_cache_dir": ""}, "prefix_cache_dir is ''; expected the path"),
        ({"prefix_cache_dir": True}, "prefix_cache_dir is True; expected the path"),
        ({"prefix_cache_dir": "a", "prefix_cache_disk": "much"}, "prefix_cache_disk is 'much'"),
        ({"prefix_cache_disk": "1GiB"}, "prefix_cache_disk is .* expected prefix_cache_dir"),
        ({"prefix_cache_dir": "a", "device": "cuda"}, "prefix_cache_dir is .* GPU"),
        ({"prefix_cache_dir": "a", "enable_prefix_caching": False}, "without prefix caching"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_opened(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        LLM("no such model", **options)
