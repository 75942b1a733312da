"""Times `sennit generate` from the start of its process to its first token, with the files cached."""

import argparse
import compileall
import re
import select
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from statistics import median

import sennit

# A virtual machine gives freed memory back to its host within this time. Until then it is cheaper to use again.
PAUSE_SECONDS = 3


def first_output(*command: object) -> tuple[float, int]:
    """Seconds until a process prints, and the peak of its anonymous memory until then, in bytes."""
    time.sleep(PAUSE_SECONDS)
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        while not select.select([process.stdout], [], [], 0.01)[0]:
            if match := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, 1024 * int(match[1]))
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        sys.exit(process.returncode)
    return seconds, peak


@cache
def compile_modules() -> None:
    """As pip does, except for an editable install."""
    compileall.compile_dir(Path(sennit.__file__).parent, quiet=1)


def first_token(model: object) -> tuple[float, int]:
    compile_modules()
    flags = ["--max-tokens=1", "--temperature=0"]
    return first_output(sys.executable, "-m", "sennit", "generate", model, "The capital of France is", *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error(f"--repeats is {arguments.repeats}; expected at least 1")
    first_token(arguments.model)  # downloads the model and fills the page cache
    runs = [first_token(arguments.model)[0] for _ in range(arguments.repeats)]
    print(f"First token: {median(runs):.2f} s (median of {len(runs)}; {min(runs):.2f} to {max(runs):.2f})")


if __name__ == "__main__":
    main()
