"""Times sennit.ops.paged_attention in bf16: across head sizes, and beside PyTorch's CPU attention."""

from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.timing import median_milliseconds, parse_arguments
from sennit import machine, ops

HEAD_SIZES = (64, 80, 112, 128)  # the last is the baseline
HEADS, KV_HEADS, TOKENS = 8, 2, 4096
PAGES = TOKENS // ops.PagedKvCache.page_tokens
DECODE_BYTES = 512 << 20  # for each head size: far more than L3 holds


def filled_cache(key, value, sequences):
    """Copies of one sequence on shuffled pages, and the batch's lengths and table."""
    cache = ops.PagedKvCache(sequences * PAGES, KV_HEADS, key.shape[-1])
    lengths, table = torch.full((sequences,), TOKENS), torch.randperm(sequences * PAGES).int().view(-1, PAGES)
    for row in table.split(1):
        ops.write_kv_cache(key, value, cache, torch.tensor([0, TOKENS]), lengths[:1], row)
    return cache, lengths, table


def make_calls(size):
    """Sennit's prefill, PyTorch's, and a decode step with the bytes that it reads."""
    query, key, value = (torch.randn(TOKENS, heads, size).bfloat16() for heads in (HEADS, KV_HEADS, KV_HEADS))
    cache, *batch = filled_cache(key, value, 1)
    prefill = partial(ops.paged_attention, query, cache, torch.tensor([0, TOKENS]), *batch)
    by_head = [x.transpose(0, 1).contiguous()[None] for x in (query, key, value)]
    theirs = partial(scaled_dot_product_attention, *by_head, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(prefill(), theirs()[0].transpose(0, 1), atol=1.5e-2, rtol=1e-2)
    sequence_bytes = key.nbytes + value.nbytes
    sequences = DECODE_BYTES // sequence_bytes
    cache, *batch = filled_cache(key, value, sequences)
    decode = partial(ops.paged_attention, query[:sequences], cache, torch.arange(sequences + 1), *batch)
    return prefill, theirs, decode, sequences * sequence_bytes


def main():
    arguments = parse_arguments(__doc__, rounds=3, repeats=1)
    ops.set_threads(arguments.threads)
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    prefills, theirs, decodes, decode_bytes = zip(*map(make_calls, HEAD_SIZES), strict=True)
    calls = [call for pair in zip(prefills, theirs, strict=True) for call in pair]
    milliseconds = median_milliseconds(calls, arguments.rounds, arguments.repeats)
    our_ms, their_ms = milliseconds[::2], milliseconds[1::2]
    decode_ms = median_milliseconds(decodes, arguments.rounds, 5 * arguments.repeats)
    # Two matmuls, over the lower triangle only.
    gflops = [
        2 * HEADS * size * TOKENS * (TOKENS + 1) / ms / 1e6
        for size, ms in zip(HEAD_SIZES, our_ms, strict=True)
    ]
    gbytes = [count / ms / 1e6 for count, ms in zip(decode_bytes, decode_ms, strict=True)]

    print(f"bfloat16, {HEADS} query and {KV_HEADS} KV heads, {TOKENS:,} tokens, ", end="")
    print(f"{arguments.threads} threads, {machine.isa()}, PyTorch {torch.__version__}\n")
    print("| Head size | Prefill, GFLOP/s | Of 128 | Decode, GB/s | Of 128 |\n|--:|--:|--:|--:|--:|")
    for size, prefill, decode in zip(HEAD_SIZES, gflops, gbytes, strict=True):
        print(
            f"| {size} | {prefill:.1f} | {prefill / gflops[-1]:.0%} | {decode:.1f} | {decode / gbytes[-1]:.0%} |"
        )
    print("\n| Head size | Sennit's prefill, ms | PyTorch's, ms | Speed-up |\n|--:|--:|--:|--:|")
    for size, ours, other in zip(HEAD_SIZES, our_ms, their_ms, strict=True):
        print(f"| {size} | {ours:.1f} | {other:.1f} | {other / ours:.2f} |")


if __name__ == "__main__":
    main()
