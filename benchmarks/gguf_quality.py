"""Mean KL of Sennit and of llama.cpp on the same GGUF files, from one bf16 reference on the same tokens."""

import argparse
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.checkpoints import prepare
from benchmarks.llama_cpp import CACHE, VERSION, LlamaCpp, note, run
from benchmarks.quality import CHUNK_TOKENS, FIRST_SCORED
from benchmarks.tables import print_table
from sennit import LLM, SamplingParams, SennitError, machine

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TYPES = ("Q4_K_M", "IQ4_XS", "Q6_K", "Q8_0")
MAX_RATIO = 1.05
MIN_LOGPROB = -16  # llama-perplexity leaves tokens that the reference finds less likely out of the sum


@dataclass(frozen=True)
class Reference:
    """What llama-perplexity writes to its `--kl-divergence-base` file."""

    prompts: NDArray[np.int32]  # [chunk, token]
    rows: NDArray[np.uint16]  # [chunk, scored token, a float32 scale and minimum, then a code for each id]
    vocab_size: int

    @classmethod
    def read(cls, path: Path) -> "Reference":
        # After an 8-byte mark come the chunk length, the vocabulary size, the chunk count and the tokens.
        length, vocab_size, count = map(int, np.fromfile(path, np.int32, 3, offset=8))
        prompts = np.fromfile(path, np.int32, count * length, offset=20).reshape(count, length)
        rows = np.memmap(path, np.uint16, "r", offset=20 + prompts.nbytes)
        return cls(prompts, rows.reshape(count, length - FIRST_SCORED, -1), vocab_size)

    def kl(self, row: NDArray[np.uint16], logprobs: NDArray[np.float32]) -> float:
        """KL(reference || logprobs) for one token, summed as llama-perplexity sums it."""
        scale, minimum = row[:4].view(np.float32)
        expected = scale * row[4 : 4 + self.vocab_size] + minimum
        terms = np.exp(expected) * (expected - logprobs)
        return float(terms[expected > MIN_LOGPROB].sum(dtype=np.float64))


def sennit_mean_kl(gguf: Path, reference: Reference, threads: int) -> float:
    divergences = []
    with LLM(gguf, threads=threads, enable_prefix_caching=False) as llm:
        # llama-perplexity runs each chunk with the start token, if any, in place of the first in its file.
        start = llm.get_tokenizer().encode("")
        for prompt, rows in zip(reference.prompts, reference.rows, strict=True):
            tokens = start + prompt[len(start) :].tolist()
            [output] = llm.generate([tokens], SamplingParams(max_tokens=0, prompt_logprobs=-1))
            for row, scored in zip(rows, (output.prompt_logprobs or [])[FIRST_SCORED:], strict=True):
                assert scored is not None
                divergences.append(reference.kl(row, scored.top_logprobs))
    return float(np.mean(divergences))


def peer_mean_kl(peer: LlamaCpp, gguf: Path, flags: list[object]) -> float:
    output = run(peer.programs / "llama-perplexity", "-m", gguf, "--kl-divergence", *flags)
    if not (match := re.search(r"Mean +KLD: +(\S+)", output)):
        raise SystemExit(f"llama-perplexity printed no mean KL:\n{output[-2000:]}")
    return float(match[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a hub id; default: %(default)s")
    parser.add_argument("--types", default=",".join(TYPES), help="llama-quantize's; default: %(default)s")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("prose.txt"))
    parser.add_argument("--chunks", type=int, default=8, help=f"the most chunks of {CHUNK_TOKENS} tokens")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    arguments = parser.parse_args()
    if min(arguments.chunks, arguments.threads) < 1:
        parser.error("--chunks and --threads must be at least 1")

    peer = LlamaCpp.build("native")
    bf16 = CACHE / "gguf" / f"{arguments.model.replace('/', '--')}-bf16.gguf"
    if not bf16.is_file():
        _, bf16 = prepare(arguments.model)
    cells, above_limit = [], []
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch) / "logits"
        flags = ["-t", arguments.threads, "-fa", "on", "-c", CHUNK_TOKENS, "--kl-divergence-base", base]
        note("llama.cpp bf16")
        text = ["-f", arguments.text, "--chunks", arguments.chunks]
        run(peer.programs / "llama-perplexity", "-m", bf16, *text, *flags)
        reference = Reference.read(base)
        for name in arguments.types.split(","):
            gguf = peer.quantized(bf16, name)
            theirs = peer_mean_kl(peer, gguf, flags)
            ours = sennit_mean_kl(gguf, reference, arguments.threads)
            note(f"{name}: llama.cpp {theirs:.6f}, Sennit {ours:.6f}")
            cells.append([name, f"{theirs:.5f}", f"{ours:.5f}", f"{ours / theirs:.2f}"])
            if not ours <= MAX_RATIO * theirs:
                above_limit.append(name)

    num_chunks, num_scored, _ = reference.rows.shape
    print(
        f"Mean KL from llama.cpp's bf16 for {arguments.model}, on {num_chunks * num_scored:,} scored tokens.\n"
        f"Sennit uses {machine.isa()}. llama.cpp is from llama-cpp-python {VERSION}.\n"
    )
    print_table(["Type", "llama.cpp", "Sennit", "Ratio"], cells, num_labels=1)
    if above_limit:
        sys.exit(f"Sennit's KL is over {MAX_RATIO} times llama.cpp's in {', '.join(above_limit)}")


if __name__ == "__main__":
    try:
        main()
    except SennitError as error:
        sys.exit(f"error: {error}")
