"""Times hidden states in bf16: what taps add to a prefill, and extraction to files beside transformers."""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.checkpoints import SHAPES
from benchmarks.timing import median_milliseconds
from sennit import LLM, HiddenStatesParams, SamplingParams, machine
from sennit.extract import SafetensorsConnector

MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "qwen3_5-0.8b"]
TOKENS = 512


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"hub ids, folders or {', '.join(SHAPES)}")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rows", type=int, default=4, help=f"of {TOKENS} tokens, in a timed call")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each side")
    parser.add_argument("--batch-size", type=int, default=1, help="rows in one of transformers' passes")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rows, arguments.rounds, arguments.batch_size) < 1:
        parser.error("--threads, --rows, --rounds and --batch-size must be at least 1")
    return arguments


def load(model, threads, scratch):
    """Sennit's model and transformers' without its head, with the same weights. A shape's are random."""
    options = {"dtype": "bfloat16", "threads": threads}
    if model not in SHAPES:
        theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        return LLM(model, **options), theirs.base_model
    shutil.copyfile(SHAPES[model], scratch / "config.json")
    theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(scratch), dtype=torch.bfloat16)
    llm = LLM(scratch, load_format="dummy", **options)
    llm.load_weights(theirs.state_dict())
    return llm, theirs.base_model.eval()


@torch.inference_mode()
def extract_with_transformers(model, rows, layers, batch_size, folder):
    paths, before_norm = [], {}
    with model.norm.register_forward_pre_hook(lambda _, given: before_norm.update(last=given[0])):
        for batch in torch.tensor(rows).split(batch_size):
            states = model(batch, use_cache=False, output_hidden_states=True).hidden_states
            states = [*states[:-1], before_norm["last"]]
            for tokens, taps in zip(batch, torch.stack([states[k] for k in layers], dim=2), strict=True):
                paths.append(folder / f"theirs_{len(paths)}.safetensors")
                save_file({"hidden_states": taps, "token_ids": tokens}, paths[-1])
    return paths


def tokens_per_second(model, arguments, scratch):
    """Of a plain prefill, a prefill with taps, Sennit's extraction and transformers'."""
    llm, theirs = load(model, arguments.threads, scratch)
    depth, rng = llm.num_layers, np.random.default_rng(0)
    layers = sorted({2, depth // 2, max(depth - 3, 0), depth})
    connector = SafetensorsConnector(scratch, model)
    extractors = [
        lambda rows: llm.hidden_states(rows, layers, connector=connector),
        lambda rows: extract_with_transformers(theirs, rows, layers, arguments.batch_size, scratch),
    ]
    prefills = [
        lambda rows, taps=taps: llm.generate(rows, SamplingParams(max_tokens=1, hidden_states=taps))
        for taps in (None, HiddenStatesParams(layers=layers))
    ]

    def new_rows(count):  # so that the prefix cache is on, as it is by default, but has nothing to give
        return rng.integers(llm.vocab_size, size=(count, TOKENS)).tolist()

    with llm:
        rows = new_rows(1)
        ours, other = (load_file(extract(rows)[0])["hidden_states"].float() for extract in extractors)
        if (similarity := torch.cosine_similarity(ours, other, dim=-1).mean(0).min()) < 0.98:
            raise SystemExit(f"the two sides' rows differ for {model}: their mean cosine is {similarity:.3f}")
        calls = [lambda call=call: call(new_rows(arguments.rows)) for call in (*prefills, *extractors)]
        return [1000 * arguments.rows * TOKENS / ms for ms in median_milliseconds(calls, arguments.rounds, 1)]


def main():
    arguments = parse_arguments()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(
        f"Tokens a second: bfloat16, {arguments.rows} rows of {TOKENS} tokens, layers [2, L//2, L-3, L], ",
        end="",
    )
    print(f"{arguments.threads} threads, {machine.isa()}, transformers {transformers.__version__}\n")
    print("| Model | Prefill | With taps | Cost | Extraction | transformers' | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            plain, tapped, ours, theirs = tokens_per_second(model, arguments, Path(scratch))
        print(f"| {model} | {plain:,.1f} | {tapped:,.1f} | {1 - tapped / plain:.1%} ", end="")
        print(f"| {ours:,.1f} | {theirs:,.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
