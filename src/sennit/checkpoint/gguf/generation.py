"""A GGUF file's sampling defaults and end tokens."""

from typing import Any

from sennit.checkpoint.gguf.metadata import Metadata

_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# A file names at most three end tokens, and often only one. These end a turn or a text in the models that have them.
_END_TEXTS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eom|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|observation|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<eos>",
    "</s>",
    "<EOT>",
    "[EOT]",
    "[EOS]",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# Also HTML tags, and ordinary tokens of some vocabularies.
_AMBIGUOUS_TEXTS = ("</s>", "<eos>")
_CONTROL = 3


def read_generation_config(metadata: Metadata) -> dict[str, Any]:
    """In the spelling of generation_config.json."""
    keys = metadata.section("general.sampling")
    config: dict[str, Any] = {name: keys.number(key) for key, name in _SAMPLING.items() if key in keys}
    if "top_k" in keys:
        config["top_k"] = max(keys.integer("top_k", minimum=-1), 0)
    if config.get("repetition_penalty", 1) != 1:
        keys.require("penalty_last_n", -1, 0)  # the whole context, or nothing
        if keys.integer("penalty_last_n", -1, minimum=-1) == 0:
            del config["repetition_penalty"]
    keys.require("mirostat", 0)
    keys.require("xtc_probability", 0)
    keys.skip("penalty_last_n", "mirostat_tau", "mirostat_eta", "xtc_threshold")
    for key in keys.unread():
        raise keys.refuse(key, "no such key, since Sennit's sampler doesn't apply it")
    if (suppressed := metadata.numbers("tokenizer.ggml.suppress_tokens")) is not None:
        config["suppress_tokens"] = suppressed.tolist()
    return config


def read_token_id(vocabulary: Metadata, role: str) -> int | None:
    """`vocabulary` is the section tokenizer.ggml. Some files write -1, with or without its sign, for none."""
    is_sentencepiece = vocabulary.text("model", "") == "llama"
    default = {"unknown": 0, "bos": 1, "eos": 2}.get(role, -1) if is_sentencepiece else -1
    token_id = vocabulary.number(f"{role}_token_id", default)
    if not isinstance(token_id, int):
        raise vocabulary.refuse(f"{role}_token_id", "an integer")
    limit = len(vocabulary.strings("tokens")) if "tokens" in vocabulary else 2**31
    return token_id if 0 <= token_id < limit else None


def read_end_tokens(vocabulary: Metadata) -> list[int]:
    ids = {read_token_id(vocabulary, role) for role in ("eos", "eot", "eom")}
    if "tokens" in vocabulary:
        tokens = vocabulary.strings("tokens")
        types = vocabulary.numbers("token_type", len(tokens))
        for text in _END_TEXTS:
            if (found := tokens.find(text)) is None:
                continue
            if text not in _AMBIGUOUS_TEXTS or (types is not None and types[found] == _CONTROL):
                ids.add(found)
        if tokens.find("<|call|>") is not None:  # Harmony, in whose replies this divides the messages
            ids.discard(tokens.find("<|end|>"))
    return sorted(token_id for token_id in ids if token_id is not None)
