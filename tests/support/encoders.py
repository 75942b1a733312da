"""Tiny encoders, with a tokenizer that has a token for each letter, and sentence-transformers' files."""

import functools
import json
import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors

from tests.support.checkpoints import SCRATCH, copy_checkpoint, edit_weights, randomize
from tests.support.tokenizer import EOS

CLS, PAD, SEP = 0, 1, 2
POSITIONS = 300  # more than one of attention's segments
COMMON = {
    "vocab_size": 67,
    "hidden_size": 42,
    "intermediate_size": 53,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": POSITIONS,
    "pad_token_id": PAD,
}
ENCODERS = {
    "bert": {},
    "nomic_bert": {},
    "roberta": {"type_vocab_size": 1, "layer_norm_eps": 1e-2},
    "xlm-roberta": {"type_vocab_size": 1},
}


def random_text(rng, num_tokens):
    """It has so many tokens between the two special ones."""
    letters = "".join(rng.choice(list(string.ascii_lowercase), num_tokens))
    return " ".join(letters[first : first + 5] for first in range(0, num_tokens, 5))


def write_tokenizer(folder):
    names = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
    pieces = [*names, *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    backend = tokenizers.Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}))
    backend.normalizer = normalizers.BertNormalizer(lowercase=False)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    backend.add_special_tokens(names)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": False}
    settings |= {f"{name[1:-1].lower()}_token": name for name in names}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_modules(folder, *kinds, pooling=None, **settings):
    """A Transformer, and then these modules. `settings` are the Transformer's."""
    modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, kind in enumerate(kinds, 1):
        path, module = f"{index}_{kind}", f"sentence_transformers.models.{kind}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": module})
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling or {"pooling_mode_mean_tokens": True}))
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    return folder


@functools.cache
def reference(family="bert", reranks=False):
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **COMMON, **ENCODERS[family], num_labels=1)
    maker = AutoModelForSequenceClassification if reranks else AutoModel
    return randomize(maker.from_config(config, dtype=torch.float32, attn_implementation="eager"))


@functools.cache
def checkpoint(family="bert", reranks=False):
    """A folder that all tests share. Unless it reranks, it pools by the mean and normalizes."""
    folder = Path(tempfile.mkdtemp(prefix=family, dir=SCRATCH.name))
    reference(family, reranks).save_pretrained(folder)
    write_tokenizer(folder)
    return folder if reranks else write_modules(folder, "Pooling", "Normalize")


def copy_encoder(folder, family="bert", reranks=False):
    return shutil.copytree(checkpoint(family, reranks), folder, dirs_exist_ok=True)


def reference_rows(model, token_ids):
    import torch

    with torch.no_grad():
        return model.base_model(torch.tensor([token_ids])).last_hidden_state[0].numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)


def vectors(llm, texts, **options):
    return np.array([output.outputs.embedding for output in llm.embed(texts, **options)], np.float32)


def scores(llm, query, documents, **options):
    return [output.outputs.score for output in llm.score(query, documents, **options)]


def write_first_nomic(folder):
    """`checkpoint("nomic_bert")` with the config keys and tensor names of nomic-embed-text-v1.5."""
    import torch
    from safetensors.torch import save_file

    names = {
        "embeddings.LayerNorm": "emb_ln",
        "layers.": "encoder.layers.",
        "self_attn.o_proj": "attn.out_proj",
        "self_attn.q_proj": "attn.Wqkv",
        "up_proj": "fc11",
        "gate_proj": "fc12",
        "down_proj": "fc2",
        "post_attention_layernorm": "norm1",
        "post_mlp_layernorm": "norm2",
    }
    model, tensors = reference("nomic_bert"), {}
    state = model.state_dict()
    for name, tensor in state.items():
        if "q_proj" in name:
            tensor = torch.cat([state[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        if "k_proj" not in name and "v_proj" not in name:
            tensors[functools.reduce(lambda text, pair: text.replace(*pair), names.items(), name)] = tensor
    save_file(tensors, copy_encoder(folder, "nomic_bert") / "model.safetensors")
    switches = (
        "causal",
        "prenorm",
        "qkv_proj_bias",
        "mlp_fc1_bias",
        "mlp_fc2_bias",
        "rotary_emb_interleaved",
    )
    config = {
        **dict.fromkeys(switches, False),
        **dict.fromkeys(("rotary_emb_scale_base", "rotary_scaling_factor")),
        "architectures": ["NomicBertModel"],
        "model_type": "nomic_bert",
        "activation_function": "swiglu",
        "layer_norm_epsilon": 1e-12,
        "n_embd": COMMON["hidden_size"],
        "n_head": COMMON["num_attention_heads"],
        "n_inner": COMMON["intermediate_size"],
        "n_layer": COMMON["num_hidden_layers"],
        "n_positions": 8192,
        "rotary_emb_base": 1000,
        "rotary_emb_fraction": 1.0,
        "type_vocab_size": 2,
        "vocab_size": COMMON["vocab_size"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_qwen3_embedder(folder):
    """As Qwen3-Embedding is published: no head, bare names, and an end token after each text."""
    edit_weights(
        copy_checkpoint(folder, "qwen3"),
        lambda tensors: {
            name.removeprefix("model."): x for name, x in tensors.items() if "lm_head" not in name
        },
    )
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", EOS)])
    backend.save(str(folder / "tokenizer.json"))
    return write_modules(folder, "Pooling", "Normalize", pooling={"pooling_mode_lasttoken": True})


def write_qwen3_reranker(folder):
    backend = tokenizers.Tokenizer.from_file(str(copy_checkpoint(folder, "qwen3") / "tokenizer.json"))
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["yes", "no"])
    backend.save(str(folder / "tokenizer.json"))
    return folder
