"""Sizes that hold for every back end. This module imports nothing, so that `sennit --help` can read it."""

PAGE_TOKENS = 32
# Inputs that share a scale in a quantized matrix.
BLOCK_INPUTS = 32
MAX_THREADS = 1024
MAX_STEP_TOKENS = 1 << 16
# Logits exist for this many rows at a time, however many a step asks for.
HEAD_ROWS = 72
# Drafted tokens in one step, of all its sequences.
MAX_DRAFT_ROWS = 32


def count_pages(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)
