"""Times a rollout beside transformers' generate, and a weight sync in that rollout's decode steps."""

import argparse
import copy
from functools import partial
from types import SimpleNamespace

import peft
import torch
import transformers

from benchmarks.timing import median_milliseconds
from sennit import machine
from sennit.rollout import Rollout, RolloutRequest, SamplingConfig

PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS = 4, 128, 8, 128
LORA_RANK = 16


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=3, help="turns for each side")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    # With no end token, both sides give every row its full length.
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    model.config.eos_token_id = None
    tokenizer = SimpleNamespace(pad_token_id=0, eos_token_id=None)
    open_rollout = partial(Rollout, tokenizer=tokenizer, dtype="bfloat16", threads=arguments.threads)
    ids = torch.randint(1, model.config.vocab_size, (PROMPTS, PROMPT_TOKENS))
    request, rollout = RolloutRequest(ids, torch.ones_like(ids)), open_rollout(model)

    def sennit(num_tokens):
        batch = rollout.generate(request, SamplingConfig(num_tokens, n_samples_per_prompt=SAMPLES))
        assert batch.input_ids.shape == (PROMPTS * SAMPLES, PROMPT_TOKENS + num_tokens)
        assert batch.attention_mask.all()

    def generate():
        settings = {
            "max_new_tokens": NEW_TOKENS,
            "do_sample": True,
            "top_k": 0,
            "num_return_sequences": SAMPLES,
        }
        output = model.generate(ids, attention_mask=request.prompt_attention_mask, **settings)
        assert output.shape == (PROMPTS * SAMPLES, PROMPT_TOKENS + NEW_TOKENS)

    calls = (partial(sennit, NEW_TOKENS), partial(sennit, 1), generate)
    ours, first_token, theirs = median_milliseconds(calls, arguments.rounds, 1)
    step = (ours - first_token) / (NEW_TOKENS - 1)
    print(f"{arguments.model}, bfloat16, {arguments.threads} threads, {machine.isa()}")
    print(f"{PROMPTS} prompts of {PROMPT_TOKENS} tokens, {SAMPLES} samples each, {NEW_TOKENS} new tokens\n")
    print(f"| Sennit, s | transformers {transformers.__version__}, s | Speed-up | Decode step, ms |")
    print(
        f"|--:|--:|--:|--:|\n| {ours / 1000:.2f} | {theirs / 1000:.2f} | {theirs / ours:.1f} | {step:.1f} |\n"
    )

    adapters = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear")
    trainers = {
        "bfloat16": model,
        "float32": copy.deepcopy(model).float(),
        f"bfloat16 with LoRA of rank {LORA_RANK}": peft.get_peft_model(copy.deepcopy(model), adapters),
    }
    print("| Trainer's weights | Sync, ms | In decode steps |\n|---|--:|--:|")
    for name, trainer in trainers.items():
        with open_rollout(trainer) as synced:
            [sync] = median_milliseconds([synced.sync_weights], arguments.rounds, 3)
        print(f"| {name} | {sync:.0f} | {sync / step:.1f} |")


if __name__ == "__main__":
    main()
