"""One file a family, found by the config's `model_type`."""

import importlib

from sennit.checkpoint import Config
from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.models.decoder import Decoder

_FAMILIES = {
    "deepseek_v2": "deepseek.DeepseekV2",
    "deepseek_v3": "deepseek.DeepseekV3",
    "gemma2": "gemma.Gemma2",
    "gemma3": "gemma.Gemma3",
    "gemma3_text": "gemma.Gemma3",
    "gemma4": "gemma4.Gemma4",
    "gemma4_text": "gemma4.Gemma4",
    "gemma4_unified": "gemma4.Gemma4Unified",
    "gemma4_unified_text": "gemma4.Gemma4Unified",
    "glm4_moe": "glm.Glm4Moe",
    "glm4_moe_lite": "glm.Glm4MoeLite",
    "gpt2": "gpt2.Gpt2",
    "gpt_oss": "gpt_oss.GptOss",
    "granite": "granite.Granite",
    "granitemoe": "granite.GraniteMoe",
    "granitemoehybrid": "granite.GraniteHybrid",
    "kimi_linear": "kimi_linear.KimiLinear",
    "lfm2": "lfm.Lfm2",
    "lfm2_moe": "lfm.Lfm2Moe",
    "lfm3": "lfm.Lfm3",
    "llama": "llama.Llama",
    "llama4": "llama4.Llama4",
    "llama4_text": "llama4.Llama4",
    "ministral": "mistral.Mistral",
    "ministral3": "mistral.Ministral3",
    "mistral": "mistral.Mistral",
    "mistral3": "mistral.Mistral",
    "mixtral": "mistral.Mixtral",
    "nemotron_h": "nemotron_h.NemotronH",
    "olmo3": "olmo3.Olmo3",
    "phi": "phi.Phi2",
    "phi3": "phi.Phi3",
    "qwen2": "qwen.Qwen2",
    "qwen2_5_vl": "qwen_vl.Qwen2Vl",
    "qwen2_5_vl_text": "qwen_vl.Qwen2Vl",
    "qwen2_vl": "qwen_vl.Qwen2Vl",
    "qwen2_vl_text": "qwen_vl.Qwen2Vl",
    "qwen3": "qwen.Qwen3",
    "qwen3_5": "qwen3_5.Qwen35",
    "qwen3_5_moe": "qwen3_5.Qwen35Moe",
    "qwen3_5_moe_text": "qwen3_5.Qwen35Moe",
    "qwen3_5_text": "qwen3_5.Qwen35",
    "qwen3_moe": "qwen.Qwen3Moe",
    "qwen3_next": "qwen3_5.Qwen3Next",
    "qwen3_vl": "qwen_vl.Qwen3Vl",
    "qwen3_vl_moe": "qwen_vl.Qwen3VlMoe",
    "qwen3_vl_moe_text": "qwen_vl.Qwen3VlMoe",
    "qwen3_vl_text": "qwen_vl.Qwen3Vl",
    "smollm3": "smollm3.SmolLm3",
}
_GENERATIVE = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "Model")
_ENTRY_POINTS = "sennit.families"
_registered: dict[str, type[Decoder]] = {}


def register_family(model_type: str, family: type[Decoder]) -> None:
    """From now on, this process loads the checkpoints of `model_type` with `family`."""
    if not (isinstance(family, type) and issubclass(family, Decoder)):
        raise InvalidArgumentError(
            f"the family for {model_type!r} is {family!r:.60}; expected a subclass of sennit.models.Decoder"
        )
    if model_type in _FAMILIES:
        raise InvalidArgumentError(f"Sennit has its own family for {model_type!r}; choose another model_type")
    _registered[model_type] = family


def _find_family(model_type: str) -> type[Decoder]:
    if model_type in _FAMILIES:
        module, _, name = _FAMILIES[model_type].partition(".")
        family: type[Decoder] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        return family
    if model_type not in _registered:
        from importlib.metadata import entry_points

        installed = entry_points(group=_ENTRY_POINTS)
        if model_type not in installed.names:
            known = ", ".join(sorted({*_FAMILIES, *_registered, *installed.names}))
            raise CheckpointError(f"the architecture (model_type) is {model_type!r}; Sennit supports {known}")
        register_family(model_type, installed[model_type].load())
    return _registered[model_type]


def open_model(config: Config, max_model_len: int | None = None) -> Decoder:
    """The family's model for this config, with no layer built yet."""
    model_type = config.model_type
    if model_type == "mistral3":  # a wrapper around any of Mistral's text models
        model_type = config.text_config().text("model_type", default=model_type)
    family = _find_family(model_type)
    for architecture in config.items("architectures", default=[]):
        if not str(architecture).endswith(_GENERATIVE):
            raise CheckpointError(
                f"the architecture is {architecture!r}; expected a model that generates text"
            )
    return family(config.text_config().with_defaults(**family.defaults), max_model_len)
