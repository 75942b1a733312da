"""Size and mean KL of each engine's quantised formats, against its own bf16 on the same tokens.

prose.txt is the start of Natsume Soseki's Botchan in Yasotaro Morri's translation (1919), which is in the
public domain in the United States. It is from Project Gutenberg's eBook 8868, with the lines joined.
"""

import argparse
import re
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.checkpoints import prepare
from benchmarks.llama_cpp import QUANTIZED_FORMATS, VERSION, LlamaCpp, note, run
from benchmarks.tables import print_table
from sennit import LLM, SennitError, machine
from sennit.quantize import Agreement, measure_agreement, save_quantized

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK_TOKENS = 512
# llama-perplexity scores the predictions that the second half of a chunk makes.
FIRST_SCORED = CHUNK_TOKENS // 2 + 1

Rows = dict[str, tuple[int, Agreement]]  # by format: its bytes, the tokenizer's included, and its quality


def measure_peer(gguf: Path, text: Path, chunks: int, threads: int, scratch: Path) -> tuple[Rows, list]:
    """Also returns the chunks of tokens that it read."""
    peer, base = LlamaCpp.build("native"), scratch / "logits"
    flags = ["-t", threads, "-fa", "on", "-c", CHUNK_TOKENS, "--kl-divergence-base", base]
    note("llama.cpp bf16")
    run(peer.programs / "llama-perplexity", "-m", gguf, "-f", text, "--chunks", chunks, *flags)
    # After an 8-byte mark come the chunk length, the vocabulary size, the chunk count and the tokens.
    length, _, count = np.fromfile(base, np.int32, 3, offset=8)
    prompts = np.fromfile(base, np.int32, count * length, offset=20).reshape(count, length).tolist()

    rows = {}
    for name in QUANTIZED_FORMATS:
        note(f"llama.cpp {name}")
        path = peer.quantized(gguf, name)
        output = run(peer.programs / "llama-perplexity", "-m", path, "--kl-divergence", *flags)
        kl, same = (float(re.search(rf"{key}: +(\S+)", output)[1]) for key in ("Mean +KLD", "Same top p"))
        agreement = Agreement(kl, same / 100, len(prompts) * (CHUNK_TOKENS - FIRST_SCORED))
        rows[f"llama.cpp {name}"] = path.stat().st_size, agreement
    return rows, prompts


def measure_sennit(checkpoint: Path, prompts: list, threads: int, scratch: Path) -> Rows:
    note("Sennit")
    forms = {}
    for name in ("int8", "int4"):
        save_quantized(checkpoint, scratch / name, name, threads=threads)
        forms[f"Sennit {name}"] = scratch / name, {}
    forms["Sennit bf16 with int8 KV"] = checkpoint, {"kv_cache_dtype": "int8"}
    shared = {"dtype": "bfloat16", "threads": threads, "enable_prefix_caching": False}
    with ExitStack() as stack:
        reference, *others = (
            stack.enter_context(LLM(folder, **shared, **options))
            for folder, options in [(checkpoint, {}), *forms.values()]
        )
        agreements = measure_agreement(reference, others, prompts, first=FIRST_SCORED)
    sizes = [sum(path.stat().st_size for path in folder.iterdir()) for folder, _ in forms.values()]
    return dict(zip(forms, zip(sizes, agreements, strict=True), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a hub id; default: %(default)s")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("prose.txt"))
    parser.add_argument("--chunks", type=int, default=8, help=f"the most chunks of {CHUNK_TOKENS} tokens")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    arguments = parser.parse_args()
    if min(arguments.chunks, arguments.threads) < 1:
        parser.error("--chunks and --threads must be at least 1")

    checkpoint, gguf = prepare(arguments.model)
    with tempfile.TemporaryDirectory() as scratch:
        rows, prompts = measure_peer(gguf, arguments.text, arguments.chunks, arguments.threads, Path(scratch))
        rows |= measure_sennit(checkpoint, prompts, arguments.threads, Path(scratch))

    [num_tokens] = {agreement.num_tokens for _, agreement in rows.values()}
    print(
        f"{arguments.model} on {num_tokens:,} scored tokens, each engine against its own bf16.\n"
        f"Sennit uses {machine.isa()}. llama.cpp is from llama-cpp-python {VERSION}.\n"
    )
    cells = [
        [name, f"{size / 1e6:.1f}", f"{result.mean_kl:.4f}", f"{result.top_token_agreement:.1%}"]
        for name, (size, result) in rows.items()
    ]
    print_table(["Format", "MB", "Mean KL", "Same top token"], cells, num_labels=1)
    print()
    for ours, theirs in (("Sennit int8", "llama.cpp Q8_0"), ("Sennit int4", "llama.cpp Q4_0")):
        (size, result), (peer_size, peer_result) = rows[ours], rows[theirs]
        ratio = result.mean_kl / peer_result.mean_kl
        print(f"{ours} has {ratio:.2f} times the KL of {theirs}, in {size / peer_size:.2f} times the bytes.")


if __name__ == "__main__":
    try:
        main()
    except SennitError as error:
        sys.exit(f"error: {error}")
