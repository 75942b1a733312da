"""One file a family, found by the config's `model_type`."""

import importlib

from sennit.checkpoint import Config
from sennit.errors import CheckpointError
from sennit.models.decoder import Decoder

_FAMILIES = {
    "gemma2": "gemma.Gemma2",
    "gemma3": "gemma.Gemma3",
    "gemma3_text": "gemma.Gemma3",
    "gpt2": "gpt2.Gpt2",
    "granite": "granite.Granite",
    "granitemoehybrid": "granite.GraniteHybrid",
    "kimi_linear": "kimi_linear.KimiLinear",
    "llama": "llama.Llama",
    "llama4": "llama4.Llama4",
    "llama4_text": "llama4.Llama4",
    "ministral": "mistral.Mistral",
    "mistral": "mistral.Mistral",
    "phi": "phi.Phi2",
    "phi3": "phi.Phi3",
    "qwen2": "qwen.Qwen2",
    "qwen3": "qwen.Qwen3",
    "qwen3_5": "qwen3_5.Qwen35",
    "qwen3_5_moe": "qwen3_5.Qwen35Moe",
    "qwen3_5_moe_text": "qwen3_5.Qwen35Moe",
    "qwen3_5_text": "qwen3_5.Qwen35",
    "qwen3_moe": "qwen.Qwen3Moe",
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
