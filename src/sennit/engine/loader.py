"""From a checkpoint to a model that is ready for its first step."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from sennit import _native, system
from sennit.cache.manager import CacheManager
from sennit.checkpoint import Config, TensorSource
from sennit.checkpoint.live import is_module, live_tensors
from sennit.engine.blueprint import Blueprint, Limits, Model
from sennit.engine.calibration import measure_importance
from sennit.engine.options import EngineOptions
from sennit.engine.runner import Runner
from sennit.errors import CheckpointError, InvalidArgumentError, SennitError
from sennit.plan.recorder import Recorder, Work
from sennit.plan.weights import Weights


@dataclass(frozen=True)
class LoadedModel:
    options: EngineOptions
    limits: Limits
    decoder: Model
    weights: Weights
    cache: CacheManager
    runner: Runner
    work: Work

    def checked_update(self, weights: Any) -> dict[str, TensorSource]:
        """Tensors that `weights.load` is sure to take: some from a mapping, or all from a module."""
        tensors = self.decoder.canonical(live_tensors(weights))
        self.weights.check(tensors, partial=not is_module(weights))
        self.weights.check_values(tensors, "the old weights stay")
        return tensors


def select_kernels() -> _native.Kernels:
    try:
        return _native.select_kernels()
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from None


def design(config: Config, stored: Mapping[str, TensorSource], options: EngineOptions) -> Blueprint:
    kernels = select_kernels()
    try:
        return Blueprint(config, stored, options, kernels)
    except SennitError:
        raise
    except (ValueError, TypeError, MemoryError, OverflowError) as error:  # the kernels' own limits on sizes
        reason = str(error) if isinstance(error, ValueError) else "a size is too large"
        raise CheckpointError(f"the config describes a model that can't be built: {reason}") from error


def prepare(config: Config, stored: Mapping[str, TensorSource], options: EngineOptions) -> Blueprint:
    """A design whose weights are complete, fit in memory and are ready to be filled."""
    blueprint = design(config, stored, options)
    weights, decoder = blueprint.weights, blueprint.model
    if options.load_format != "dummy":
        weights.check(blueprint.tensors)
    if weights.num_bytes > (available := system.available_memory()):
        raise CheckpointError(
            f"the weights need {weights.num_bytes} bytes and {available} are available; free memory, or use a smaller dtype or quantization"
        )
    if weights.precision.quantization:
        weights.calibrate = partial(measure_importance, decoder, blueprint.layout, weights.kernels)
    return blueprint


def load_model(config: Config, stored: Mapping[str, TensorSource], options: EngineOptions) -> LoadedModel:
    blueprint = prepare(config, stored, options)
    weights, decoder = blueprint.weights, blueprint.model
    limits = blueprint.limits()
    try:
        cache = CacheManager(blueprint.layout, limits.budget_bytes)
        recorder = Recorder(
            weights.kernels,
            options.max_num_batched_tokens,
            [pool.view() for pool in cache.pools],
            cache.tap_pool.view(),
        )
        decoder.forward(recorder)
        runner = Runner(recorder, cache, options.threads or system.default_threads(), decoder.vocab_size)
    except MemoryError:
        raise InvalidArgumentError(
            "the system refused the address space; lower cache_memory or threads"
        ) from None
    except ValueError as error:
        raise CheckpointError(f"the model can't be run: {error}") from error
    if options.load_format == "dummy":
        weights.load_random(runner.pool)
    else:
        weights.load(blueprint.tensors, runner.pool)
    return LoadedModel(options, limits, decoder, weights, cache, runner, recorder.work)
