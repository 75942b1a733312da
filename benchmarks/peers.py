"""Runs Sennit, OpenVINO GenAI and transformers in turn on one model, and prints a Markdown table."""

import argparse
import sys
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from statistics import median

import torch
import transformers

from benchmarks import openvino_peer
from benchmarks.llama_cpp import note
from benchmarks.tables import print_table
from benchmarks.timing import SETTLE_SECONDS
from sennit import LLM, machine
from sennit.bench import measure
from sennit.bench.workloads import select_workloads
from sennit.errors import SennitError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FORMATS = {"16-bit": (None, "fp16"), "int8": ("int8", "int8")}  # Sennit's quantization, OpenVINO's format
SENNIT, OPENVINO, TRANSFORMERS = "Sennit", "OpenVINO GenAI", "transformers"
HEADINGS = ["Weights", "Workload", SENNIT, OPENVINO, "Ratio", TRANSFORMERS, "Ratio", "Sennit's share"]


def sennit_rate(llm, workload):
    return measure.run(llm, workload).tokens_per_second


@torch.inference_mode()
def transformers_rate(model, workload):
    """Greedy tokens a second, over the same span as `measure.run`, without `generate`'s overhead."""
    tokens = torch.randint(model.config.vocab_size, (workload.num_streams, workload.num_prompt_tokens))
    started = time.perf_counter()
    output = model(tokens, logits_to_keep=1)
    if workload.num_decode_steps:
        started = time.perf_counter()
    for _ in range(workload.num_decode_steps):
        output = model(output.logits.argmax(-1), cache=output.cache)
    return workload.num_timed_tokens / (time.perf_counter() - started)


def median_rates(engines, workload, rounds):
    """The engines take turns, after a warm-up that shows each the shapes that will be timed."""
    short = replace(workload, num_prompt_tokens=4, num_decode_steps=min(workload.num_decode_steps, 4))
    for name, rate in engines.items():
        # Without bf16 instructions, transformers' prompt takes so long that a cold start is lost in it.
        is_slow = name == TRANSFORMERS and machine.isa() == "avx2"
        rate(short if workload.num_decode_steps or is_slow else workload)
    rates = defaultdict(list)
    for _ in range(rounds):
        for name, rate in engines.items():
            time.sleep(SETTLE_SECONDS)
            rates[name].append(rate(workload))
            note(f"{workload.name}: {name} {rates[name][-1]:.1f} tokens/s")
    return {name: median(values) for name, values in rates.items()}


def share_of_limit(llm, workload, rate, bandwidth, flops):
    """Of the limit that binds. With integer weights only bandwidth is known, and it binds only one stream."""
    demand = measure.demand(llm, workload)
    shares = [(rate * demand.bytes_per_token / bandwidth, f"{bandwidth / 1e9:.1f} GB/s")]
    if llm.quantization is None:
        shares.append((rate * demand.flops_per_token / flops, f"{flops / 1e9:,.0f} GFLOP/s"))
    elif workload.num_streams > 1 or not workload.num_decode_steps:
        return ""
    return "{:.0%} of {}".format(*max(shares))


def table_rows(model, weights, workloads, threads, rounds):
    quantization, weight_format = FORMATS[weights]
    folder = openvino_peer.export(model, weight_format)
    # One step takes all prompts, so every later step decodes all streams.
    step_tokens = max(workload.num_streams * workload.num_prompt_tokens for workload in workloads)
    options = {"max_num_batched_tokens": step_tokens, "enable_prefix_caching": False, "speculation": False}
    with (
        LLM(model, dtype="bfloat16", quantization=quantization, threads=threads, **options) as llm,
        openvino_peer.open_peer(folder, threads, step_tokens) as openvino_rate,
    ):
        batching = {SENNIT: partial(sennit_rate, llm), OPENVINO: openvino_rate}
        single = dict(batching)
        if quantization is None:
            reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
            single[TRANSFORMERS] = partial(transformers_rate, reference)
        runs, flops = [], 0.0
        for workload in workloads:
            rates = median_rates(single if workload.num_streams == 1 else batching, workload, rounds)
            runs.append((workload, rates, machine.read_bandwidth(threads)))
            if quantization is None:
                flops = max(flops, machine.peak_flops(threads, llm.dtype))
        for workload, rates, bandwidth in runs:
            ours = rates[SENNIT]
            cells = [weights, workload.name, f"{ours:,.1f}"]
            for peer in (OPENVINO, TRANSFORMERS):
                cells += [f"{rates[peer]:,.1f}", f"{ours / rates[peer]:.2f}"] if peer in rates else ["", ""]
            yield [*cells, share_of_limit(llm, workload, ours, bandwidth, flops)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a hub id")
    parser.add_argument("--workloads", default="prefill,decode,16-streams", help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=2, help="runs of each engine on each workload")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    workloads = select_workloads(arguments.workloads)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    rows = []
    for weights in FORMATS:
        rows += table_rows(arguments.model, weights, workloads, arguments.threads, arguments.rounds)
    print(
        f"Tokens a second for {arguments.model.split('/')[-1]}, medians of {arguments.rounds} runs with "
        f"{arguments.threads} threads.\nOpenVINO GenAI {openvino_peer.VERSION}, transformers "
        f"{transformers.__version__} on PyTorch {torch.__version__}.\n"
    )
    print_table(HEADINGS, rows, num_labels=2)


if __name__ == "__main__":
    try:
        main()
    except SennitError as error:
        sys.exit(f"error: {error}")
