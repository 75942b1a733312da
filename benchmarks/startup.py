"""Times `sennit generate` from the start of its process to its first token, with the files cached."""

import argparse
import subprocess
import sys
import time
from statistics import median


def seconds_to_first_token(model: str) -> float:
    command = [sys.executable, "-m", "sennit", "generate", model, "The capital of France is"]
    start = time.perf_counter()
    with subprocess.Popen([*command, "--max-tokens=1", "--temperature=0"], stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        sys.exit(process.returncode)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error(f"--repeats is {arguments.repeats}; expected at least 1")
    seconds_to_first_token(arguments.model)  # downloads the model and fills the page cache
    runs = [seconds_to_first_token(arguments.model) for _ in range(arguments.repeats)]
    print(f"First token: {median(runs):.2f} s (median of {len(runs)}; {min(runs):.2f} to {max(runs):.2f})")


if __name__ == "__main__":
    main()
