"""The tiny models. An entry here joins the comparison with transformers and the exactness test.

An entry holds arguments for `AutoConfig.for_model`, laid over `COMMON`. Its sizes should be awkward: no
multiples of a vector or a tile, and windows well under `COMPARED_TOKENS`.
"""

from tests.support.tokenizer import BOS, EOS

VOCAB_SIZE = 301  # the tokenizer has fewer, as with padded vocabularies
COMPARED_TOKENS = 150

COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 109,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}

FAMILIES = {
    "llama": {"model_type": "llama"},
    "llama-biased": {
        "model_type": "llama",
        "head_dim": 40,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    },
}
