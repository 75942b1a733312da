"""EAGLE-3, as speculators saves it: a layer that reads the next token beside a blend of the target's layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from sennit.checkpoint import Config, TensorSource
from sennit.errors import CheckpointError
from sennit.layers.attention import Attention
from sennit.layers.block import Branch, Layer
from sennit.layers.linear import Linear, Residual
from sennit.models import open_model
from sennit.models.decoder import Decoder
from sennit.models.heads import DraftHead, require_same
from sennit.models.llama import Llama
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import Window
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope

_LAYER_TYPES = ("llama", "qwen3")
_TRAINING_ONLY = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3(DraftHead):
    """The target stores the blend. Its own layers are those of a small Llama or Qwen3."""

    def __init__(self, target: Decoder, config: Config) -> None:
        super().__init__(target)
        self._config, layers = config, config.section("transformer_layer_config")
        self._type = layers.text("model_type", default="qwen3")
        if self._type not in _LAYER_TYPES:
            raise CheckpointError(f"its layers are {self._type!r:.40}; expected {' or '.join(_LAYER_TYPES)}")
        # Windows are the head's own matter, whatever the type of its layers.
        plain = {
            "model_type": self._type,
            "layer_types": None,
            "use_sliding_window": False,
            "architectures": None,
        }
        model = open_model(Config({**layers.raw, **plain}))
        assert isinstance(model, Llama)
        self._model = model
        kinds = layers.items("layer_types", default=[])
        self._windows = [
            target.window(sliding=layers.integer("sliding_window"))
            if kinds[index : index + 1] == ["sliding_attention"]
            else Window()
            for index in range(model.num_layers)
        ]
        require_same("vocabulary", model.vocab_size, target.vocab_size)
        for width in (model.hidden_size, config.integer("target_hidden_size", default=target.hidden_size)):
            require_same("hidden size", width, target.hidden_size)
        self._vocab_size = config.integer("draft_vocab_size", default=32000)
        last = target.num_layers
        self._points: list[int] = config.items(_LAYER_IDS, default=[]) or [2, last // 2, last - 3]
        if not all(type(point) is int and 0 <= point <= last for point in self._points):
            raise CheckpointError(
                f"{_LAYER_IDS} is {self._points!r:.60}; expected the model's layers, 0 to {last}"
            )

    def canonical(self, stored: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
        tensors = {name: source for name, source in stored.items() if name not in _TRAINING_ONLY}
        offsets = tensors.pop("d2t", None)
        if self._vocab_size != self.target.vocab_size:
            self.token_ids = self._read_token_ids(offsets)
        self._has_embedding = "embed_tokens.weight" in tensors
        return tensors

    def declare(self, root: Scope) -> None:
        config, model, hidden = self._config, self._model, self._model.hidden_size
        count = len(self._points)
        self._table = self.target._embedding.as_head.matrix
        if self._has_embedding:
            self._table = Linear.fused(root, hidden, {"embed_tokens": model.vocab_size}).matrix
        has_joint_norm, has_own_norms = (
            config.flag(key, default=False) for key in ("norm_before_fc", "fc_norm")
        )
        self._joint_norm = model.norm(root / "input_norm", count * hidden) if has_joint_norm else None
        self._own_norms = [model.norm(root / "fc_norm" / index) for index in range(count * has_own_norms)]
        self._blend = Linear.fused(root, count * hidden, {"fc": hidden})

        first = root / "layers" / 0
        self._input_norms = [model.norm(first / name) for name in ("input_layernorm", "hidden_norm")]
        self._attention = self._mixer(first, 0, 2 * hidden)
        self._branches = [self._feed_forward(first, 0)]
        for index in range(1, model.num_layers):
            scope = root / "layers" / index
            self._branches.append(
                Branch(model.norm(scope / "input_layernorm"), self._mixer(scope, index, hidden))
            )
            self._branches.append(self._feed_forward(scope, index))
        self._final_norm = model.norm(root / "norm")
        self.output = Linear.fused(root, hidden, {"lm_head": self._vocab_size})
        self._norms_residual = config.flag("norm_before_residual", default=False)
        self._norms_output = config.flag("norm_output", default=False)

    def observe(self, recorder: Recorder, point: int, hidden: Buffer) -> Buffer | None:
        count = len(self._points)
        joined = recorder.shared(self, count * hidden.width, lambda _: None)
        parts: Sequence[Buffer] = joined.split([hidden.width] * count)
        for index in (index for index in range(count) if self._points[index] == point):
            if self._own_norms:
                self._own_norms[index](recorder, hidden, parts[index])
            else:
                recorder.add(ops.Map(hidden, parts[index], label="tap"))
        if point != max(self._points):
            return None
        if self._joint_norm is not None:
            self._joint_norm(recorder, joined, joined)
        return self._blend(recorder, joined)

    def prepare(self, recorder: Recorder, stored: Buffer) -> None:
        """The blend is the state."""

    def advance(self, recorder: Recorder, state: Buffer) -> tuple[Buffer, Buffer]:
        embedded, both = recorder.buffer(state.width), self._attention.entry.input_buffer(recorder)
        recorder.add(ops.Embed(self._table, embedded))
        for norm, part, half in zip(
            self._input_norms, (embedded, state), both.split([state.width] * 2), strict=True
        ):
            norm(recorder, part, half)
        if self._norms_residual:
            self._input_norms[1](recorder, state, state)
        self._attention(recorder, both, Residual(state))
        for branch in self._branches:
            with recorder.temporaries():
                branch(recorder, state)
        normed = self._final_norm(recorder, state, recorder.buffer(state.width))
        return normed, normed if self._norms_output else state

    def _mixer(self, scope: Scope, index: int, inputs: int) -> Layer:
        model = self._model
        return Attention(
            scope / "self_attn",
            replace(model.heads, inputs=inputs),
            model.rotary,
            bias=model.attention_bias,
            head_norm=model.norm if self._type == "qwen3" else None,
            window=self._windows[index],
        )

    def _feed_forward(self, scope: Scope, index: int) -> Branch:
        return Branch(
            self._model.norm(scope / "post_attention_layernorm"), self._model.feed_forward(scope, index)
        )

    def _read_token_ids(self, offsets: TensorSource | None) -> list[int]:
        if offsets is not None and offsets.shape == (self._vocab_size,) and offsets.dtype.kind in "iu":
            ids = np.arange(self._vocab_size) + offsets.read().astype(np.int64)
            if ids.min() >= 0 and ids.max() < self.target.vocab_size:
                return [int(token) for token in ids]
        raise CheckpointError(
            f"its d2t is missing or damaged; expected {self._vocab_size} integers that lead to "
            f"the model's {self.target.vocab_size} tokens"
        )
