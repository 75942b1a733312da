"""Runs in speculators' environment: writes its kind of data set, or loads one as its trainer does."""

import json
import sys
from pathlib import Path

import numpy as np
from datasets import Dataset
from hs_connectors import FileTransfer
from speculators.train.data import ArrowDataset


def write(dataset, rows):
    rows = json.loads(rows)
    columns = {
        "input_ids": rows,
        "loss_mask": [[True] * len(row) for row in rows],
        "seq_len": [len(row) for row in rows],
    }
    Dataset.from_dict(columns).with_format("torch").save_to_disk(dataset)


def read(dataset, files, result, endpoint=None):
    """Saves each sample's two tensors, side by side. With an endpoint, it fetches those that have no file."""
    on_missing = "raise" if endpoint is None else "generate"
    samples = ArrowDataset(2048, dataset, FileTransfer(Path(files)), endpoint, on_missing, max_retries=0)
    loaded = [samples[index] for index in range(len(samples))]
    keys = ("hidden_states", "verifier_last_hidden_states")
    np.savez(result, *(np.hstack([sample[key].float().numpy() for key in keys]) for sample in loaded))


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](*sys.argv[2:])
