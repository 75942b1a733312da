"""Small GGUF files, written with the gguf package."""

from dataclasses import dataclass

import gguf
import numpy as np

from sennit.checkpoint.gguf import GgufReader
from sennit.text.pieces import BYTE_OF_CHARACTER
from tests.support.tokenizer import BOS, EOS, TEMPLATE

HIDDEN, HEADS, KV_HEADS, WIDTH, VOCAB_SIZE = 64, 4, 2, 96, 301
BYTE_TOKENS = sorted(BYTE_OF_CHARACTER, key=BYTE_OF_CHARACTER.get)
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

# The tiny models' tokenizer.
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*BYTE_TOKENS, "<s>", "</s>", "<|turn|>"],
    "tokenizer.ggml.token_type": [NORMAL] * 256 + [CONTROL] * 3,
    "tokenizer.ggml.bos_token_id": BOS,
    "tokenizer.ggml.eos_token_id": EOS,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": TEMPLATE,
}
LLAMA_KEYS = {
    "block_count": 1,
    "context_length": 512,
    "embedding_length": HIDDEN,
    "feed_forward_length": WIDTH,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.layer_norm_rms_epsilon": 1e-5,
}


@dataclass(frozen=True)
class Raw:
    """A tensor as rows of bytes."""

    rows: np.ndarray
    type: str


def llama_tensors(num_layers=1, hidden=HIDDEN):
    kv_width = hidden // HEADS * KV_HEADS
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (hidden,)),
        **dict.fromkeys(("attn_q", "attn_output"), (hidden, hidden)),
        **dict.fromkeys(("attn_k", "attn_v"), (kv_width, hidden)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (WIDTH, hidden)),
        "ffn_down": (hidden, WIDTH),
    }
    shapes = {"token_embd": (VOCAB_SIZE, hidden), "output_norm": (hidden,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(num_layers) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    return {f"{name}.weight": rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


def write(path, architecture="llama", keys=None, tensors=None, **options):
    """A small Llama, with `keys` laid over its own. None removes a key. Short keys are the architecture's."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (LLAMA_KEYS | VOCABULARY | (keys or {})).items():
        is_whole = key.startswith(("general.", "tokenizer.", "split.", "prism."))
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            writer.add_key_value(
                key if is_whole else f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value)
            )
    for name, tensor in (llama_tensors() if tensors is None else tensors).items():
        if isinstance(tensor, Raw):
            writer.add_tensor(name, tensor.rows, raw_dtype=gguf.GGMLQuantizationType[tensor.type])
        else:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    return GgufReader(path.name, path)
