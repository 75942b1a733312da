"""Runs Sennit and llama.cpp in turn on the same bf16 weights, and prints a Markdown table."""

import argparse
import json
import os
import sys
from pathlib import Path
from statistics import median

from benchmarks.checkpoints import SHAPES, prepare
from benchmarks.llama_cpp import VERSION, LlamaCpp, note, run
from sennit.bench.workloads import ALL_WORKLOADS, Workload, select_workloads
from sennit.errors import SennitError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
HEADINGS = ["Model", "Workload", "Sennit", "llama.cpp", "Ratio", "Sennit's share", "llama.cpp's", "Limit"]


def run_sennit(checkpoint: Path, workload: Workload, threads: int) -> dict[str, float]:
    """One timed run in a new process, as for llama.cpp. It measures the machine's limits as it ends."""
    flags = ["--dtype", "bfloat16", "--threads", threads, "--workloads", workload.name, "--repeats", 1]
    report = json.loads(run(sys.executable, "-m", "sennit", "bench", checkpoint, *flags, "--json"))
    if workload.name in report["skipped"]:
        raise SystemExit(f"{workload.name} {report['skipped'][workload.name]}; leave it out with --workloads")
    return report["results"][workload.name]


def summarize(results: list[dict[str, float]], peer_rates: list[float]) -> list[str]:
    """The cells of one row. Shares are of the limit that allows fewer tokens a second."""

    def typical(key: str) -> float:
        return median(result[key] for result in results)

    ours, theirs = typical("tokens_per_second"), median(peer_rates)
    bandwidth, flops = typical("read_bandwidth"), typical("peak_flops")
    best_rate, limit = min(
        (bandwidth / typical("bytes_per_token"), f"{bandwidth / 1e9:.1f} GB/s"),
        (flops / typical("flops_per_token"), f"{flops / 1e9:,.0f} GFLOP/s"),
    )
    shares = [f"{rate / best_rate:.0%}" for rate in (ours, theirs)]
    return [f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.2f}", *shares, limit]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL], help=f"hub ids, or {', '.join(SHAPES)}")
    parser.add_argument("--workloads", default=ALL_WORKLOADS, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each engine on each workload")
    parser.add_argument("--threads", type=int, help="for both engines; by default Sennit's choice")
    parser.add_argument("--avx2", action="store_true", help="limit both engines to AVX2")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}; expected at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    workloads = select_workloads(arguments.workloads)
    if arguments.avx2:
        os.environ["SENNIT_ISA"] = "avx2"
    # SENNIT_ISA is read when the native module is imported.
    from sennit import machine
    from sennit.bench.report import cpu_name

    threads = arguments.threads or machine.default_threads()
    peer = LlamaCpp.build("avx2" if arguments.avx2 else "native")
    features = peer.checked_features(machine.isa())

    rows = []
    for model in arguments.models:
        checkpoint, gguf = prepare(model)
        for workload in workloads:
            results, peer_rates = [], []
            for _ in range(arguments.rounds):
                results.append(run_sennit(checkpoint, workload, threads))
                peer_rates.append(peer.tokens_per_second(gguf, workload, threads))
                ours, theirs = results[-1]["tokens_per_second"], peer_rates[-1]
                note(f"{model}, {workload.name}: Sennit {ours:.1f}, llama.cpp {theirs:.1f} tokens/s")
            rows.append([model.split("/")[-1], workload.name, *summarize(results, peer_rates)])

    print(
        f"Tokens a second in bf16, medians of {arguments.rounds} runs.\n"
        f"Hardware: {threads} threads of {cpu_name()}. Sennit uses {machine.isa()}.\n"
        f"llama.cpp: from llama-cpp-python {VERSION}, with flash attention and {', '.join(features)}.\n"
    )
    for cells in (HEADINGS, ["---"] * 2 + ["---:"] * (len(HEADINGS) - 2), *rows):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    try:
        main()
    except SennitError as error:
        sys.exit(f"error: {error}")
