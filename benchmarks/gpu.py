"""Times decode on a GPU against its memory bandwidth, and a rollout beside transformers' generate."""

import argparse
import statistics
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from sennit.rollout import Rollout, RolloutRequest, SamplingConfig

SHAPE = Path(__file__).parent / "shapes/qwen3_5-0.8b.json"
PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS = 4, 128, 8, 128


def seconds(call, rounds=5):
    """The median, after two calls that compile and capture."""
    times = []
    for _ in range(2 + rounds):
        torch.cuda.synchronize()
        started = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:])


def sampler(rollout, ids, num_samples, num_tokens):
    request = RolloutRequest(ids, torch.ones_like(ids))

    def sample():
        batch = rollout.generate(request, SamplingConfig(num_tokens, n_samples_per_prompt=num_samples))
        assert batch.input_ids.shape == (len(ids) * num_samples, PROMPT_TOKENS + num_tokens)

    return sample


def print_profile(call):
    """A kernel's time runs from the end of the one before it, since they overlap."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    ends = [index for index, event in enumerate(events) if event.name == "advance"]
    totals, counts = Counter(), Counter()
    for index in range(ends[-3] + 1, ends[-2] + 1):
        name = f"{events[index].name} after {events[index - 1].name}"
        totals[name] += events[index].time_range.end - events[index - 1].time_range.end
        counts[name] += 1
    print("; ".join(f"{name}: {counts[name]} in {total:.0f} us" for name, total in totals.most_common()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also list a decode step's kernels")
    parser.add_argument("--no-peer", action="store_true", help="leave transformers out")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.from_pretrained(SHAPE, eos_token_id=None)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids, block = torch.randint(1, config.vocab_size, (PROMPTS, PROMPT_TOKENS)), torch.rand(1 << 30)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    bandwidth = 2 * block.nbytes / seconds(block.clone)
    print(f"{torch.cuda.get_device_name()}: a copy moves {bandwidth / 1e12:.2f} TB/s")

    rollout = Rollout(model, SimpleNamespace(pad_token_id=0, eos_token_id=None), max_model_len=4096)
    weight_bytes = sum(tensor.nbytes for tensor in model.parameters())
    # A step reads and writes each recurrent state. Keys and values are not counted.
    head_bytes = 4 * config.linear_key_head_dim * config.linear_value_head_dim
    state_bytes = config.layer_types.count("linear_attention") * config.linear_num_value_heads * head_bytes
    for prompts, samples in ((ids[:1], 1), (ids, SAMPLES)):
        ours, first = (seconds(sampler(rollout, prompts, samples, count)) for count in (NEW_TOKENS, 1))
        step, rows = (ours - first) / (NEW_TOKENS - 1), len(prompts) * samples
        share = (weight_bytes + 2 * rows * state_bytes) / step / bandwidth
        print(f"{rows} rows: {ours:.3f} s, {step * 1e3:.3f} ms a step, {share:.0%} of the bandwidth")
        if arguments.profile:
            print_profile(sampler(rollout, prompts, samples, 8))
    print(f"sync_weights: {seconds(rollout.sync_weights) * 1e3:.0f} ms")

    def generate():
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=NEW_TOKENS,
            do_sample=True,
            top_k=0,
            num_return_sequences=SAMPLES,
            cache_implementation="static",
        )
        assert output.shape == (PROMPTS * SAMPLES, PROMPT_TOKENS + NEW_TOKENS)

    if not arguments.no_peer:
        theirs = seconds(generate, 3)
        print(f"transformers {transformers.__version__}: {theirs:.3f} s, {theirs / ours:.1f} times as long")


if __name__ == "__main__":
    main()
