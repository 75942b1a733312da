"""Saves one of speculators' own EAGLE-3 heads with random weights, and its logits for a text.

It runs in that package's environment. Arguments: the model, the head's folder, a file from the test, and settings.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.train.cli import create_transformer_layer_config

model, folder, given, settings = sys.argv[1], Path(sys.argv[2]), np.load(sys.argv[3]), json.loads(sys.argv[4])
torch.manual_seed(0)
num_layers, vocab_size = settings.pop("num_layers"), settings["draft_vocab_size"]
layers = create_transformer_layer_config(
    model, num_layers, settings.pop("type"), "silu", 2048, full_attention_indices=list(range(num_layers))
)
kept = torch.randperm(layers.vocab_size)[:vocab_size].sort().values
head = Eagle3DraftModel.from_training_args(
    layers,
    t2d=torch.isin(torch.arange(layers.vocab_size), kept),
    d2t=kept - torch.arange(vocab_size),
    verifier_name_or_path=model,
    draft_attn_impl="sdpa",
    ttt_steps=3,
    **settings,
)
logits = []
head.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0].numpy()))
with torch.no_grad():
    for tensor in (each for each in head.parameters() if each.requires_grad):
        tensor.normal_(*((0, 1.5 / tensor.shape[-1] ** 0.5) if tensor.ndim > 1 else (1, 0.3)))
    ids = torch.from_numpy(given["token_ids"])[None, 1:]
    head(torch.from_numpy(given["states"]).flatten(1)[None, :-1], ids, torch.zeros_like(ids), ttt_steps=3)
head.save_pretrained(folder)
np.savez(folder / "expected.npz", logits=logits, token_ids=kept)
