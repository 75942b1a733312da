"""Trains SmolLM2-135M-Instruct with GRPO to give a sum without preamble, and plots the reward.

Sennit samples and TRL learns. It needs `pip install --group examples`.
"""

import argparse
import itertools
import os
import re
from pathlib import Path

os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")

import torch
from datasets import Dataset
from matplotlib.figure import Figure
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from sennit import machine
from sennit.rollout import trl_rollout_func

# Room for "8 + 6 equals 14.", but not for the explanation that the model likes to start with.
REPLY_TOKENS = 10


def make_dataset():
    system = {"role": "system", "content": "Be brief."}
    return Dataset.from_list(
        [
            {"prompt": [system, {"role": "user", "content": f"What is {a} + {b}?"}], "total": a + b}
            for a, b in itertools.product(range(1, 10), repeat=2)
        ]
    )


def gives_the_sum(completions, total, **_):
    """1 if the last number in the reply is the sum."""
    return [
        float(re.findall(r"\d+", reply["content"])[-1:] == [str(expected)])
        for [reply], expected in zip(completions, total, strict=True)
    ]


def plot(rewards, path):
    figure = Figure(figsize=(6, 3), layout="tight")
    axes = figure.subplots()
    axes.plot(range(1, len(rewards) + 1), rewards, marker=".")
    axes.set(xlabel="Step", ylabel="Share of replies that give the sum", ylim=(-0.05, 1.05))
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--output", type=Path, default=Path("build/grpo"), help="the folder for reward.png")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.threads) < 1:
        parser.error("--steps and --threads must be at least 1")
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    config = GRPOConfig(
        str(arguments.output),
        max_steps=arguments.steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=REPLY_TOKENS,
        learning_rate=1e-3,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        arguments.model,
        gives_the_sum,
        config,
        make_dataset(),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        rollout_func=trl_rollout_func(threads=arguments.threads),
    )
    trainer.train()

    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    plot(rewards, path := arguments.output / "reward.png")
    print("Mean reward by step:", *(f"{reward:.2f}" for reward in rewards))
    print(f"The plot is in {path}")


if __name__ == "__main__":
    main()
