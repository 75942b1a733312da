"""Estimates how well a workload would use many threads, from the measured times of its work items."""

from dataclasses import dataclass
from functools import cache

from sennit.backends.cpu.backend import CpuBackend
from sennit.bench.measure import inputs
from sennit.bench.workloads import Workload
from sennit.llm import LLM

THREAD_COUNTS = (16, 64)


@dataclass(frozen=True)
class Estimate:
    threads: int
    phases_per_step: float  # of decoding; for a prefill, in all
    efficiency: float  # the speed-up over `threads`, if memory kept up. Python's time is left out.


def estimate(llm: LLM, workload: Workload, threads: int) -> Estimate:
    """Runs the timed part of a workload on one thread, cut into items as it would be for `threads`."""
    engine, (prompts, params) = llm.engine, inputs(llm, workload)
    backend = engine.backend().result()
    assert isinstance(backend, CpuBackend)
    pool = backend.thread_pool
    begin = cache(lambda: pool.begin_model(threads))
    if not workload.num_decode_steps:
        begin()
    requests = [engine.prepare(engine.intake.prompt(ids), params, lambda _: begin()) for ids in prompts]
    try:
        engine.submit(requests)
        for request in requests:
            request.future.result()
    finally:
        model = pool.end_model()
    speed_up = model.seconds / (model.seconds - model.saved_seconds)
    return Estimate(threads, model.num_phases / (workload.num_decode_steps or 1), speed_up / threads)
