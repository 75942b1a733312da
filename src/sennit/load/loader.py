"""From a checkpoint to a model that is ready for its first step."""

import logging
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sennit.backends.cpu import CpuBackend
from sennit.cache.key import Provenance
from sennit.cache.manager import CacheManager
from sennit.checkpoint import Config, TensorSource
from sennit.checkpoint.live import is_module, live_tensors
from sennit.checkpoint.pooling import Pooling
from sennit.errors import CheckpointError, InvalidArgumentError, SennitError
from sennit.fingerprint import build_fingerprint
from sennit.load.blueprint import Blueprint, Limits, Model
from sennit.load.calibration import measure_importance
from sennit.load.drafter import DraftSource, LoadedDrafter
from sennit.models.encoder import Encoder
from sennit.options import EngineOptions
from sennit.program.program import Work
from sennit.program.protocols import Backend, Executor
from sennit.program.recorder import Recorder
from sennit.weights.weights import Progress, Weights

_log = logging.getLogger("sennit")


@dataclass
class LoadedModel:
    """Weights, cache memory and compiled programs, all on one back end. One thread at a time may step it."""

    options: EngineOptions
    limits: Limits
    decoder: Model
    backend: Backend
    weights: Weights
    cache: CacheManager
    executors: Mapping[str, Executor]  # "main", and "acceptance" if the model has recurrent layers
    work: Work  # of the main program
    drafter: LoadedDrafter | None
    provenance: Provenance
    pooling: Pooling

    def checked_update(self, weights: Any) -> dict[str, TensorSource]:
        """Tensors that `update` is sure to take: some from a mapping, or all from a module."""
        tensors = self.decoder.canonical(live_tensors(weights))
        self.weights.check(tensors, partial=not is_module(weights))
        self.weights.check_values(tensors, "the old weights stay")
        return tensors

    def update(self, tensors: Mapping[str, TensorSource]) -> None:
        """Replace weights in place. Whatever is cached is the old weights', and the caller's to drop."""
        self.provenance = replace(self.provenance, weights=_unique_identity())
        self.weights.load(tensors)


def _unique_identity() -> str:
    return uuid.uuid4().hex


def _open_backend(options: EngineOptions) -> Backend:
    if options.device == "cpu":
        return CpuBackend(options.threads)
    from sennit.backends.cuda.backend import CudaBackend

    return CudaBackend(options.device)


def design(config: Config, stored: Mapping[str, TensorSource], options: EngineOptions) -> Blueprint:
    backend = _open_backend(options)
    try:
        return Blueprint(config, stored, options, backend)
    except SennitError:
        raise
    except (ValueError, TypeError, MemoryError, OverflowError) as error:  # the kernels' own limits on sizes
        reason = str(error) if isinstance(error, ValueError) else "a size is too large"
        raise CheckpointError(f"the config describes a model that can't be built: {reason}") from error


def prepare(config: Config, stored: Mapping[str, TensorSource], options: EngineOptions) -> Blueprint:
    """A design whose weights are complete, fit in memory and are ready to be filled."""
    blueprint = design(config, stored, options)
    weights = blueprint.weights
    if options.load_format != "dummy":
        weights.check(blueprint.tensors)
    available = weights.backend.available_memory()
    if options.device != "cpu":
        _require_device_memory(weights.num_bytes, int(options.cache_memory or 0), available)
    elif weights.num_bytes > available:
        raise CheckpointError(
            f"the weights need {weights.num_bytes} bytes and {available} are available; free memory, or use a smaller dtype or quantization"
        )
    if weights.precision.quantization:
        weights.calibrate = partial(measure_importance, blueprint.model, blueprint.layout, weights.backend)
    return blueprint


def _require_device_memory(weight_bytes: int, cache_bytes: int, available: int) -> None:
    """A GPU can't swap, so a cache that could never fill its budget is refused too."""
    if weight_bytes + cache_bytes > available:
        cache = f" and cache_memory {cache_bytes}" if cache_bytes else ""
        advice = "use a smaller dtype or model" if weight_bytes > available else "lower cache_memory"
        raise InvalidArgumentError(
            f"the weights need {weight_bytes} bytes{cache}, and the GPU has {available} free; free some, or {advice}",
            "device",
        )


def load_model(
    config: Config,
    stored: Mapping[str, TensorSource],
    options: EngineOptions,
    identity: str | None = None,
    on_progress: Progress | None = None,
    drafts: DraftSource | None = None,
) -> LoadedModel:
    """`identity` names the config and the weights. Without one, they are taken to be like no others."""
    blueprint = prepare(config, stored, options)
    weights, decoder, backend = blueprint.weights, blueprint.model, blueprint.weights.backend
    limits = blueprint.limits()
    drafter = None
    if drafts is not None:
        try:
            drafter = drafts.design(blueprint)
        except CheckpointError as error:
            if drafts.checkpoint is not None:
                raise
            _log.warning("Only prompt lookup will draft, since %s", error)  # nobody asked for this head
            return load_model(config, stored, options, identity, on_progress)
        limits = blueprint.limits()
    whole_rows = limits.max_model_len if isinstance(decoder, Encoder) else 0  # it can't take a text in chunks
    try:
        new_recorder = Recorder if drafter is None else drafter.target_recorder
        recorder = new_recorder(backend, max(options.max_num_batched_tokens, whole_rows))
        decoder.forward(recorder)
        programs = recorder.programs()
        cache = CacheManager(blueprint.layout, limits.budget_bytes, backend)
        executors = {name: backend.compile(program, cache.memories) for name, program in programs.items()}
    except MemoryError:
        raise InvalidArgumentError(
            "the system refused the address space; lower cache_memory or threads"
        ) from None
    except SennitError:
        raise
    except ValueError as error:
        raise CheckpointError(f"the model can't be run: {error}") from error
    if options.load_format == "dummy":
        identity = None
        weights.load_random()
    else:
        weights.load(blueprint.tensors, on_progress)
    provenance = Provenance(
        weights=identity or _unique_identity(),
        options=options.deciding() + (() if drafter is None else drafter.deciding),
        backend=backend.name,
        build=build_fingerprint(),
    )
    return LoadedModel(
        options=options,
        limits=limits,
        decoder=decoder,
        backend=backend,
        weights=weights,
        cache=cache,
        executors=executors,
        work=Work.of(programs["main"]),
        drafter=None if drafter is None else drafter.load(cache),
        provenance=provenance,
        pooling=blueprint.pooling,
    )
