"""Sennit beside the fastest setting of llama.cpp on the same bf16 weights, and both against the machine's limits."""

import argparse
import json
import os
import sys
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.checkpoints import SHAPES, prepare
from benchmarks.llama_cpp import VERSION, LlamaCpp, Setting, run
from benchmarks.tables import print_table
from benchmarks.turns import add_ik_flag, fastest_peer, peer_settings, take_turns
from sennit import machine
from sennit.bench.report import cpu_name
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


def summarize(results: list[dict[str, float]], theirs: float, flops: float) -> list[str]:
    """The cells of one row. Shares are of the limit that allows fewer tokens a second."""

    def typical(key: str) -> float:
        return median(result[key] for result in results)

    ours = typical("tokens_per_second")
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
    parser.add_argument("--workloads", default=ALL_WORKLOADS)
    add_ik_flag(parser)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each engine on each workload")
    parser.add_argument("--threads", type=int, help="for both engines; by default Sennit's choice")
    parser.add_argument("--avx2", action="store_true", help="limit both engines to AVX2")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}; expected at least 1")
    return arguments


def measure_both(
    model: str, workload: Workload, settings: dict[str, Setting], rounds: int, threads: int
) -> tuple[list[dict[str, float]], float]:
    """Sennit's results, and the fastest peer's tokens a second."""
    checkpoint, gguf = prepare(model)
    results = []

    def ours() -> float:
        results.append(run_sennit(checkpoint, workload, threads))
        return results[-1]["tokens_per_second"]

    theirs = {
        name: partial(each.tokens_per_second, gguf, workload, threads) for name, each in settings.items()
    }
    return results, fastest_peer(take_turns({"Sennit": ours, **theirs}, rounds))


def compare_bf16(
    models: list[str], workloads: list[Workload], settings: dict[str, Setting], rounds: int, threads: int
) -> None:
    runs = [
        ([model.split("/")[-1], workload.name], *measure_both(model, workload, settings, rounds, threads))
        for model in models
        for workload in workloads
    ]
    # One probe can read half the peak, while the host has both threads on one core.
    flops = max(result["peak_flops"] for _, results, _ in runs for result in results)
    rows = [[*labels, *summarize(results, theirs, flops)] for labels, results, theirs in runs]
    print_table(HEADINGS, rows, num_labels=2)


def main() -> None:
    arguments = parse_arguments()
    workloads = select_workloads(arguments.workloads)
    if arguments.avx2:
        os.environ["SENNIT_ISA"] = "avx2"
    threads = arguments.threads or machine.default_threads()
    peer = LlamaCpp.build("avx2" if arguments.avx2 else "native")
    features = peer.checked_features(machine.isa())

    settings = peer_settings(peer, arguments.ik_llama)
    print(
        f"Tokens a second in bf16, medians of {arguments.rounds} runs.\n"
        f"Hardware: {threads} threads of {cpu_name()}. Sennit uses {machine.isa()}.\n"
        f"llama.cpp: from llama-cpp-python {VERSION}, with flash attention and {', '.join(features)}.\n"
        f"Its column is the fastest of: {'; '.join(settings)}.\n"
    )
    compare_bf16(arguments.models, workloads, settings, arguments.rounds, threads)


if __name__ == "__main__":
    try:
        main()
    except SennitError as error:
        sys.exit(f"error: {error}")
