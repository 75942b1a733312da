"""Sennit beside the fastest setting of llama.cpp and of ik_llama.cpp, all on the same GGUF file."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.checkpoints import SHAPES, prepare_file
from benchmarks.llama_cpp import VERSION, IkSetting, LlamaCpp, Setting, note
from benchmarks.tables import print_table
from benchmarks.timing import SETTLE_SECONDS
from sennit import LLM, machine
from sennit.bench import measure
from sennit.bench.report import options_for
from sennit.bench.workloads import Workload, select_workloads

FILES = [
    "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M",
    "qwen3_5-35b-a3b-4-layers:Q4_K_M",
    "qwen3_5-0.8b:Q4_K_M",
]
# A setting that runs below this share of the fastest peer's speed isn't run again.
CONTENDING_SHARE = 0.85


def peer_settings(peer: LlamaCpp, ik_programs: Path | None) -> dict[str, Setting]:
    settings = {
        "llama.cpp": Setting(peer.programs),
        "No repacking": Setting(peer.programs, ("--repack", "0"), ("--no-repack",)),
    }
    if ik_programs:
        settings["ik"] = IkSetting(ik_programs, ("-muge", "1"), ("-muge",))
        settings["ik, repacked"] = IkSetting(ik_programs, ("-rtr", "1", "-thp", "1"), ("-rtr", "-thp"))
    return settings


def take_turns(runs: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Tokens a second by column. A peer that can't run the file has none."""
    rates: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, timed_run in runs.items():
            time.sleep(SETTLE_SECONDS)
            try:
                rates[name].append(timed_run())
                note(f"{name}: {rates[name][-1]:.1f} tokens/s")
            except SystemExit as failure:
                note(str(failure))
        least = CONTENDING_SHARE * fastest_peer(rates)
        runs = {
            name: run
            for name, run in runs.items()
            if name == "Sennit" or max(rates[name], default=0) >= least
        }
    return rates


def fastest_peer(rates: dict[str, list[float]]) -> float:
    return max(median(values) for name, values in rates.items() if values and name != "Sennit")


def measure_cells(
    gguf: Path, workload: Workload, settings: dict[str, Setting], rounds: int, threads: int
) -> list[str]:
    with LLM(gguf, **options_for(workload, {"threads": threads})) as llm:
        measure.warm_up(llm, workload)
        runs = {"Sennit": lambda: measure.run(llm, workload).tokens_per_second}
        runs |= {
            name: partial(each.tokens_per_second, gguf, workload, threads) for name, each in settings.items()
        }
        rates = take_turns(runs, rounds)
    cells = [
        f"{median(each):,.1f}{'*' * (len(each) < rounds)}" if each else "fails" for each in rates.values()
    ]
    return [*cells, f"{median(rates['Sennit']) / fastest_peer(rates):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="*", default=FILES, help=f"MODEL:TYPE, with a hub id or {', '.join(SHAPES)}"
    )
    parser.add_argument("--workloads", default="prefill,decode,16-streams")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each engine on each workload")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument(
        "--ik-llama", type=Path, metavar="FOLDER", help="with ik_llama.cpp's two bench programs"
    )
    arguments = parser.parse_args()
    peer = LlamaCpp.build("native")
    peer.checked_features(machine.isa())
    settings, rows = peer_settings(peer, arguments.ik_llama), []
    for file in arguments.files:
        label, gguf = prepare_file(file, peer)
        for workload in select_workloads(arguments.workloads):
            labels = [label, workload.name]
            rows.append(labels + measure_cells(gguf, workload, settings, arguments.rounds, arguments.threads))
            note(" | ".join(rows[-1]))
    print(
        f"Tokens a second, medians of {arguments.rounds} runs. llama.cpp: from llama-cpp-python {VERSION}.\n"
    )
    print_table(["File", "Workload", "Sennit", *settings, "Over the fastest"], rows, num_labels=2)
    print(f"\n\\* Fewer runs, since it was under {CONTENDING_SHARE:.0%} of the fastest peer.")


if __name__ == "__main__":
    main()
