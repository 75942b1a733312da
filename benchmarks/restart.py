"""Times a long prompt's first token in a new process: cold, and from what another left in `prefix_cache_dir`."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.checkpoints import SHAPES, prepare_folder
from benchmarks.llama_cpp import CACHE, note
from benchmarks.tables import print_table
from sennit import LLM, SamplingParams, machine

MODELS = ["qwen3_5-0.8b", "gemma-3-270m", "HuggingFaceTB/SmolLM2-360M-Instruct"]
HEADINGS = [
    "Model",
    "Loading, s",
    "Cold, s",
    "Cold and saving, s",
    "Restarted, s",
    "Times sooner",
    "On disk, MB",
]


@dataclass(frozen=True)
class Run:
    load_seconds: float
    seconds: float  # from the request to its first token
    num_restored: int
    logprobs: list[dict[int, float]]  # of every token, at each position of a short reply


def run_here(model: Path, num_tokens: int, options: dict[str, object]) -> Run:
    started = time.perf_counter()
    with LLM(model, **options) as llm:
        load_seconds = time.perf_counter() - started
        prompt = np.random.default_rng(0).integers(llm.vocab_size, size=num_tokens).tolist()
        started = time.perf_counter()
        llm.generate([prompt], SamplingParams(max_tokens=1, temperature=0))
        seconds = time.perf_counter() - started
        num_restored = llm.stats().num_restored_tokens
        # This goes on from the state that the timed request computed or read.
        params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=-1)
        rows = llm.generate([prompt], params)[0].outputs[0].logprobs
        logprobs = [{token: entry.logprob for token, entry in row.items()} for row in rows]
    return Run(load_seconds, seconds, num_restored, logprobs)


def run(model: Path, num_tokens: int, **options: object) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(run_here, model, num_tokens, options).result()


def drop_from_memory(paths: list[Path]) -> None:
    """So that they are read from the disk, as after a reboot."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(name: str, num_tokens: int, rounds: int, threads: int) -> list[str]:
    model = Path(name) if os.path.isdir(name) else prepare_folder(name)
    cold, saving, restarted = [], [], []
    for index in range(rounds):
        note(f"{name}, round {index + 1} of {rounds}")
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:  # the system's own may be in memory
            cold.append(run(model, num_tokens, threads=threads))
            saving.append(run(model, num_tokens, threads=threads, prefix_cache_dir=folder))
            entries = list(Path(folder).glob("*/*"))
            num_bytes = sum(path.stat().st_size for path in entries)
            drop_from_memory(entries)
            restarted.append(run(model, num_tokens, threads=threads, prefix_cache_dir=folder))
        if restarted[-1].num_restored != num_tokens - 1:
            sys.exit(f"error: {name} restored {restarted[-1].num_restored} tokens; expected {num_tokens - 1}")
        if not cold[-1].logprobs == saving[-1].logprobs == restarted[-1].logprobs:
            sys.exit(f"error: {name} gives other logprobs with prefix_cache_dir")
    seconds = [median(each.seconds for each in runs) for runs in (cold, saving, restarted)]
    return [
        name.rstrip("/").split("/")[-1],
        f"{median(each.load_seconds for each in restarted):.2f}",
        *(f"{value:.2f}" for value in seconds),
        f"{seconds[0] / seconds[-1]:.0f}",
        f"{num_bytes / 1e6:,.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"hub ids, folders or {', '.join(SHAPES)}")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads) < 1 or arguments.tokens < 64:
        parser.error("--rounds and --threads must be at least 1, and --tokens at least 64")
    CACHE.mkdir(parents=True, exist_ok=True)
    rows = [measure(name, arguments.tokens, arguments.rounds, arguments.threads) for name in arguments.models]
    print(f"A prompt of {arguments.tokens:,} tokens, medians of {arguments.rounds} runs.\n")
    print_table(HEADINGS, rows, num_labels=1)


if __name__ == "__main__":
    main()
