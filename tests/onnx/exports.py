"""Tiny models exported by onnxruntime-genai's real builder, and calls of their graphs."""

import functools
import json
import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx

from tests.onnx.nodes import peer_session
from tests.support.checkpoints import random_model, save

_SCRATCH = tempfile.TemporaryDirectory(prefix="sennit-exports-")  # removed at exit
# onnxruntime takes only some head sizes, so these are rounder than the families' own.
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
_EPSILON = {"layer_norm_eps": 1e-6}  # what the builder writes for Phi-2, whatever its config says
SHORT_CONTEXT = 64
_LONGROPE = {
    **dict.fromkeys(("type", "rope_type"), "longrope"),
    "short_factor": [1 + index / 4 for index in range(8)],
    "long_factor": [1.0 + index for index in range(8)],
}
MODELS = {
    "llama": ("llama", {"intermediate_size": 109}),
    "llama-tied": (
        "llama",
        {"tie_word_embeddings": True, "hidden_size": 128, "intermediate_size": 64, "mlp_bias": True},
    ),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3", {}),
    "phi2": (
        "phi2",
        {"hidden_size": 160, "num_attention_heads": 2, "head_dim": 80, "qk_layernorm": False, **_EPSILON},
    ),
    "phi3": ("phi3", {"max_position_embeddings": 2048, "rope_scaling": None}),
    "phi3-long": ("phi3", {"original_max_position_embeddings": SHORT_CONTEXT, "rope_scaling": _LONGROPE}),
}


def build(source, folder, precision, *options):
    from onnxruntime_genai.models import builder

    arguments = (None, str(source), str(folder), precision, "cpu", tempfile.mkdtemp(dir=_SCRATCH.name))
    settings = builder.parse_extra_options(*arguments, ["hf_token=false", *options])
    config = settings["hf_details"]["hf_config"]
    if config.model_type == "gemma3_text":  # the builder reads transformers 4's spelling
        config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
        config.rope_parameters = config.rope_parameters["full_attention"]
    logging.disable(logging.WARNING)
    try:
        builder.create_model(*arguments, **settings)
    finally:
        logging.disable(logging.NOTSET)
    return folder


@functools.cache
def source(model):
    family, overrides = MODELS[model]
    return save(random_model(family, **_SIZES | overrides), Path(tempfile.mkdtemp(dir=_SCRATCH.name)))


@functools.cache
def export(model="llama", precision="fp32", *options):
    """A folder that all tests share. Change only an `edited` copy of it."""
    return build(source(model), Path(tempfile.mkdtemp(dir=_SCRATCH.name)), precision, *options)


def edited(original, folder, change=lambda graph: None):
    shutil.copytree(original, folder, dirs_exist_ok=True)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    change(model.graph)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder


def empty_caches(session, folder, batch=1, capacity=0):
    """A window's cache has its capacity from the start, whether or not the others grow."""
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    window = decoder.get("sliding_window", {}).get("window_size", 0)
    return {
        past.name: np.zeros(
            (
                batch,
                past.shape[1],
                window + 3 if "sliding" in past.shape[2] else capacity,
                decoder["head_size"],
            ),
            np.float32,
        )
        for past in session.get_inputs()[2:]
    }


def call(session, caches, ids, mask, **options):
    """The logits. `caches` moves on to the presents."""
    names = ["logits", *(name.replace("past_key_values", "present") for name in caches)]
    feeds = {"input_ids": np.array(ids), "attention_mask": np.array(mask), **caches}
    logits, *presents = session.run(names, feeds, **options)
    caches.update(zip(caches, presents, strict=True))
    return logits


def logits_of(session, folder, tokens, pieces=(), capacity=0, **options):
    """For one sequence, fed in pieces that end at these lengths and at its own."""
    caches, ends = empty_caches(session, folder, capacity=capacity), [*pieces, len(tokens)]
    spans = zip([0, *pieces], ends, strict=True)
    return np.vstack([call(session, caches, [tokens[a:b]], [[1] * b], **options)[0] for a, b in spans])


def peer_logits(folder, tokens, pieces=()):
    return logits_of(peer_session(folder / "model.onnx"), folder, tokens, pieces)


def rms(difference):
    return float(np.sqrt(np.mean(np.square(difference))))
