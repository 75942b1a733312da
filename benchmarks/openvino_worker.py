"""Runs in OpenVINO's own environment. It reads one workload a line, as JSON, and answers with seconds."""

import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai


def open_pipeline(folder, threads, step_tokens):
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = step_tokens
    scheduler.enable_prefix_caching = False
    scheduler.cache_size = 1  # GB. By default the cache grows during the timed steps.
    return genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads})


def timed_seconds(pipeline, vocab_size, num_prompt_tokens, num_decode_steps, num_streams):
    """Of the step that takes all prompts, or else of the decode steps after it."""
    config = genai.GenerationConfig(max_new_tokens=1 + num_decode_steps, ignore_eos=True)
    rng, handles = random.Random(0), []
    for stream in range(num_streams):
        prompt = np.array([rng.choices(range(vocab_size), k=num_prompt_tokens)], np.int64)
        handles.append(pipeline.add_request(stream, openvino.Tensor(prompt), config))
    started = time.perf_counter()
    pipeline.step()
    if num_decode_steps:
        started = time.perf_counter()
    for _ in range(num_decode_steps):
        pipeline.step()
    seconds = time.perf_counter() - started
    if pipeline.has_non_finished_requests():
        sys.exit(f"OpenVINO took more than {1 + num_decode_steps} steps: its streams did not run together")
    assert all(len(handle.read_all()[0].generated_ids) == 1 + num_decode_steps for handle in handles)
    return seconds


def main():
    folder, threads, step_tokens = sys.argv[1:]
    vocab_size = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
    pipeline = open_pipeline(folder, int(threads), int(step_tokens))
    for line in sys.stdin:
        print(timed_seconds(pipeline, vocab_size, **json.loads(line)), flush=True)


if __name__ == "__main__":
    main()
