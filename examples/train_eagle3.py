"""Trains an EAGLE-3 draft on a CPU, from the files of `sennit extract`. See docs/hidden-states.md.

Run it in an environment that has speculators; it doesn't import Sennit. The draft, its loss and the reader of
the files are speculators' own. Only the loop is here, because speculators' trainer needs an accelerator.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from hs_connectors import FileTransfer
from safetensors import safe_open
from speculators.data_generation.offline import get_existing_hidden_state_indices
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.cli import create_transformer_layer_config
from speculators.train.data import ArrowDataset, CollateFn

TRAINING = {"ttt_steps": 3, "ttt_step_loss_decay": 1.0, "loss_fn": "kl_div", "loss_implementation": "eager"}


def write_dataset(folder, rows, destination):
    """The Arrow data set that speculators reads beside the files. Returns the files' metadata."""
    tokens = [[] for _ in range(max(rows) + 1)]  # a row that extraction refused has no file
    for row in rows:
        with safe_open(folder / f"hs_{row}.safetensors", "pt") as file:
            tokens[row], metadata = file.get_tensor("token_ids").tolist(), file.metadata()
    lengths = [len(ids) for ids in tokens]
    columns = {"input_ids": tokens, "loss_mask": [[True] * length for length in lengths], "seq_len": lengths}
    Dataset.from_dict(columns).with_format("torch").save_to_disk(destination)
    return metadata


def new_draft(model, layer_ids):
    """One decoder layer. It reads all the layers but the last, from which speculators computes the targets."""
    config = create_transformer_layer_config(model, 1, "llama", "silu", 2048, full_attention_indices=[0])
    return Eagle3DraftModel.from_training_args(
        config,
        verifier_name_or_path=model,
        target_layer_ids=layer_ids[:-1],
        draft_vocab_size=config.vocab_size,
        draft_attn_impl="sdpa",
        norm_before_residual=True,
        norm_before_fc=True,
        norm_output=True,
        **TRAINING,
    )


def train(draft, samples, rows, arguments):
    """One row a step. The last row is held out."""
    *training_rows, held_out = rows
    options, _ = draft.get_trainer_kwargs(**TRAINING)
    optimizer = torch.optim.AdamW([p for p in draft.parameters() if p.requires_grad], lr=arguments.lr)

    def loss_of(row):
        length = min(samples.approx_lengths[row], arguments.max_tokens)
        collate = CollateFn(length, draft.hidden_size, dtype=torch.float32, preprocess=shift_batch)
        _, loss, _ = draft(**collate([samples[row]]), **options)
        return loss

    with torch.no_grad():
        print(f"held-out loss before: {loss_of(held_out):.3f}")
    for step in range(arguments.steps):
        loss = loss_of(training_rows[step % len(training_rows)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(draft.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)
    with torch.no_grad():
        print(f"held-out loss after: {loss_of(held_out):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what sennit extract wrote")
    parser.add_argument("--out", type=Path, help="a folder for the trained draft")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--max-tokens", type=int, default=256, help="of a row")
    parser.add_argument("--lr", type=float, default=3e-4)
    arguments = parser.parse_args()
    rows = get_existing_hidden_state_indices(arguments.folder)
    if len(rows) < 2:
        parser.error(f"{arguments.folder} has {len(rows)} hs_N.safetensors files; expected at least 2")

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as dataset:
        metadata = write_dataset(arguments.folder, rows, dataset)
        draft = new_draft(metadata["model"], json.loads(metadata["layer_ids"]))
        transfer = FileTransfer(arguments.folder)
        train(
            draft, ArrowDataset(arguments.max_tokens, dataset, transfer, on_missing="raise"), rows, arguments
        )
    if arguments.out:
        draft.save_pretrained(arguments.out)


if __name__ == "__main__":
    main()
