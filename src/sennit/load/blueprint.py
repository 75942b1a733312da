"""A model as its config describes it: layers, weight sizes, cache needs and limits. Nothing is loaded."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from sennit.cache.manager import sequence_bytes, sufficient_budget
from sennit.cache.pool import Budget
from sennit.cache.specs import CacheLayout
from sennit.checkpoint import Config, TensorSource
from sennit.checkpoint.export import ExportConfig
from sennit.checkpoint.pooling import Pooling
from sennit.checkpoint.quantized import SavedQuantization
from sennit.checkpoint.tensor import QuantizedSource
from sennit.errors import InvalidArgumentError
from sennit.load.merging import merge_adapter
from sennit.models import open_model
from sennit.models.decoder import Decoder
from sennit.models.encoder import ENCODERS, Encoder
from sennit.options import EngineOptions
from sennit.program.buffers import CacheSlice
from sennit.program.formats import FLOAT_TYPES, DType, Precision
from sennit.program.protocols import Backend
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope
from sennit.weights.weights import Weights

# The prefix cache grows to fill its budget, so the default stays modest on a large machine.
_USUAL_BUDGET_BYTES = 4 << 30


class Model(Protocol):
    """What the engine needs of a family's `Decoder`, or of an ONNX graph."""

    config: Config
    vocab_size: int
    hidden_size: int
    num_layers: int
    max_positions: int
    taps: list[CacheSlice]  # by point, once declared

    def canonical(self, stored: Mapping[str, TensorSource]) -> dict[str, TensorSource]: ...
    def declare(self, root: Scope) -> None: ...
    def forward(self, recorder: Recorder) -> None: ...


def _open(config: Config, max_model_len: int | None) -> Model:
    if not isinstance(config, ExportConfig):
        if encoder := ENCODERS.get(config.model_type):
            return encoder(config.with_defaults(**encoder.defaults), max_model_len)
        return open_model(config, max_model_len)
    from sennit.onnx.model import ExportedDecoder

    return ExportedDecoder(config, max_model_len)


@dataclass(frozen=True)
class Limits:
    budget_bytes: int
    max_model_len: int
    is_bound_by_budget: bool  # the model's context is longer than the budget can hold


def _choose_precision(
    dtype: str, config: Config, tensors: Mapping[str, TensorSource], *, is_export: bool
) -> Precision:
    if dtype != "auto":
        return Precision(DType[dtype], DType[dtype])
    sizes: Counter[DType] = Counter()
    for source in tensors.values():
        if len(source.shape) > 1 and source.dtype in FLOAT_TYPES:
            # Beside blocks, the cache is in bf16: it has fp32's range, and a dot product on many CPUs.
            # An export says what its own cache is.
            is_free = isinstance(source, QuantizedSource) and not is_export
            held = DType.bfloat16 if is_free else FLOAT_TYPES[source.dtype]
            sizes[held] += source.shape[0] * source.shape[1]
    declared = config.text("dtype", "torch_dtype", default="bfloat16")
    stored = sizes.most_common(1)[0][0] if sizes else DType.__members__.get(declared, DType.bfloat16)
    return Precision(stored, stored, as_stored=True)


def _refuse_blocks(tensors: Mapping[str, TensorSource], quantization: str) -> None:
    for name, source in tensors.items():
        if isinstance(source, QuantizedSource):
            raise InvalidArgumentError(
                f"quantization is {quantization!r}, but the model is already quantized ({name!r} is "
                f"{source.encoding.name}), and is never rounded again; leave it out",
                "quantization",
            )


def _saved_precision(saved: SavedQuantization, options: EngineOptions) -> Precision:
    if options.quantization not in (None, saved.quantization):
        raise InvalidArgumentError(
            f"quantization is {options.quantization!r}, but the model is saved in {saved.quantization}; "
            "leave it out, or use the original model",
            "quantization",
        )
    dtype = DType[saved.dtype if options.dtype == "auto" else options.dtype]
    return Precision(dtype, dtype, as_stored=options.dtype == "auto", quantization=DType[saved.quantization])


class Blueprint:
    """Every layer is built, and has declared its weights and its state. No memory is touched yet."""

    def __init__(
        self,
        config: Config,
        stored: Mapping[str, TensorSource],
        options: EngineOptions,
        backend: Backend,
        layout: CacheLayout | None = None,
    ) -> None:
        self.options = options
        self.other_bytes = 0  # of a drafter's weights
        self.pooling = Pooling.of(config)
        if self.pooling.mode and not any(name.endswith("lm_head.weight") for name in stored):
            # A language model that was trained to embed is saved without its head, and never uses one.
            config = Config({**config.raw, "tie_word_embeddings": True})
        self.model = _open(config, options.max_model_len)
        if isinstance(self.model, Encoder) and options.device != "cpu":
            raise InvalidArgumentError(
                f"the model is an encoder ({config.model_type}), which device='cuda' can't run; use device='cpu'",
                "device",
            )
        if (options.max_model_len or 0) > self.model.max_positions:
            raise InvalidArgumentError(
                f"max_model_len is {options.max_model_len}; the model's context is {self.model.max_positions} tokens"
            )
        if saved := SavedQuantization.of(config):
            self.tensors, precision = dict(stored), _saved_precision(saved, options)
        else:
            self.tensors = self.model.canonical(stored)
            if options.adapter is not None:
                assert isinstance(self.model, Decoder | Encoder)  # an export has been refused
                widen = options.dtype != "auto"
                self.tensors = merge_adapter(self.model, self.tensors, Path(options.adapter), widen=widen)
            is_export = isinstance(config, ExportConfig)
            if options.quantization and not is_export:
                _refuse_blocks(self.tensors, options.quantization)
            precision = replace(
                _choose_precision(options.dtype, self.model.config, self.tensors, is_export=is_export),
                quantization=DType[options.quantization] if options.quantization else None,
            )
        precision = replace(precision, quantized_kv=options.kv_cache_dtype == "int8")
        self.weights = Weights(backend, precision, self.tensors)
        self.layout = layout or CacheLayout()
        self.model.declare(Scope(self.weights, self.layout))

    def budget_bytes(self) -> int:
        """By default at most half of the memory that the weights leave."""
        if self.options.cache_memory is not None:
            return int(self.options.cache_memory)
        spare = max(self.weights.backend.available_memory() - self.weights.num_bytes - self.other_bytes, 0)
        longest = self._sufficient_budget(self.options.max_model_len or self.model.max_positions)
        return min(spare // 2, max(_USUAL_BUDGET_BYTES, 2 * longest))

    def limits(self) -> Limits:
        """Without a `max_model_len`, the context is cut to what the budget holds."""
        options = self.options
        length = options.max_model_len or self.model.max_positions
        budget = Budget(self.budget_bytes())
        usable = budget.max_slabs * budget.slab_bytes

        def needed(num_tokens: int) -> int:
            return sequence_bytes(self.layout, budget, num_tokens, options.max_num_batched_tokens)

        fitting = bisect_right(range(1, length + 1), usable, key=needed)
        least = options.max_model_len or min(2, length)
        if fitting < least:
            advice = " or lower max_model_len" if options.max_model_len else ""
            raise InvalidArgumentError(
                f"the cache budget is {budget.limit_bytes} bytes, but one sequence of {least} tokens needs "
                f"{self._sufficient_budget(least)} bytes; raise cache_memory{advice}"
            )
        return Limits(budget.limit_bytes, fitting, fitting < length)

    def _sufficient_budget(self, num_tokens: int) -> int:
        return sufficient_budget(self.layout, num_tokens, self.options.max_num_batched_tokens)
