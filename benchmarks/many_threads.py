"""Estimates how well a decoded token of a 30B-A3B shape uses 16 and 64 threads, apart from bandwidth."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.stepping import load, step_after
from benchmarks.tables import print_table
from sennit.bench.scaling import THREAD_COUNTS
from sennit.load.loader import LoadedModel
from sennit.program import ops
from sennit.program.step import StepInput

LAYERS, TIMED_LAYERS = 48, 3
CONTEXTS = (512, 16384)
ROUNDS, STEPS = 3, 20
SHARED = {
    "num_hidden_layers": TIMED_LAYERS,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}
SHAPES = {
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "num_experts": 128,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
    "The same with 128 latent heads": {
        "model_type": "deepseek_v3",
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
}


def model_step(model: LoadedModel, step: StepInput, threads: int) -> list[float]:
    """A step's phases, and its estimated seconds on `threads`."""
    # A step that samples nothing would skip its tail, which is most of the last layer.
    program, pool = model.executors["main"].program, model.backend.thread_pool
    body = tuple(op for op in program.body if not isinstance(op, ops.BeginTail))
    executor = model.backend.compile(replace(program, body=body), model.cache.memories)
    executor.run(step)  # touches the buffers
    pool.begin_model(threads)
    for index in range(STEPS):
        step.tokens[0] = index  # for other experts
        executor.run(step)
    found = pool.end_model()
    return [total / STEPS for total in (found.num_phases, found.seconds - found.saved_seconds)]


def model_token(model: LoadedModel, context: int, threads: int) -> list[float]:
    """The same for all layers. The timed ones stand for the rest, and the head counts once."""
    body = model_step(model, step_after(model, context, 1, samples=False), threads)
    whole = model_step(model, step_after(model, context, 1), threads)
    return [a + b * (LAYERS / TIMED_LAYERS - 1) for a, b in zip(whole, body, strict=True)]


def estimate(model: LoadedModel, context: int) -> list[str]:
    """Each round sets the estimates against the work as it is cut for one thread."""
    rounds = []
    for _ in range(ROUNDS):
        _, alone = model_token(model, context, 1)
        rounds.append([])
        for threads in THREAD_COUNTS:
            phases, seconds = model_token(model, context, threads)
            rounds[-1].append((phases, alone / seconds / threads))
    medians = np.median(rounds, axis=0)
    return [cell for phases, efficiency in medians for cell in (f"{phases:.0f}", f"{efficiency:.0%}")]


def main() -> None:
    lines = []
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(SHARED | shape))
            model = load(folder, load_format="dummy", quantization="int4")
        for context in CONTEXTS:
            lines.append([name, f"{context:,}", *estimate(model, context)])
    headings = [
        f"{heading} {threads}" for threads in THREAD_COUNTS for heading in ("Phases on", "Efficiency on")
    ]
    print_table(["Shape", "Context", *headings], lines, num_labels=1)


if __name__ == "__main__":
    main()
