"""Checkpoints of the tiny models, written by transformers."""

import copy
import functools
import itertools
import json
import shutil
import tempfile
from pathlib import Path

from tests.support.families import COMMON, FAMILIES
from tests.support.tokenizer import write_tokenizer

TRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # trained to call functions, and for slow tests only

SCRATCH = tempfile.TemporaryDirectory(prefix="sennit-tests-")  # removed at exit


def random_model(family="llama", *, seed=0, **overrides):
    """A transformers model in fp32. Its own initialisation would hide faults: unit norms, zero biases."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_num_threads(1)  # at these sizes, more threads only wait for each other
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**copy.deepcopy(COMMON | FAMILIES[family] | overrides))
    # The grouped matmul that experts use by default refuses awkward sizes.
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    return randomize(model)


def randomize(model):
    import torch

    for tensor in model.state_dict().values():
        if not tensor.is_floating_point():
            continue
        if tensor.squeeze().ndim > 1:
            tensor.normal_(std=1.5 / tensor.shape[-1] ** 0.5)
        else:  # around the family's own values, which keeps decay rates in their range
            tensor.add_(0.3 * torch.randn_like(tensor))
    return model.eval()


def save(model, folder, **options):
    """Write a model and the tiny tokenizer. The options are those of `save_pretrained`."""
    import transformers

    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, **options)
    write_tokenizer(folder)
    return folder


@functools.cache
def reference(family="llama"):
    """The model that `checkpoint(family)` holds. All tests share it, so leave it unchanged."""
    return random_model(family)


@functools.cache
def checkpoint(family="llama"):
    """A folder that all tests share. Change only a `copy_checkpoint` of it."""
    return save(reference(family), Path(tempfile.mkdtemp(prefix=family, dir=SCRATCH.name)))


def copy_checkpoint(folder, family="llama"):
    return shutil.copytree(checkpoint(family), folder, dirs_exist_ok=True)


def edit_json(path, *removed, **changes):
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if key not in removed}))


def edit_weights(folder, change):
    """Rewrite the weights as `change` returns them, given a dict of tensors by name."""
    from safetensors.torch import load, save_file

    path = folder / "model.safetensors"
    save_file(change(load(path.read_bytes())), path)


def scripted_checkpoint(folder, script):
    """A model that follows each token of `script` with the next. No token may be followed by two."""
    import torch

    model = random_model(tie_word_embeddings=False)
    weights = model.state_dict()
    for name, tensor in weights.items():
        tensor.fill_(name.endswith("norm.weight"))
    for channel, (token, following) in enumerate(itertools.pairwise(script)):
        weights["model.embed_tokens.weight"][token] = torch.eye(model.config.hidden_size)[channel]
        weights["lm_head.weight"][following, channel] = 5
    return save(model, folder)
