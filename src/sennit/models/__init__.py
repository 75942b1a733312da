"""One file a family, found by the config's `model_type`."""

import importlib

from sennit.checkpoint import Config
from sennit.errors import CheckpointError
from sennit.models.decoder import Decoder

_FAMILIES = {
    "granite": "granite.Granite",
    "granitemoehybrid": "granite.GraniteHybrid",
    "kimi_linear": "kimi_linear.KimiLinear",
    "llama": "llama.Llama",
    "qwen3_5": "qwen3_5.Qwen35",
    "qwen3_5_moe": "qwen3_5.Qwen35Moe",
    "qwen3_5_moe_text": "qwen3_5.Qwen35Moe",
    "qwen3_5_text": "qwen3_5.Qwen35",
    "qwen3_next": "qwen3_5.Qwen3Next",
}
_GENERATIVE = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "Model")


def open_model(config: Config, max_model_len: int | None = None) -> Decoder:
    """The family's model for this config, with no layer built yet."""
    if config.model_type not in _FAMILIES:
        raise CheckpointError(
            f"the architecture (model_type) is {config.model_type!r}; Sennit supports {', '.join(sorted(_FAMILIES))}"
        )
    for architecture in config.items("architectures", default=[]):
        if not str(architecture).endswith(_GENERATIVE):
            raise CheckpointError(
                f"the architecture is {architecture!r}; expected a model that generates text"
            )
    module, _, name = _FAMILIES[config.model_type].partition(".")
    family: type[Decoder] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return family(config.text_config().with_defaults(**family.defaults), max_model_len)
