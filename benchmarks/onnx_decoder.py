"""Times an int4 ONNX export beside onnxruntime-genai, and GroupQueryAttention alone beside onnxruntime."""

import argparse
import json
import os
import random
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
import onnxruntime_genai as genai

from benchmarks.llama_cpp import CACHE, note
from benchmarks.timing import SETTLE_SECONDS, median_milliseconds
from sennit import LLM, machine, ops
from sennit.bench import measure
from sennit.bench.workloads import WORKLOADS
from sennit.checkpoint import Checkpoint
from tests.onnx.exports import build
from tests.onnx.nodes import add_rotary, attention_graph, make_call, peer_session

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
HEADS, HEAD_SIZE = (15, 5), 64  # that model's
STEPS_PER_TURN = 50


def int4_export(model):
    if (Path(model) / "genai_config.json").is_file():
        return Path(model)
    folder = CACHE / "onnx" / f"{model.replace('/', '--')}-int4"
    if not folder.is_dir():
        note(f"Exporting {model}")
        with redirect_stdout(sys.stderr):  # its progress isn't among the figures
            built = build(Checkpoint.open(model).folder, folder.with_name(f"{folder.name}.partial"), "int4")
        built.rename(folder)
    return folder


def open_peer(folder, threads):
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    return genai.Model(config)


def peer_rate(model, vocab_size, workload):
    """Greedy tokens a second, over the same span as `measure.run`. Allocating the cache isn't timed."""
    params, length = genai.GeneratorParams(model), workload.sequence_length
    params.set_search_options(max_length=length, min_length=length, do_sample=False)
    generator = genai.Generator(model, params)
    prompt = random.Random(0).choices(range(vocab_size), k=workload.num_prompt_tokens)
    started = time.perf_counter()
    generator.append_tokens(prompt)
    generator.generate_next_token()
    if workload.num_decode_steps:
        started = time.perf_counter()
    for _ in range(workload.num_decode_steps):
        generator.generate_next_token()
    seconds = time.perf_counter() - started
    assert len(generator.get_sequence(0)) == length
    return workload.num_timed_tokens / seconds


def compare_decoders(folder, threads, rounds):
    print("| Tokens a second | Sennit | onnxruntime-genai | Ratio |\n|---|--:|--:|--:|")
    peer = open_peer(folder, threads)
    with LLM(folder, threads=threads, enable_prefix_caching=False, speculation=False) as llm:
        for workload in (WORKLOADS["prefill"], WORKLOADS["decode"]):
            rates = []
            for _ in range(1 + rounds):  # the first warms both up
                time.sleep(SETTLE_SECONDS)
                ours = measure.run(llm, workload).tokens_per_second
                time.sleep(SETTLE_SECONDS)
                rates.append((ours, peer_rate(peer, llm.vocab_size, workload)))
            ours, theirs = map(median, zip(*rates[1:], strict=True))
            print(
                f"| {workload.name} {workload.num_timed_tokens} | {ours:,.1f} | {theirs:,.1f} | {ours / theirs:.2f} |"
            )


def in_place_calls(length, new, capacity, threads):
    """Sennit's op and onnxruntime's, each with present bound to past, and checked against each other."""
    feeds, attributes = make_call([length], new, capacity, heads=HEADS, size=HEAD_SIZE)
    add_rotary(feeds, attributes, length, HEAD_SIZE // 2)
    session = peer_session(attention_graph(feeds, attributes), threads)
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array.copy()) for name, array in feeds.items()}
    values["output"] = onnxruntime.OrtValue.ortvalue_from_numpy(np.empty_like(feeds["query"]))
    for name in feeds:
        binding.bind_ortvalue_input(name, values[name])
    for output, name in (("output", "output"), ("present_key", "past_key"), ("present_value", "past_value")):
        binding.bind_ortvalue_output(output, values[name])

    def theirs():
        session.run_with_iobinding(binding)
        return values["output"]

    presents = {"present_key": feeds["past_key"], "present_value": feeds["past_value"]}
    ours = partial(ops.group_query_attention, **feeds, **attributes, **presents)
    np.testing.assert_allclose(ours()[0], theirs().numpy(), rtol=0, atol=1e-4)
    return ours, theirs


def compare_ops(tokens, threads, rounds):
    ops.set_threads(threads)
    print("| The op in fp32, ms | Capacity | Sennit | onnxruntime | Speed-up |\n|---|--:|--:|--:|--:|")
    for new, capacity in ((tokens, tokens), (1, tokens), (1, 16 * tokens)):
        calls = in_place_calls(tokens, new, capacity, threads)
        ours, theirs = median_milliseconds(calls, rounds, STEPS_PER_TURN if new == 1 else 1)
        name = f"{'step at' if new == 1 else 'prompt of'} {tokens:,} tokens"
        print(f"| {name} | {capacity:,} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a hub id, or an export's folder")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=5, help="turns for each side")
    parser.add_argument("--op-tokens", type=int, default=4096)
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds, arguments.op_tokens) < 1:
        parser.error("--threads, --rounds and --op-tokens must be at least 1")
    folder = int4_export(arguments.model)
    print(f"{folder.name}, {arguments.threads} threads, {machine.isa()}, ", end="")
    print(f"onnxruntime {onnxruntime.__version__}, onnxruntime-genai {genai.__version__}\n")
    compare_decoders(folder, arguments.threads, arguments.rounds)
    print()
    compare_ops(arguments.op_tokens, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
