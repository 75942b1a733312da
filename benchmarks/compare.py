"""Runs Sennit and llama.cpp in turn on the same weights, and prints Markdown tables."""

import argparse
import json
import os
import sys
from pathlib import Path
from statistics import median

from benchmarks.checkpoints import SHAPES, prepare
from benchmarks.compare_quantized import COUNTERPARTS, compare_quantized
from benchmarks.llama_cpp import VERSION, LlamaCpp, note, run
from benchmarks.tables import print_table
from sennit import machine
from sennit.bench.report import cpu_name
from sennit.bench.workloads import ALL_WORKLOADS, Workload, select_workloads
from sennit.errors import SennitError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUANTIZED_WORKLOADS = "prefill,decode,16-streams"
HEADINGS = ["Model", "Workload", "Sennit", "llama.cpp", "Ratio", "Sennit's share", "llama.cpp's", "Limit"]


def run_sennit(checkpoint: Path, workload: Workload, threads: int) -> dict[str, float]:
    """One timed run in a new process, as for llama.cpp. It measures the machine's limits as it ends."""
    flags = ["--dtype", "bfloat16", "--threads", threads, "--workloads", workload.name, "--repeats", 1]
    report = json.loads(run(sys.executable, "-m", "sennit", "bench", checkpoint, *flags, "--json"))
    if workload.name in report["skipped"]:
        raise SystemExit(f"{workload.name} {report['skipped'][workload.name]}; leave it out with --workloads")
    return report["results"][workload.name]


def summarize(results: list[dict[str, float]], peer_rates: list[float], flops: float) -> list[str]:
    """The cells of one row. Shares are of the limit that allows fewer tokens a second."""

    def typical(key: str) -> float:
        return median(result[key] for result in results)

    ours, theirs = typical("tokens_per_second"), median(peer_rates)
    bandwidth = typical("read_bandwidth")
    best_rate, limit = min(
        (bandwidth / typical("bytes_per_token"), f"{bandwidth / 1e9:.1f} GB/s"),
        (flops / typical("flops_per_token"), f"{flops / 1e9:,.0f} GFLOP/s"),
    )
    shares = [f"{rate / best_rate:.0%}" for rate in (ours, theirs)]
    return [f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.2f}", *shares, limit]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL], help=f"hub ids, or {', '.join(SHAPES)}")
    parser.add_argument("--workloads", help=f"default: {ALL_WORKLOADS}; quantised: {QUANTIZED_WORKLOADS}")
    parser.add_argument("--quantization", help="int8, int4 or int8,int4; by default both engines run bf16")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each engine on each workload")
    parser.add_argument("--threads", type=int, help="for both engines; by default Sennit's choice")
    parser.add_argument("--avx2", action="store_true", help="limit both engines to AVX2")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}; expected at least 1")
    arguments.quantization = arguments.quantization.split(",") if arguments.quantization else []
    if unknown := set(arguments.quantization).difference(COUNTERPARTS):
        parser.error(f"--quantization has {unknown.pop()!r}; expected int8, int4 or int8,int4")
    return arguments


def compare_bf16(
    models: list[str], workloads: list[Workload], peer: LlamaCpp, rounds: int, threads: int
) -> None:
    runs = []
    for model in models:
        checkpoint, gguf = prepare(model)
        for workload in workloads:
            results, peer_rates = [], []
            for _ in range(rounds):
                results.append(run_sennit(checkpoint, workload, threads))
                peer_rates.append(peer.tokens_per_second(gguf, workload, threads))
                ours, theirs = results[-1]["tokens_per_second"], peer_rates[-1]
                note(f"{model}, {workload.name}: Sennit {ours:.1f}, llama.cpp {theirs:.1f} tokens/s")
            runs.append(([model.split("/")[-1], workload.name], results, peer_rates))
    # One probe can read half the peak, while the host has both threads on one core.
    flops = max(result["peak_flops"] for _, results, _ in runs for result in results)
    rows = [[*labels, *summarize(results, peer_rates, flops)] for labels, results, peer_rates in runs]
    print_table(HEADINGS, rows, num_labels=2)


def main() -> None:
    arguments = parse_arguments()
    models, quantizations, rounds = arguments.models, arguments.quantization, arguments.rounds
    workloads = select_workloads(
        arguments.workloads or (QUANTIZED_WORKLOADS if quantizations else ALL_WORKLOADS)
    )
    if arguments.avx2:
        os.environ["SENNIT_ISA"] = "avx2"
    threads = arguments.threads or machine.default_threads()
    peer = LlamaCpp.build("avx2" if arguments.avx2 else "native")
    features = peer.checked_features(machine.isa())

    print(
        f"Tokens a second{'' if quantizations else ' in bf16'}, medians of {rounds} runs.\n"
        f"Hardware: {threads} threads of {cpu_name()}. Sennit uses {machine.isa()}.\n"
        f"llama.cpp: from llama-cpp-python {VERSION}, with flash attention and {', '.join(features)}.\n"
    )
    if quantizations:
        compare_quantized(models, quantizations, workloads, peer, rounds, threads)
    else:
        compare_bf16(models, workloads, peer, rounds, threads)


if __name__ == "__main__":
    try:
        main()
    except SennitError as error:
        sys.exit(f"error: {error}")
