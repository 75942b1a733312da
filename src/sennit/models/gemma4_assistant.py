"""Gemma 4's assistants: a few layers with queries alone, which read the target's own keys and values."""

import copy
from collections.abc import Mapping

import numpy as np

from sennit.checkpoint import Config, TensorSource
from sennit.errors import CheckpointError
from sennit.layers.block import Layer
from sennit.layers.linear import Linear
from sennit.layers.rotary import Rotary
from sennit.models.decoder import Decoder
from sennit.models.gemma4 import Gemma4, Gemma4Attention
from sennit.models.heads import DraftHead, require_same
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import Window
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope

ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


class _OneAhead(Rotary):
    """Rotates heads as if they were one position later."""

    def __call__(self, recorder: Recorder, heads: Buffer, step: int | None = None) -> None:
        super().__call__(recorder, heads, step)
        turn = np.concatenate([np.cos(self.frequencies), np.sin(self.frequencies)])

        def fill(table: Buffer) -> None:  # a norm with no weight leaves its bias in every row
            recorder.add(ops.Norm(table, table, np.zeros_like(turn), turn, table.width, 1.0, label="rotary"))

        table = recorder.shared((self, "turn"), len(turn), fill)
        recorder.add(ops.Rotate(heads, table, step or self.head_dim, interleaved=self.interleaved))


class _Layers(Gemma4):
    """A query belongs to the last token, which the target hasn't stored yet. So a step runs at the position
    before it, and the rotation and the window make up for that.
    """

    target: Gemma4

    def rotary(self, index: int) -> Rotary:
        rotary = super().rotary(index)
        if not isinstance(rotary, _OneAhead):
            rotary = self._rotaries[self.is_full[index], self.heads[index].dim] = _OneAhead(**vars(rotary))
        return rotary

    def mixer(self, scope: Scope, index: int) -> Layer:
        is_full, heads = self.is_full[index], self.heads[index]
        if is_full not in self.target._last_caches:
            raise CheckpointError(
                "it has a sliding layer, and the model has none; use the model's own assistant"
            )
        cache = copy.copy(self.target._last_caches[is_full])
        require_same(f"head size in layer {index}", heads.dim, cache._layout.key_dim)
        require_same(f"number of key heads in layer {index}", heads.kv, cache._layout.heads)
        if cache._window.sliding:
            require_same("window", self.config.integer("sliding_window", minimum=2), cache._window.sliding)
            cache._window = Window(cache._window.sliding - 1)
        return Gemma4Attention(scope / "self_attn", self, index, cache)


class Gemma4Assistant(DraftHead):
    """It scores every token. `use_ordered_embeddings` would pick some clusters of the same logits."""

    reads_target_cache = True

    def __init__(self, target: Decoder, config: Config) -> None:
        super().__init__(target)
        if not isinstance(target, Gemma4):
            raise CheckpointError(f"it assists Gemma 4, and the model is {target.config.model_type!r}")
        text = config.text_config().with_defaults(**Gemma4.defaults)
        self._model = model = _Layers(Config({**text.raw, "num_kv_shared_layers": 0}), None)
        model.target, model._inputs = target, None
        require_same("vocabulary", model.vocab_size, target.vocab_size)
        require_same(
            "backbone_hidden_size", config.integer("backbone_hidden_size", default=1536), target.hidden_size
        )

    def canonical(self, stored: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
        used = {name: source for name, source in stored.items() if not name.startswith("masked_embedding.")}
        tensors = self._model.canonical(used)
        if "lm_head.weight" in tensors:  # its own embedding serves only as an output head
            tensors.pop("model.embed_tokens.weight", None)
        return tensors

    def declare(self, root: Scope) -> None:
        model, scope, width = self._model, root / "model", self.target.hidden_size
        self._narrow = Linear.fused(scope, 2 * width, {"pre_projection": model.hidden_size})
        self._stages = [
            stage
            for index in range(model.num_layers)
            for stage in model.block(scope / "layers" / index, index)
        ]
        self._final_norm = model.norm(scope / "norm")
        self._widen = Linear.fused(scope, model.hidden_size, {"post_projection": width})
        name = "model.embed_tokens" if model.is_tied else "lm_head"
        self.output = Linear.fused(root, model.hidden_size, {name: model.vocab_size})

    def advance(self, recorder: Recorder, state: Buffer) -> tuple[Buffer, Buffer]:
        both, parts = self._narrow.input_buffer(recorder), (self.target._embedding(recorder), state)
        for part, half in zip(parts, both.split([state.width] * 2), strict=True):
            recorder.add(ops.Map(part, half, label="cast"))
        hidden = self._narrow(recorder, both)
        for stage in self._stages:
            with recorder.temporaries():
                stage(recorder, hidden)
        self._final_norm(recorder, hidden, hidden)
        return hidden, self._widen(recorder, hidden)
