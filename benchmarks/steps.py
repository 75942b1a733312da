"""What a decode step costs: with a few rows, on crowded cores, and on the host."""

import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks.checkpoints import prepare_file
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.stepping import load, step_after
from benchmarks.tables import print_table
from benchmarks.timing import median_milliseconds, parse_arguments
from sennit import LLM
from sennit.bench import measure
from sennit.bench.report import options_for
from sennit.bench.workloads import WORKLOADS, Workload

LARGE, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = (1, 2, 3, 4, 6, 8, 16)
CONTEXT = 64
SEQUENCES = 256


def print_rows(threads: int, rounds: int, repeats: int) -> None:
    lines = []
    for kind in ("bf16", "Q4_K_M"):
        label, gguf = prepare_file(f"{LARGE}:{kind}", LlamaCpp.build("native"))
        model = load(gguf, threads=threads)
        calls = [partial(model.executors["main"].run, step_after(model, CONTEXT, rows)) for rows in ROWS]
        times = median_milliseconds(calls, rounds, repeats)
        lines.append([label, *(f"{each:.0f}" for each in times), f"{times[ROWS.index(4)] / times[0]:.2f}"])
    print_table(["Milliseconds for rows", *map(str, ROWS), "4 over 1"], lines, num_labels=1)


def decode_rates(counts: tuple[int, ...], rounds: int) -> list[str]:
    workload = WORKLOADS["decode"]
    with ExitStack() as stack:
        llms = [stack.enter_context(LLM(SMALL, **options_for(workload, {"threads": n}))) for n in counts]
        rates = [[measure.run(llm, workload).tokens_per_second for llm in llms] for _ in range(1 + rounds)]
    return [f"{median(column):.1f}" for column in zip(*rates[1:], strict=True)]


def print_crowded(threads: int, rounds: int) -> None:
    counts = (1, threads, 4 * threads)
    lines = [["Alone", *decode_rates(counts, rounds)]]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            lines.append(["Beside a busy process", *decode_rates(counts, rounds)])
        finally:
            busy.kill()
    print_table(["SmolLM2-135M, tokens a second with threads", *map(str, counts)], lines, num_labels=1)


def host_milliseconds(threads: int, rounds: int) -> float:
    """From the difference of two runs, which leaves out admitting the requests and ending them."""
    short, long = (Workload("many", 4, steps, SEQUENCES) for steps in (1, 33))

    def host_seconds(workload: Workload) -> float:
        before = llm.stats()
        measure.run(llm, workload)
        after = llm.stats()
        return (after.step_seconds - after.native_seconds) - (before.step_seconds - before.native_seconds)

    with LLM(SMALL, **options_for(long, {"threads": threads, "quantization": "int4"})) as llm:
        host_seconds(short)
        seconds = median(host_seconds(long) - host_seconds(short) for _ in range(rounds))
    return 1000 * seconds / (long.num_decode_steps - short.num_decode_steps)


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=3, repeats=3)
    print_rows(arguments.threads, arguments.rounds, arguments.repeats)
    print()
    print_crowded(arguments.threads, arguments.rounds)
    milliseconds = host_milliseconds(arguments.threads, arguments.rounds)
    print(f"\nWith {SEQUENCES} sequences of SmolLM2-135M, the host takes {milliseconds:.2f} ms a step.")


if __name__ == "__main__":
    main()
