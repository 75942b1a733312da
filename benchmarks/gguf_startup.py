"""Times a new process to its first token from a GGUF file in the page cache, beside llama.cpp."""

import argparse
from statistics import median

from benchmarks.checkpoints import prepare_file
from benchmarks.compare_gguf import FILES
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.startup import first_output, first_token
from benchmarks.tables import print_table
from sennit import machine

Q4_K_M_FILES = [file.partition("@")[0] for file in FILES if ":Q4_K_M" in file]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=Q4_K_M_FILES, help="MODEL:TYPE")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    peer, rows = LlamaCpp.build("native"), []
    flags = ["-t", machine.default_threads(), "-p", 5, "-n", 0, "-r", 1, "--no-warmup", "-o", "jsonl"]
    for file in arguments.files:
        label, gguf = prepare_file(file, peer)
        first_token(gguf)  # fills the page cache
        command = [peer.programs / "llama-bench", "-m", gguf, *flags]
        runs = [
            (*first_token(gguf), first_output(*command)[0], first_output(*command, "--repack", 0)[0])
            for _ in range(arguments.rounds)
        ]
        ours, peaks, *theirs = zip(*runs, strict=True)
        sizes = [f"{size / 1e6:,.0f}" for size in (gguf.stat().st_size, max(peaks))]
        rows.append([label, *(f"{median(times):.2f}" for times in (ours, *theirs)), *sizes])
    print(f"Medians of {arguments.rounds} runs. The peak is of anonymous memory, sampled every 10 ms.\n")
    print_table(
        ["File", "Sennit, s", "llama.cpp, s", "No repacking, s", "File, MB", "Sennit's peak, MB"],
        rows,
        num_labels=1,
    )


if __name__ == "__main__":
    main()
