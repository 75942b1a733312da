"""Times one workload on a loaded model."""

import random
import time
from dataclasses import dataclass, replace
from statistics import median

from sennit.bench.workloads import Workload
from sennit.engine.params import SamplingParams
from sennit.errors import GenerationError
from sennit.llm import LLM


@dataclass(frozen=True)
class Run:
    tokens_per_second: float
    python_share: float | None  # of a decode step; None for a prefill


@dataclass(frozen=True)
class Demand:
    """The least that the machine must read and compute for one timed token."""

    bytes_per_token: float
    flops_per_token: float


def demand(llm: LLM, workload: Workload) -> Demand:
    num_prompt_tokens = workload.num_prompt_tokens
    if workload.num_decode_steps:
        cost = llm.token_cost(num_prompt_tokens + workload.num_decode_steps // 2)
        shared_bytes = cost.weight_bytes / workload.num_streams
        return Demand(shared_bytes + cost.sequence_bytes, cost.flops + cost.head_flops)
    costs = [llm.token_cost(length) for length in range(1, num_prompt_tokens + 1)]
    last = costs[-1]  # only the last token goes through the output head
    return Demand(
        (last.weight_bytes + last.sequence_bytes) / num_prompt_tokens,
        (sum(cost.flops for cost in costs) + last.head_flops) / num_prompt_tokens,
    )


def warm_up(llm: LLM, workload: Workload) -> None:
    """Touches the buffers that the workload needs, without the cost of a long prompt."""
    short = replace(
        workload,
        num_prompt_tokens=min(workload.num_prompt_tokens, 512),
        num_decode_steps=min(workload.num_decode_steps, 8),
    )
    run(llm, short)


def inputs(llm: LLM, workload: Workload) -> tuple[list[list[int]], SamplingParams]:
    rng = random.Random(0)
    prompts = [
        rng.choices(range(llm.vocab_size), k=workload.num_prompt_tokens) for _ in range(workload.num_streams)
    ]
    return prompts, SamplingParams(temperature=0.0, ignore_eos=True, max_tokens=1 + workload.num_decode_steps)


def run(llm: LLM, workload: Workload) -> Run:
    """Needs prefix caching off, and a step limit that lets the prompts of all streams share one step."""
    prompts, params = inputs(llm, workload)
    before, start = llm.stats(), time.perf_counter()
    outputs = llm.generate(prompts, params)
    call_seconds, after = time.perf_counter() - start, llm.stats()

    num_steps = after.num_steps - before.num_steps
    if workload.num_streams > 1 and num_steps > 1 + workload.num_decode_steps:
        raise GenerationError(
            f"{workload.name} took {num_steps} steps, not {1 + workload.num_decode_steps}, so its streams "
            "did not all run together; raise --cache-memory"
        )
    prefilled = max(output.metrics.first_token_time or start for output in outputs)
    if not workload.num_decode_steps:
        return Run(workload.num_timed_tokens / (prefilled - start), None)
    decode_seconds = max(output.metrics.finished_time or start for output in outputs) - prefilled
    # All of the call that is not the native replay counts as Python's, the time between steps included.
    python_step_seconds = (call_seconds - (after.native_seconds - before.native_seconds)) / num_steps
    return Run(
        workload.num_timed_tokens / decode_seconds,
        python_step_seconds * workload.num_decode_steps / decode_seconds,
    )


def median_run(runs: list[Run]) -> Run:
    shares = [run.python_share for run in runs if run.python_share is not None]
    return Run(median(run.tokens_per_second for run in runs), median(shares) if shares else None)


def profile(llm: LLM, workload: Workload) -> dict[str, float]:
    """Seconds per op in the timed part of a workload, slowest first. Timing each op slows a run a little."""
    with llm.profile() as seconds:
        run(llm, workload)
    if workload.num_decode_steps:
        with llm.profile() as prompt_seconds:
            run(llm, replace(workload, num_decode_steps=0))
        seconds = {op: max(total - prompt_seconds.get(op, 0.0), 0.0) for op, total in seconds.items()}
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))
