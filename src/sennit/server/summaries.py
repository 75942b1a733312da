"""The log's lines about the engine as a whole: at the start, under load and at the end."""

import asyncio
import logging
import time
from contextlib import suppress

from sennit.engine.core import Stats
from sennit.engine.engine import Engine
from sennit.errors import GenerationError
from sennit.version import __version__

_SUMMARY_SECONDS = 10

_log = logging.getLogger("sennit.server")


def log_start(engine: Engine, model: str, load_seconds: float) -> None:
    stats = engine.stats().result()
    fields = {
        "model": model,
        "seconds": load_seconds,
        "weights": engine.quantization or engine.dtype,
        "weight_mib": stats.weight_bytes >> 20,
        "max_model_len": engine.max_model_len,
        "cache_budget_mib": stats.cache_budget_bytes >> 20,
        "kernels": engine.kernels,
        "threads": engine.threads,
        "drafter": engine.has_drafter,
        "version": __version__,
    }
    _log.info("loaded", extra={"fields": fields})


def log_end(engine: Engine) -> None:
    fields = {}
    with suppress(GenerationError):
        stats = engine.stats().result()
        fields = {"prompt_tokens": stats.num_prompt_tokens, "generated_tokens": stats.num_generated_tokens}
    _log.info("stopped", extra={"fields": fields})


async def log_load(engine: Engine) -> None:
    """A line for each period in which the engine took a step, until it is cancelled or the engine stops."""

    async def read() -> tuple[Stats, float]:
        return await asyncio.shield(asyncio.wrap_future(engine.stats())), time.perf_counter()

    with suppress(GenerationError):
        before, start = await read()
        while True:
            await asyncio.sleep(_SUMMARY_SECONDS)
            after, end = await read()
            if after.num_steps > before.num_steps:
                _log.info("load", extra={"fields": _summary(before, after, end - start)})
            before, start = after, end


def _summary(before: Stats, after: Stats, seconds: float) -> dict[str, float]:
    return {
        "running": after.num_running,
        "waiting": after.num_waiting,
        "computed_tokens_per_second": (after.num_computed_tokens - before.num_computed_tokens) / seconds,
        "generated_tokens_per_second": (after.num_generated_tokens - before.num_generated_tokens) / seconds,
        "cached_tokens": after.num_cached_tokens - before.num_cached_tokens,
        "preemptions": after.num_preemptions - before.num_preemptions,
        "cache_share": sum(after.cache_group_bytes.values()) / max(after.cache_budget_bytes, 1),
    }
