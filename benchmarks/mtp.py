"""Times a step with each number of MTP drafts on a shape with random weights, and gives the acceptance that pays."""

import argparse
import json
import shutil
import statistics
from bisect import bisect_left
from collections import defaultdict
from types import SimpleNamespace

from benchmarks.checkpoints import SHAPES, prepare
from benchmarks.llama_cpp import CACHE, note
from sennit import LLM, SamplingParams, machine
from sennit.bench.report import cpu_name

PROMPT = list(range(1000, 1256))
LENGTHS = (0, 1, 2, 3, 4)
# The head shares the bias, so every draft is accepted. That is the dearest case: state and head take them all in.
CERTAIN = {"temperature": 0, "logit_bias": {1000: 100.0}, "ignore_eos": True}


def with_head(shape):
    """The shape's checkpoint, and a copy of its last full-attention layer as the head."""
    import torch
    from safetensors.torch import load_file, save_file

    source, folder = prepare(shape)[0], CACHE / "shapes" / f"{shape}-mtp"
    if not folder.is_dir():
        note(f"Writing {folder.name}")
        partial = shutil.copytree(source, f"{folder}.partial", dirs_exist_ok=True)
        tensors = load_file(source / "model.safetensors")
        config = json.loads((source / "config.json").read_text())
        layer, hidden = f".layers.{config['num_hidden_layers'] - 1}.", config["hidden_size"]
        head = {
            f"mtp.layers.0.{name.partition(layer)[2]}": x.clone()
            for name, x in tensors.items()
            if layer in name
        }
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            head[f"mtp.{name}.weight"] = torch.zeros(hidden, dtype=torch.bfloat16)
        head["mtp.fc.weight"] = (0.02 * torch.randn(hidden, 2 * hidden)).bfloat16()
        save_file(tensors | head, f"{partial}/model.safetensors", metadata={"format": "pt"})
        shutil.move(partial, folder)
    return folder


def step_seconds(llm, length, num_steps):
    """The mean of steps that each verify `length` drafts. The policy would choose, so it is overruled."""

    def overrule(core):
        core._speculator.policy.rate = lambda num_rows: 0.0
        core._speculator.guesser.drafter.room = lambda chunk: length

    llm.engine._thread.post(overrule).result()
    before = llm.stats()
    [output] = llm.generate([PROMPT], SamplingParams(max_tokens=1 + num_steps * (length + 1), **CERTAIN))
    if llm.stats().num_accepted_tokens - before.num_accepted_tokens != length * num_steps:
        raise SystemExit(f"the steps didn't each accept {length} drafts")
    return (output.metrics.finished_time - output.metrics.first_token_time) / num_steps


def break_even(length, ratio):
    """The chance of each draft at which a step gives as many tokens as it costs plain steps."""
    percent = bisect_left(range(101), ratio, key=lambda p: sum((p / 100) ** i for i in range(length + 1)))
    return f"{percent}%" if percent <= 100 else "none"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = [name for name in SHAPES if name.startswith("qwen3_5")]
    parser.add_argument("shape", nargs="?", choices=shapes, default="qwen3_5-0.8b")
    parser.add_argument("--formats", nargs="+", choices=["bf16", "int8", "int4"], default=["bf16", "int4"])
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=3, help="turns for each number of drafts")
    parser.add_argument("--steps", type=int, default=16, help="in a turn")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds, arguments.steps) < 1:
        parser.error("--threads, --rounds and --steps must be at least 1")

    print(f"Milliseconds a step of {arguments.shape} after {len(PROMPT)} tokens, drafting included.")
    print(f"Hardware: {arguments.threads} threads of {cpu_name()}. Sennit uses {machine.isa()}.")
    print("\n| Format | Drafts | Step | Over plain | Pays from an acceptance of |\n|---|--:|--:|--:|--:|")
    for name in arguments.formats:
        options = {"quantization": None if name == "bf16" else name, "threads": arguments.threads}
        without_lookup = SimpleNamespace(propose=lambda context: [])
        with LLM(with_head(arguments.shape), speculation=without_lookup, **options) as llm:
            step_seconds(llm, max(LENGTHS), 1)  # a warm-up, after which the head has the prompt
            samples = defaultdict(list)
            for length in LENGTHS * arguments.rounds:
                samples[length].append(step_seconds(llm, length, arguments.steps))
        plain = statistics.median(samples[0])
        for length in LENGTHS:
            seconds = statistics.median(samples[length])
            pays = break_even(length, seconds / plain) if length else ""
            print(f"| {name} | {length} | {1000 * seconds:.1f} | {seconds / plain:.2f} | {pays} |")


if __name__ == "__main__":
    main()
