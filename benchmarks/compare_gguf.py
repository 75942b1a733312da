"""Sennit beside the fastest setting of llama.cpp and of ik_llama.cpp, all on the same GGUF file."""

import argparse
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.checkpoints import SHAPES, prepare_file, prepare_quantized
from benchmarks.llama_cpp import VERSION, LlamaCpp, Setting, note
from benchmarks.tables import print_table
from benchmarks.turns import CONTENDING_SHARE, add_ik_flag, fastest_peer, peer_settings, take_turns
from sennit import LLM, machine
from sennit.bench import measure
from sennit.bench.report import options_for
from sennit.bench.workloads import Workload, select_workloads

FILES = [
    "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M",
    "qwen3_5-35b-a3b-4-layers:Q4_K_M@prefill,decode,16-streams,prefill-4k,decode-4k",
    "qwen3_5-0.8b:Q4_K_M",
    "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0@prefill,decode,prefill-4k,decode-4k",
    "HuggingFaceTB/SmolLM2-360M-Instruct:bf16",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct:IQ4_XS@prefill,decode",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct:int4@prefill",
]
# Sennit's own formats, and the types of about their size, of which the peers take the faster.
COUNTERPARTS = {"int4": ("Q4_0", "Q4_K_M"), "int8": ("Q8_0",)}


def prepare_both(file: str, peer: LlamaCpp) -> tuple[str, Path, list[Path]]:
    """A label for MODEL:TYPE, what Sennit loads, and the peers' files."""
    model, _, kind = file.partition(":")
    if kind not in COUNTERPARTS:
        label, gguf = prepare_file(file, peer)
        return label, gguf, [gguf]
    theirs = [prepare_file(f"{model}:{name}", peer)[1] for name in COUNTERPARTS[kind]]
    label = f"{model.split('/')[-1]}, {kind} against {' and '.join(COUNTERPARTS[kind])}"
    return label, prepare_quantized(model, kind), theirs


def measure_cells(
    ours: Path,
    theirs: list[Path],
    workload: Workload,
    settings: dict[str, Setting],
    rounds: int,
    threads: int,
) -> list[str]:
    with LLM(ours, **options_for(workload, {"threads": threads})) as llm:
        measure.warm_up(llm, workload)
        runs = {"Sennit": lambda: measure.run(llm, workload).tokens_per_second}
        runs |= {
            f"{name} on {gguf.name}": partial(each.tokens_per_second, gguf, workload, threads)
            for name, each in settings.items()
            for gguf in theirs
        }
        rates = take_turns(runs, rounds)
    columns = [
        max((rates[f"{name} on {gguf.name}"] for gguf in theirs), key=lambda each: median(each or [0]))
        for name in settings
    ]
    cells = [
        f"{median(each):,.1f}{'*' * (len(each) < rounds)}" if each else "fails"
        for each in (rates["Sennit"], *columns)
    ]
    fastest = max(columns, key=lambda each: median(each or [0]))
    ratios = [mine / other for mine, other in zip(rates["Sennit"], fastest, strict=False)]
    return [
        *cells,
        f"{median(rates['Sennit']) / fastest_peer(rates):.2f}",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        default=FILES,
        help=f"MODEL:TYPE or MODEL:TYPE@WORKLOADS, with a hub id or {', '.join(SHAPES)}",
    )
    parser.add_argument("--workloads", default="prefill,decode,16-streams")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each engine on each workload")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    add_ik_flag(parser)
    arguments = parser.parse_args()
    peer = LlamaCpp.build("native")
    peer.checked_features(machine.isa())
    settings, rows = peer_settings(peer, arguments.ik_llama), []
    for file in arguments.files:
        file, _, workloads = file.partition("@")
        label, ours, theirs = prepare_both(file, peer)
        for workload in select_workloads(workloads or arguments.workloads):
            labels = [label, workload.name]
            rows.append(
                labels + measure_cells(ours, theirs, workload, settings, arguments.rounds, arguments.threads)
            )
            note(" | ".join(rows[-1]))
    print(
        f"Tokens a second, medians of {arguments.rounds} runs. llama.cpp: from llama-cpp-python {VERSION}.\n"
    )
    print_table(["File", "Workload", "Sennit", *settings, "Over the fastest", "By round"], rows, num_labels=2)
    print(f"\n\\* Fewer runs, since it was under {CONTENDING_SHARE:.0%} of the fastest peer.")


if __name__ == "__main__":
    main()
