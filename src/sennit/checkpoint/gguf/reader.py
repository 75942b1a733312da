"""A model in a GGUF file, as a config, tensors and a tokenizer in transformers' spelling."""

from pathlib import Path
from typing import Any

from sennit.checkpoint.config import Config
from sennit.checkpoint.gguf.architectures import ARCHITECTURES, Architecture
from sennit.checkpoint.gguf.conversion import Conversion
from sennit.checkpoint.gguf.encoders import CLASSIFIER, read_pooling
from sennit.checkpoint.gguf.generation import read_end_tokens, read_generation_config
from sennit.checkpoint.gguf.metadata import Metadata
from sennit.checkpoint.gguf.model_keys import ModelKeys
from sennit.checkpoint.gguf.rotary import ROTARY_TENSORS
from sennit.checkpoint.gguf.shards import read_shards
from sennit.checkpoint.gguf.storage import list_sources
from sennit.checkpoint.tensor import TensorSource
from sennit.errors import CheckpointError

_OTHER_CONTENTS = {
    "mmproj": "a vision or audio projector",
    "adapter": "an adapter",
    "imatrix": "an importance matrix",
}


class GgufReader:
    """Opens a single file or any shard. Only a few tiny tensors, which act as settings, are read at once."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.folder = path.absolute().parent
        self._paths, header = read_shards(path.absolute())
        self.tokenizer_source = metadata = header.metadata
        architecture = _find_architecture(metadata)
        model = ModelKeys(header, metadata.text("general.architecture"))
        pooling = read_pooling(model)
        self.config = Config(architecture.settings(model) | (pooling.as_settings() if pooling else {}))
        model.refuse_unread()
        self.generation_config = read_generation_config(metadata)
        self._stored = {name: tensor for name, tensor in header.tensors.items() if name not in ROTARY_TENSORS}
        if pooling and pooling.yes_minus_no:
            del self._stored[CLASSIFIER]
        self._conversion = Conversion(metadata.name, architecture, self.config, model.num_blocks)

    def files(self) -> list[Path]:
        return list(self._paths)

    def end_token_settings(self) -> dict[str, Any]:
        return {"the GGUF file": read_end_tokens(self.tokenizer_source.section("tokenizer.ggml"))}

    def tensors(self) -> dict[str, TensorSource]:
        """Every tensor of the model by transformers' name, not yet in memory."""
        return self._conversion.undo(list_sources(self._stored, self._conversion.own_scales))


def _find_architecture(metadata: Metadata) -> Architecture:
    is_projector = metadata.text("general.architecture", "") == "clip"
    contents = "mmproj" if is_projector else metadata.text("general.type", "model")
    if contents in _OTHER_CONTENTS:
        raise CheckpointError(
            f"{metadata.name} is {_OTHER_CONTENTS[contents]}; expected a language model. "
            "Pass the file of the model that it belongs to."
        )
    if metadata.section("prism.hadamard").unread():
        raise CheckpointError(
            f"{metadata.name} has prism.hadamard keys: its weights expect rotated inputs, "
            "which Sennit doesn't compute. Use another file of the model."
        )
    name = metadata.text("general.architecture")
    if name not in ARCHITECTURES:
        raise CheckpointError(
            f"{metadata.name} has the architecture {name!r:.60}; Sennit supports {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]
