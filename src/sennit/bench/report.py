"""Runs workloads and sets each result against the machine's limits."""

import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sennit import machine
from sennit.bench import measure, scaling
from sennit.bench.workloads import Workload
from sennit.llm import LLM


@dataclass(frozen=True)
class Result:
    """The medians of one workload. Shares are fractions of limits measured between its runs."""

    tokens_per_second: float
    runs: list[float]
    bytes_per_token: float
    flops_per_token: float
    read_bandwidth: float  # bytes a second
    peak_flops: float | None  # None if quantized: the limit for floats says nothing of integer kernels
    bandwidth_share: float
    compute_share: float | None
    python_share: float | None
    op_seconds: dict[str, float] | None
    estimates: list[scaling.Estimate]


@dataclass(frozen=True)
class Report:
    model: str
    cpu: str
    isa: str
    dtype: str
    quantization: str | None
    threads: int
    results: dict[str, Result]
    skipped: dict[str, str]  # workload name -> reason


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.M) if cpuinfo.exists() else None
    return match[1] if match else platform.machine()


def run_benchmark(
    model: str, llm_options: Mapping[str, Any], workloads: Sequence[Workload], *, repeats: int, profile: bool
) -> Report:
    """Loads the model once per workload, so that none inherits another's cache or step limit."""
    results, skipped = {}, {}
    for workload in workloads:
        with LLM(model, **options_for(workload, llm_options)) as llm:
            dtype, quantization, threads = llm.dtype, llm.quantization, llm.threads
            if workload.sequence_length > llm.max_model_len:
                skipped[workload.name] = (
                    f"needs {workload.sequence_length} tokens, and the context holds {llm.max_model_len}"
                )
            else:
                result = _measure(llm, workload, repeats)
                is_on_cpu = llm_options.get("device", "cpu") == "cpu"
                results[workload.name] = (
                    _profiled(result, llm, workload, is_on_cpu=is_on_cpu) if profile else result
                )
    return Report(model, cpu_name(), machine.isa(), dtype, quantization, threads, results, skipped)


def options_for(workload: Workload, llm_options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of an `LLM` that `measure.run` can time on this workload."""
    options = {**llm_options, "enable_prefix_caching": False, "speculation": False}
    if workload.num_streams > 1:  # one step takes all prompts, so every later step decodes all streams
        options["max_num_seqs"] = workload.num_streams
        options["max_num_batched_tokens"] = workload.num_streams * workload.num_prompt_tokens
    return options


def _profiled(result: Result, llm: LLM, workload: Workload, *, is_on_cpu: bool) -> Result:
    estimates = scaling.estimates(llm, workload) if is_on_cpu else []
    return replace(result, op_seconds=measure.profile(llm, workload), estimates=estimates)


def _measure(llm: LLM, workload: Workload, repeats: int) -> Result:
    measure.warm_up(llm, workload)
    runs, bandwidths, peaks = [], [], []
    for _ in range(repeats):
        runs.append(measure.run(llm, workload))
        # A shared machine's limits drift, so they are measured next to each run.
        bandwidths.append(machine.read_bandwidth(llm.threads))
        if llm.quantization is None:
            peaks.append(machine.peak_flops(llm.threads, llm.dtype))
    typical, demand = measure.median_run(runs), measure.demand(llm, workload)
    peak_flops = max(peaks, default=None)
    return Result(
        tokens_per_second=typical.tokens_per_second,
        runs=[run.tokens_per_second for run in runs],
        bytes_per_token=demand.bytes_per_token,
        flops_per_token=demand.flops_per_token,
        read_bandwidth=max(bandwidths),
        peak_flops=peak_flops,
        bandwidth_share=typical.tokens_per_second * demand.bytes_per_token / max(bandwidths),
        compute_share=peak_flops and typical.tokens_per_second * demand.flops_per_token / peak_flops,
        python_share=typical.python_share,
        op_seconds=None,
        estimates=[],
    )
