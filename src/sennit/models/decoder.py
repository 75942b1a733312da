"""What all families share: embedding, blocks, final norm and head."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from sennit.cache.specs import Window
from sennit.checkpoint import Config, TensorSource, to_float32
from sennit.errors import CheckpointError
from sennit.layers.block import Branch, Layer, Stage
from sennit.layers.experts import Experts
from sennit.layers.linear import Embedding, Linear
from sennit.layers.mlp import Mlp, read_activation
from sennit.layers.norm import Norm
from sennit.layers.rotary import Rotary, rope_parameters
from sennit.layers.taps import declare_taps
from sennit.models.names import Named, unstack_experts
from sennit.program import ops
from sennit.program.formats import Activation
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope

MAX_LAYERS = 4096
# Where a multimodal wrapper or a bare model keeps the language model's tensors.
_WRAPPERS = re.compile(r"^(model\.|language_model\.)*")
# Parts that text generation doesn't use.
_UNUSED = re.compile(
    r"^(mtp|visual|vision_(tower|model|embedder)|audio_tower|embed_(vision|audio)|multi_modal_projector)\."
    r"|rotary_emb\.inv_freq$"
)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_COMPARED_ROWS = 1024


def _are_equal(first: TensorSource, second: TensorSource) -> bool:
    if first.shape != second.shape or not first.shape:
        return False
    spans = ((row, row + _COMPARED_ROWS) for row in range(0, first.shape[0], _COMPARED_ROWS))
    return all(
        np.array_equal(to_float32(first.read(*span)), to_float32(second.read(*span)), equal_nan=True)
        for span in spans
    )


def _is_feed_forward(stage: Stage) -> bool:
    return isinstance(stage, Branch) and isinstance(stage.layer, Mlp | Experts)


class Decoder(ABC):
    """A family reads its config in `__init__`, and says in `block` what each layer is made of."""

    # What transformers assumes for keys that a config leaves out.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # Parts of stored names to replace, in order, before `rename`.
    renamed: ClassVar[Mapping[str, str]] = {}
    embedding_scale = 1.0
    has_learned_positions = False
    has_head_bias = False
    has_partial_rotary = False
    logit_cap = 0.0
    logit_scale = 1.0
    mtp_like: int | None = None  # the layer that a stored MTP block is built like, if the family has one
    norm_plus_one = False

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        self.config = config
        self.max_model_len = max_model_len
        self.vocab_size = config.integer("vocab_size")
        self.hidden_size = config.integer("hidden_size")
        self.num_layers = config.integer("num_hidden_layers")
        self.max_positions = config.integer("max_position_embeddings", "model_max_length")
        self.is_tied = config.flag("tie_word_embeddings", default=False)
        self.epsilon = config.positive("rms_norm_eps", default=1e-6)
        if self.num_layers > MAX_LAYERS:
            raise CheckpointError(f"num_hidden_layers is {self.num_layers}; the limit is {MAX_LAYERS}")
        self.require_settings({"is_causal": True})

    @abstractmethod
    def block(self, scope: Scope, index: int) -> Sequence[Stage]: ...

    def norm(self, scope: Scope, width: int | None = None) -> Norm:
        return Norm.rms(scope, width or self.hidden_size, self.epsilon, plus_one=self.norm_plus_one)

    def layer_flags(
        self, key: str, yes: Collection[object], no: Collection[object], default: Callable[[int], bool]
    ) -> list[bool]:
        """Which of two kinds each layer is, from a list in the config or else by a rule."""
        kinds = self.config.items(key, default=None)
        if not kinds:
            return [default(index) for index in range(self.num_layers)]
        if len(kinds) != self.num_layers or not all(kind in (*yes, *no) for kind in kinds):
            raise CheckpointError(
                f"{key} is {kinds!r:.80}; expected {self.num_layers} entries from {[*yes, *no]}"
            )
        return [kind in yes for kind in kinds]

    def read_rotary(self, rope: Config, head_dim: int, *, interleaved: bool = False) -> Rotary:
        """The scaling also sets the context, where it is meant for another length than the config's."""
        may_be_partial = self.has_partial_rotary or rope.text("rope_type", default="") == "proportional"
        if not may_be_partial and (fraction := rope.number("partial_rotary_factor", default=1)) != 1:
            raise CheckpointError(
                f"partial_rotary_factor is {fraction:g}, but this family rotates whole heads; remove the key"
            )
        rope = rope.with_defaults(max_model_len=self.max_model_len)
        rotary = Rotary.from_config(rope, head_dim, interleaved=interleaved)
        self.max_positions = rotary.max_positions or self.max_positions
        return rotary

    def read_layer_rotary(
        self, kind: str, head_dim: int, theta: float, scaling: Mapping[str, Any] | None = None
    ) -> Rotary:
        """From the section of `rope_parameters` for one kind of layer. `theta` is its default."""
        section = {**self.config.section("rope_parameters").section(kind).raw, **(scaling or {})}
        flat = Config({"max_position_embeddings": self.max_positions, "rope_parameters": section})
        return self.read_rotary(rope_parameters(flat, theta), head_dim)

    def window(self, sliding: int = 0, chunk: int = 0) -> Window:
        """A window that the context never outgrows is none, and its pages can be shared without snapshots."""
        window = Window(sliding, chunk)
        return window if window.first_key((self.max_model_len or self.max_positions) - 1) else Window()

    def require_settings(self, settings: Mapping[str, object]) -> None:
        self.config.require(settings)

    def rename(self, name: str, source: TensorSource) -> Named:
        """The declared tensors that one stored tensor holds. Its name starts with `model.` or `lm_head.`."""
        yield from unstack_experts(name, source)

    def canonical(self, stored: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
        """Stored tensors under the names that the layers declare."""
        tensors: dict[str, TensorSource] = {}
        for stored_name, stored_source in stored.items():
            bare = _WRAPPERS.sub("", stored_name)
            if _UNUSED.search(bare):
                continue
            spelled = bare if bare.startswith("lm_head.") else f"model.{bare}"
            for old, new in self.renamed.items():
                spelled = spelled.replace(old, new)
            for name, source in self.rename(spelled, stored_source):
                if tensors.setdefault(name, source) is not source:
                    raise CheckpointError(
                        f"the weights hold {name!r} twice, the second time as {stored_name!r}"
                    )
        if self.is_tied and HEAD in tensors:
            head = tensors.pop(HEAD)
            if tensors.setdefault(EMBEDDING, head) is not head and not _are_equal(tensors[EMBEDDING], head):
                raise CheckpointError(
                    f"tie_word_embeddings is true but {HEAD!r} differs from the embedding; set it to false"
                )
        return tensors

    def declare(self, root: Scope) -> None:
        """Build the layers, which declare their weights and their cache."""
        scope = root / "model"
        self._embedding = Embedding(
            scope, "embed_tokens", self.vocab_size, self.hidden_size, self.embedding_scale
        )
        self._blocks = [self.block(scope / "layers" / index, index) for index in range(self.num_layers)]
        self._final_norm = self.norm(scope / "norm")
        self._positions = (
            Embedding(scope, "embed_positions", self.max_positions, self.hidden_size)
            if self.has_learned_positions
            else None
        )
        head = (
            self._embedding.as_head
            if self.is_tied
            else Linear.fused(root, self.hidden_size, {"lm_head": self.vocab_size})
        )
        self._head = replace(
            head, bias=root.floats("lm_head.bias", self.vocab_size) if self.has_head_bias else None
        )
        self.taps = declare_taps(root, self.num_layers, self.hidden_size)

    def forward(self, recorder: Recorder) -> None:
        hidden = self._embedding(recorder)
        if self._positions is not None:
            self._positions.add_positions(recorder, hidden)
        *block_taps, last_tap, normed_tap = self.taps
        for block, tap in zip(self._blocks, block_taps, strict=True):
            recorder.tap(tap, hidden)
            for stage in block:
                if stage is self._blocks[-1][-1] and _is_feed_forward(stage):
                    recorder.begin_tail(hidden)
                with recorder.temporaries():
                    stage(recorder, hidden)
        recorder.tap(last_tap, hidden)
        recorder.tap(
            normed_tap, hidden, lambda x: self._final_norm(recorder, x, recorder.buffer(self.hidden_size))
        )
        rows = recorder.begin_head(hidden)
        normed = self._final_norm(recorder, rows, self._head.input_buffer(recorder))
        logits = self._head(recorder, normed, scale=self.logit_scale)
        if self.logit_cap:
            recorder.add(
                ops.Map(logits, logits, Activation.tanh, 1 / self.logit_cap, self.logit_cap, label="sample")
            )
        recorder.add(ops.Sample(logits))


class PreNormDecoder(Decoder):
    """The usual block: a mixer and then a feed-forward layer, each after a norm."""

    activation_setting = ("hidden_act", "silu")  # its key and default
    residual_scale = 1.0

    def __init__(self, config: Config, max_model_len: int | None) -> None:
        super().__init__(config, max_model_len)
        self.activation = read_activation(config, *self.activation_setting)
        self.attention_bias = config.flag("attention_bias", default=False)

    @abstractmethod
    def mixer(self, scope: Scope, index: int) -> Layer: ...

    def feed_forward(self, scope: Scope, index: int) -> Layer:
        width, bias = self.config.integer("intermediate_size"), self.config.flag("mlp_bias", default=False)
        return Mlp.gated(scope / "mlp", self.hidden_size, width, self.activation, bias=bias)

    def block(self, scope: Scope, index: int) -> Sequence[Stage]:
        return (
            Branch(self.norm(scope / "input_layernorm"), self.mixer(scope, index), self.residual_scale),
            Branch(
                self.norm(scope / "post_attention_layernorm"),
                self.feed_forward(scope, index),
                self.residual_scale,
            ),
        )
