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


def estimates(llm: LLM, workload: Workload) -> list[Estimate]:
    """Against the work as it is cut for one thread, since finer items repeat some of it."""
    _, alone = _model(llm, workload, 1)
    found = {threads: _model(llm, workload, threads) for threads in THREAD_COUNTS}
    return [
        Estimate(threads, phases / (workload.num_decode_steps or 1), alone / seconds / threads)
        for threads, (phases, seconds) in found.items()
    ]


def _model(llm: LLM, workload: Workload, threads: int) -> tuple[int, float]:
    """The phases of a workload's timed part, and its seconds on `threads`, from a run on one."""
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
    return model.num_phases, model.seconds - model.saved_seconds
