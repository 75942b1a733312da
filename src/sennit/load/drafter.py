"""A drafter as further programs beside a model's own: a small model, or a head on its hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from sennit.cache.manager import CacheManager
from sennit.cache.specs import CacheLayout, FeedSpec
from sennit.checkpoint import Checkpoint, TensorSource
from sennit.checkpoint.quantized import SavedQuantization
from sennit.checkpoint.tensor import QuantizedSource
from sennit.errors import CheckpointError, SennitError
from sennit.load.blueprint import Blueprint
from sennit.load.calibration import measure_importance
from sennit.models.decoder import Decoder
from sennit.models.eagle3 import Eagle3
from sennit.models.encoder import Encoder
from sennit.models.gemma4_assistant import ASSISTANT_TYPES, Gemma4Assistant
from sennit.models.heads import DraftHead, require_same
from sennit.models.mtp import Mtp, find_mtp
from sennit.program import ops
from sennit.program.buffers import Buffer, CacheSlice, Storage
from sennit.program.formats import DType
from sennit.program.program import Program, Work
from sennit.program.protocols import Backend, Executor
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope
from sennit.weights.weights import Weights

# The most rows of one pass. A stream waits for no more than this while the drafter reads a long prompt.
DRAFTER_ROWS = 256
# A drafter's rounding can't change a result, so it gets the fastest format.
QUANTIZATION: str | None = "int4"
_OUTPUT_ROWS = "output rows"


@dataclass(frozen=True)
class LoadedDrafter:
    # "first" reads a sequence's own tokens, "later" one that it has guessed, and "sample" follows either.
    executors: Mapping[str, Executor]
    layout: CacheLayout
    work: Work  # of one guess
    weights: Weights
    max_positions: int
    is_recurrent: bool
    feed_track: int | None  # for a head: the target's track of hidden states
    num_target_outputs: int  # for an assistant: how many outputs' hidden states a step of the target leaves
    token_ids: list[int] | None  # the target's id for each logit, unless they are the same


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Says that an error is the drafter's, and not the model's."""
    try:
        yield
    except (SennitError, ValueError, TypeError, MemoryError, OverflowError) as error:
        raise CheckpointError(f"{subject} can't be used: {error}") from error


class DrafterDesign(ABC):
    """Its layers have declared their weights and their cache. No memory is touched yet."""

    weights: Weights
    tensors: Mapping[str, TensorSource]
    layout: CacheLayout
    max_positions: int
    feed: CacheSlice | None = None
    num_target_outputs = 0
    token_ids: list[int] | None = None
    deciding: tuple[
        tuple[str, str], ...
    ] = ()  # what the target's cache now depends on, beside its own options

    def __init__(self, subject: str) -> None:
        self.subject = subject

    def target_recorder(self, backend: Backend, max_rows: int) -> Recorder:
        return Recorder(backend, max_rows)

    @abstractmethod
    def record(self, recorder: Recorder) -> tuple[tuple[ops.Op, ...], tuple[ops.Op, ...]]:
        """Record one guess. Returns the ops to put before it in the first pass, and in the later ones."""

    def load(self, cache: CacheManager) -> LoadedDrafter:
        backend = self.weights.backend
        recorder = Recorder(backend, DRAFTER_ROWS, "draft")
        with blaming(self.subject):
            first, later = self.record(recorder)
            whole = recorder.program()
            body, sampling = _cut_before_head(whole)
            executors = {
                name: backend.compile(program, cache.memories)
                for name, program in (("first", replace(body, body=first + body.body)), ("sample", sampling))
            }
            executors["later"] = (
                backend.compile(replace(body, body=later + body.body), cache.memories)
                if later
                else executors["first"]
            )
            self.weights.load(self.tensors)
        return LoadedDrafter(
            executors=executors,
            layout=self.layout,
            work=Work.of(whole),
            weights=self.weights,
            max_positions=self.max_positions,
            is_recurrent="acceptance" in recorder.programs(),
            feed_track=None if self.feed is None else self.feed.track,
            num_target_outputs=self.num_target_outputs,
            token_ids=self.token_ids,
        )


def _cut_before_head(whole: Program) -> tuple[Program, Program]:
    """The body, and a program that samples from picked rows of its result, at positions of its own."""
    gather, *head = whole.head
    assert isinstance(gather, ops.GatherOutputs)
    body = tuple(op for op in whole.body if not isinstance(op, ops.Tap | ops.BeginTail))
    width = gather.x.width
    hidden: dict[Hashable, Buffer] = {"hidden": gather.x}
    picked = Buffer(Storage("draft outputs", whole.head_rows, width, gather.x.dtype), 0, width)
    return (
        Program(whole.max_rows, body, inputs=whole.inputs, outputs={**whole.outputs, **hidden}),
        Program(
            whole.head_rows,
            (ops.GatherPicked(gather.x, picked, label="gather"),),
            (replace(gather, x=picked), *head),
            whole.head_rows,
            inputs=hidden,
        ),
    )


class _SmallModel(DrafterDesign):
    def __init__(self, subject: str, target: Blueprint, checkpoint: Checkpoint) -> None:
        super().__init__(subject)
        config, stored, backend = checkpoint.config, checkpoint.tensors(), target.weights.backend
        has_blocks = any(isinstance(source, QuantizedSource) for source in stored.values())
        quantization = None if has_blocks or SavedQuantization.of(config) else QUANTIZATION
        options = replace(target.options, quantization=quantization, max_model_len=None, adapter=None)
        own = Blueprint(config, stored, options, backend, target.layout.beside())
        if isinstance(own.model, Encoder) or isinstance(target.model, Encoder):
            raise CheckpointError("it or the model is an encoder; expected two models that generate text")
        require_same("vocabulary", own.model.vocab_size, target.model.vocab_size)
        self._model, self.weights, self.tensors, self.layout = own.model, own.weights, own.tensors, own.layout
        self.max_positions = own.model.max_positions
        if quantization:
            self.weights.calibrate = partial(measure_importance, own.model, own.layout, backend)

    def record(self, recorder: Recorder) -> tuple[tuple[ops.Op, ...], tuple[ops.Op, ...]]:
        self._model.forward(recorder)
        return (), ()


class _FeedingRecorder(Recorder):
    """Adds to the target's program what a head needs of it. That comes before any tap at which a step may end."""

    def __init__(self, backend: Backend, max_rows: int, head: DraftHead, feed: CacheSlice | None) -> None:
        super().__init__(backend, max_rows)
        self._draft_head, self._feed = head, feed
        self._points = {pages: point for point, pages in enumerate(head.target.taps[:-1])}

    def tap(
        self, pages: CacheSlice, hidden: Buffer, prepare: Callable[[Buffer], Buffer] | None = None
    ) -> None:
        point = self._points.get(pages)
        if self._feed and point is not None and (rows := self._draft_head.observe(self, point, hidden)):
            super().tap(self._feed, rows)
        super().tap(pages, hidden, prepare)

    def begin_head(self, hidden: Buffer) -> Buffer:
        rows = self.outputs[_OUTPUT_ROWS] = super().begin_head(hidden)
        return rows


class _Head(DrafterDesign):
    def __init__(
        self,
        subject: str,
        target: Blueprint,
        head: DraftHead,
        stored: Mapping[str, TensorSource],
        identity: str,
    ) -> None:
        super().__init__(subject)
        self._head, self.tensors = head, head.canonical(stored)
        precision = replace(
            target.weights.precision, quantization=DType[QUANTIZATION] if QUANTIZATION else None
        )
        self.weights = Weights(target.weights.backend, precision, self.tensors)
        if not head.reads_target_cache:
            self.feed = target.layout.declare(FeedSpec.of_width(target.model.hidden_size))
            self.deciding = (("draft head", identity),)
        self.layout = target.layout.beside()
        head.declare(Scope(self.weights, self.layout))
        self.max_positions, self.token_ids = target.model.max_positions, head.token_ids

    def target_recorder(self, backend: Backend, max_rows: int) -> Recorder:
        self._target = _FeedingRecorder(backend, max_rows, self._head, self.feed)
        return self._target

    def record(self, recorder: Recorder) -> tuple[tuple[ops.Op, ...], tuple[ops.Op, ...]]:
        head, width = self._head, self._head.target.hidden_size
        state, carried = recorder.buffer(width), recorder.buffer(width)
        entry = Recorder(self.weights.backend, DRAFTER_ROWS, "draft entry")
        if self.feed is not None:
            entry.add(ops.GatherStored(self.feed, state))
        else:
            outputs = recorder.inputs[_OUTPUT_ROWS] = self._target.outputs[_OUTPUT_ROWS]
            self.num_target_outputs = outputs.storage.rows
            entry.add(ops.GatherPicked(outputs, state, label="gather"))
        head.prepare(entry, state)

        rows, next_state = head.advance(recorder, state)
        recorder.add(ops.Map(next_state, carried, label="gather"))
        recorder.outputs["state"] = carried
        recorder.add(ops.Sample(head.output(recorder, recorder.begin_head(rows))))
        return entry.program().body, (ops.GatherPicked(carried, state, label="gather"),)


@dataclass(frozen=True)
class DraftSource:
    """Where a drafter may come from: `draft_model`, or else the tensors that the model's own files hold."""

    checkpoint: Checkpoint | None
    own_tensors: Mapping[str, TensorSource]

    def design(self, target: Blueprint) -> DrafterDesign | None:
        """Adds the drafter's tracks to the target's layout."""
        checkpoint = self.checkpoint
        subject = "the model's MTP head" if checkpoint is None else f"the draft model {checkpoint.name}"
        with blaming(subject):
            design = (
                self._own_head(subject, target) if checkpoint is None else _other(subject, target, checkpoint)
            )
            if design is not None:
                design.weights.check(design.tensors)
                needed = design.weights.num_bytes + target.weights.num_bytes
                if needed > (available := target.weights.backend.available_memory()):
                    raise CheckpointError(
                        f"it and the model need {needed} bytes, and {available} are available"
                    )
                target.other_bytes = design.weights.num_bytes
                target.limits()
        return design

    def _own_head(self, subject: str, target: Blueprint) -> DrafterDesign | None:
        model = target.model
        if not isinstance(model, Decoder) or not (stored := find_mtp(model, self.own_tensors)):
            return None
        return _Head(subject, target, Mtp(model, target.tensors), stored, "mtp")


def _other(subject: str, target: Blueprint, checkpoint: Checkpoint) -> DrafterDesign:
    config, model = checkpoint.config, target.model
    kind = config.text("speculators_model_type", default=None)
    if kind not in (None, "eagle3"):
        raise CheckpointError(f"its speculators_model_type is {kind!r:.40}; Sennit supports 'eagle3'")
    if kind is None and config.text("model_type", default="") not in ASSISTANT_TYPES:
        return _SmallModel(subject, target, checkpoint)
    if not isinstance(model, Decoder):
        raise CheckpointError(
            "it is a head, which needs a decoder from safetensors or GGUF; use a small model"
        )
    head = (Eagle3 if kind else Gemma4Assistant)(model, config)
    return _Head(subject, target, head, checkpoint.tensors(), checkpoint.identity())
