"""The settings of GGUF files that embed or rerank."""

from sennit.checkpoint.gguf.model_keys import ModelKeys, Settings
from sennit.checkpoint.pooling import Pooling
from sennit.checkpoint.tensor import to_float32
from sennit.errors import CheckpointError

CLASSIFIER = "cls.output.weight"
_NO_POOLING, _RANK = 0, 4
_MODES = {1: "mean", 2: "first", 3: "last"}  # by pooling_type


def bert(model: ModelKeys) -> Settings:
    """Also RoBERTa and XLM-RoBERTa, whose table of positions the converter cuts to start at 0."""
    if CLASSIFIER in model.tensors and "cls.weight" not in model.tensors:
        raise CheckpointError(
            f"{model.keys.name} is a reranker without its pooler, which llama.cpp's converter drops from BERT, "
            "so its scores would be wrong. Use the model's safetensors files."
        )
    return _encoder(model, "bert")


def nomic_bert(model: ModelKeys) -> Settings:
    return _encoder(model, "nomic_bert") | model.rotated_heads()


def _encoder(model: ModelKeys, model_type: str) -> Settings:
    keys, tensors = model.keys, model.tensors
    keys.require("attention.value_length", model.head_dim)
    keys.skip("classifier.output_labels")
    settings = model.common(model_type, is_causal=False) | {
        "head_dim": model.head_dim,
        "layer_norm_eps": keys.positive("attention.layer_norm_epsilon"),
    }
    if (types := tensors.get("token_types.weight")) is not None:
        settings["type_vocab_size"] = types.shape[0] if len(types.shape) > 1 else 1
    if (classifier := tensors.get(CLASSIFIER)) is not None:
        settings["architectures"] = ["BertForSequenceClassification"]
        settings["num_labels"] = classifier.shape[0] if len(classifier.shape) > 1 else 1
    return settings


def read_pooling(model: ModelKeys) -> Pooling | None:
    """A file doesn't say whether its vectors are normalized. llama-server normalizes them all."""
    keys = model.keys
    keys.require("pooling_type", _NO_POOLING, *_MODES, _RANK)
    kind = keys.integer("pooling_type", _NO_POOLING, minimum=0)
    if kind in _MODES:
        return Pooling(mode=_MODES[kind], normalize=True)
    if kind != _RANK or keys.prefix != "qwen3.":
        return None
    # The converter keeps two rows of the head, and from an untied head no others.
    if keys.strings("classifier.output_labels").decode() != ["yes", "no"]:
        raise keys.refuse("classifier.output_labels", "yes and no")
    head = model.tensors.get(CLASSIFIER)
    if head is None or head.shape != (2, model.hidden_size):
        raise CheckpointError(
            f"{keys.name} is a reranker, but has no {CLASSIFIER} of shape [2, {model.hidden_size}]. "
            "Convert the model again."
        )
    yes, no = to_float32(head.source().read())
    return Pooling(yes_minus_no=(yes - no).tolist())
