"""The tables of `compare --quantization`: Sennit's integer formats beside its bf16 and llama.cpp's formats."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.checkpoints import prepare, prepare_quantized
from benchmarks.llama_cpp import QUANTIZED_FORMATS, LlamaCpp, note
from benchmarks.tables import print_table
from benchmarks.timing import SETTLE_SECONDS
from sennit import LLM
from sennit.bench import measure
from sennit.bench.report import options_for
from sennit.bench.workloads import Workload

COUNTERPARTS = {"int8": "Q8_0", "int4": "Q4_0"}
PEER_FORMATS = ("bf16", *QUANTIZED_FORMATS)
# Where only llama.cpp's fastest format counts, one that runs below this share of it isn't run again.
CONTENDING_SHARE = 0.8

Rates = dict[str, list[float]]  # tokens a second by column; llama.cpp's columns are in PEER_FORMATS


def is_lone_decode(workload: Workload) -> bool:
    """It is bound by bytes, so it is set against the format of the same size, not the fastest."""
    return workload.num_streams == 1 and workload.num_decode_steps > 0


def take_turns(runs: dict[str, Callable[[], float]], rounds: int, workload: Workload) -> Rates:
    rates: Rates = {name: [] for name in runs}
    for _ in range(rounds):
        for name, timed_run in runs.items():
            time.sleep(SETTLE_SECONDS)
            rates[name].append(timed_run())
            note(f"{workload.name}, {name}: {rates[name][-1]:.1f} tokens/s")
        if not is_lone_decode(workload):
            least = CONTENDING_SHARE * max(median(rates[name]) for name in PEER_FORMATS)
            slow = {name for name in PEER_FORMATS if max(rates[name]) < least}
            runs = {name: timed_run for name, timed_run in runs.items() if name not in slow}
    return rates


def measure_workload(
    folders: dict[str, Path], gguf: Path, peer: LlamaCpp, workload: Workload, rounds: int, threads: int
) -> Rates:
    """Sennit's models stay loaded through the rounds, and their threads sleep while llama.cpp runs."""
    runs = {}
    with ExitStack() as stack:
        for name, folder in folders.items():
            options = options_for(workload, {"dtype": "bfloat16", "threads": threads})
            llm = stack.enter_context(LLM(folder, **options))
            measure.warm_up(llm, workload)
            runs[f"Sennit {name}"] = lambda llm=llm: measure.run(llm, workload).tokens_per_second
        counterparts = [theirs for ours, theirs in COUNTERPARTS.items() if ours in folders]
        for name in counterparts if is_lone_decode(workload) else PEER_FORMATS:
            path = gguf if name == "bf16" else peer.quantized(gguf, name)
            runs[name] = partial(peer.tokens_per_second, path, workload, threads)
        return take_turns(runs, rounds, workload)


def ratios(rates: Rates, workload: Workload, quantization: str) -> list[str]:
    typical = {name: median(values) for name, values in rates.items()}
    ours = typical[f"Sennit {quantization}"]
    rival = COUNTERPARTS[quantization] if is_lone_decode(workload) else max(PEER_FORMATS, key=typical.get)
    return [quantization, rival, f"{ours / typical[rival]:.2f}", f"{ours / typical['Sennit bf16']:.2f}"]


def compare_quantized(
    models: list[str],
    quantizations: list[str],
    workloads: list[Workload],
    peer: LlamaCpp,
    rounds: int,
    threads: int,
) -> None:
    columns = [*(f"Sennit {name}" for name in ("bf16", *quantizations)), *PEER_FORMATS]
    rate_rows, ratio_rows = [], []
    for model in models:
        checkpoint, gguf = prepare(model)
        folders = {"bf16": checkpoint} | {name: prepare_quantized(model, name) for name in quantizations}
        for workload in workloads:
            rates = measure_workload(folders, gguf, peer, workload, rounds, threads)
            labels = [model.split("/")[-1], workload.name]
            cells = [
                f"{median(rates[name]):,.1f}{'*' * (len(rates[name]) < rounds)}" if name in rates else ""
                for name in columns
            ]
            rate_rows.append(labels + cells)
            ratio_rows += [labels + ratios(rates, workload, name) for name in quantizations]

    headings = [f"llama.cpp {name}" if name in PEER_FORMATS else name for name in columns]
    print_table(["Model", "Workload", *headings], rate_rows, num_labels=2)
    print(f"\n\\* Fewer runs, since it was under {CONTENDING_SHARE:.0%} of llama.cpp's fastest format.\n")
    headings = ["Model", "Workload", "Format", "llama.cpp's", "Times llama.cpp's", "Times Sennit's bf16"]
    print_table(headings, ratio_rows, num_labels=4)
