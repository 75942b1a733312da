"""Multi-token prediction: the block that Qwen3.5, Qwen3-Next, GLM and DeepSeek store after their last one."""

import re
from collections.abc import Mapping

from sennit.checkpoint import TensorSource
from sennit.layers.linear import Linear
from sennit.models.decoder import Decoder
from sennit.models.heads import DraftHead
from sennit.program.buffers import Buffer
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope

_WRAPPERS = r"(?:model\.|language_model\.)*"
_BLOCK, _OUTPUT = "layers.0.", "draft_output"
# What GLM and DeepSeek keep in the block, under Qwen's names. They also keep copies of the target's tables.
_AROUND_THE_BLOCK = {
    "eh_proj.weight": "fc.weight",
    "enorm.weight": "pre_fc_norm_embedding.weight",
    "hnorm.weight": "pre_fc_norm_hidden.weight",
    "shared_head.norm.weight": "norm.weight",
}
_COPIES = ("embed_tokens.weight", "shared_head.head.weight")


def find_mtp(target: Decoder, stored: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
    """The first such block's tensors, by their names within Qwen's `mtp`. Empty if there is none."""
    if target.mtp_like is None:
        return {}
    apart = re.compile(rf"{_WRAPPERS}mtp\.(?!layers\.[1-9])(.+)")
    after_the_last = re.compile(rf"{_WRAPPERS}layers\.{target.num_layers}\.(.+)")
    found = {}
    for name, source in stored.items():
        if match := apart.fullmatch(name):
            found[match[1]] = source
        elif (match := after_the_last.fullmatch(name)) and match[1] not in _COPIES:
            found[_AROUND_THE_BLOCK.get(match[1], _BLOCK + match[1])] = source
    return found


class Mtp(DraftHead):
    """state = norm(block(fc([norm(embedding), norm(state)]))), and the target's output head gives the logits."""

    def __init__(self, target: Decoder, target_tensors: Mapping[str, TensorSource]) -> None:
        super().__init__(target)
        # Most of a guess's time goes to reading the output head, so one in floats is worth a quantized copy.
        name = "model.embed_tokens.weight" if target.is_tied else "lm_head.weight"
        self._copied = None if target._head.matrix.dtype.is_quantized else target_tensors[name]

    def canonical(self, stored: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
        copy = {} if self._copied is None else {f"{_OUTPUT}.weight": self._copied}
        return self.target.canonical(stored) | copy

    def declare(self, root: Scope) -> None:
        target, scope = self.target, root / "model"
        assert target.mtp_like is not None
        hidden = target.hidden_size
        self._norms = [target.norm(scope / f"pre_fc_norm_{part}") for part in ("embedding", "hidden")]
        self._join = Linear.fused(scope, 2 * hidden, {"fc": hidden})
        self._block = target.block(scope / "layers" / 0, target.mtp_like)
        self._final_norm = target.norm(scope / "norm")
        self.output = (
            target._head if self._copied is None else Linear.fused(root, hidden, {_OUTPUT: target.vocab_size})
        )

    def advance(self, recorder: Recorder, state: Buffer) -> tuple[Buffer, Buffer]:
        both, parts = self._join.input_buffer(recorder), (self.target._embedding(recorder), state)
        for norm, part, half in zip(self._norms, parts, both.split([state.width] * 2), strict=True):
            norm(recorder, part, half)
        hidden = self._join(recorder, both)
        for stage in self._block:
            with recorder.temporaries():
                stage(recorder, hidden)
        self._final_norm(recorder, hidden, hidden)
        return hidden, hidden
