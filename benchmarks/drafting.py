"""Times open-ended chat with a small model drafting, beside plain decoding and llama.cpp with the same models."""

import argparse
import itertools
import time
from collections import Counter, defaultdict
from functools import partial

from benchmarks.checkpoints import prepare, prepare_file, random_twin
from benchmarks.llama_cpp import VERSION, LlamaCpp, note
from benchmarks.speculation import (
    CONTEXT_TOKENS,
    NUM_SINGLE_CHATS,
    PROMPTS,
    peer_program,
    run_peer,
    run_sennit,
)
from benchmarks.timing import SETTLE_SECONDS
from sennit import LLM, machine
from sennit.bench.report import cpu_name

PLAIN = "none"
TEMPERATURES = (0, 0.7)
# The drafter's type, the longest draft, and the confidence below which a draft ends. The first is the default.
PEER_SETTINGS = (("Q8_0", 3, 0), ("Q4_0", 3, 0), ("Q8_0", 8, 0.6), ("Q4_0", 8, 0.6))
# Lookup already speeds up a reply that quotes, so that is what a drafter must keep up with.
QUOTING = "quoting, against lookup alone"
WORKLOADS = ("chat", "quoting", "useless", "streams")


def conversations_of(texts):
    return [[{"role": "user", "content": text}] for text in texts]


def sennit_cases(arguments):
    """Each has a name, a drafter, a temperature and its batches of prompts."""
    chats = [[text] for text in PROMPTS["chat"][: arguments.prompts]]
    cases = {
        "chat": [(f"chat at {each}", "trained", each, chats) for each in TEMPERATURES],
        "quoting": [(QUOTING, "trained", 0, [[text] for text in PROMPTS["quoting"][: arguments.prompts]])],
        "useless": [("chat at 0", "random", 0, chats)],
        "streams": [("16 streams", "trained", 0, [PROMPTS["chat"]])],
    }
    return [case for name in arguments.workloads for case in cases[name]]


def measure_sennit(gguf, arguments, totals):
    """Plain decoding and drafting take turns on each prompt, and must give the same replies."""
    options = {"max_num_batched_tokens": CONTEXT_TOKENS, "enable_prefix_caching": False}
    open_llm = partial(LLM, gguf, threads=arguments.threads, **options)
    folder = prepare(arguments.drafter)[0]
    for name, kind, temperature, batches in sennit_cases(arguments):
        note(f"{gguf.name}: {name}, {kind} drafter")
        # New engines for each, so that the time includes what a policy takes to learn.
        with (
            open_llm(speculation=name == QUOTING) as plain,
            open_llm(draft_model=folder if kind == "trained" else random_twin(folder)) as drafting,
        ):
            sides, tokenizer = [(PLAIN, plain), (f"{kind}, int4", drafting)], plain.get_tokenizer()
            for _, llm in sides:
                run_sennit(llm, conversations_of(["Hello"]), 2)  # a warm-up
            for _, batch in itertools.product(range(arguments.rounds), batches):
                replies = []
                for label, llm in sides:
                    time.sleep(SETTLE_SECONDS)
                    counts, reply = run_sennit(
                        llm, conversations_of(batch), arguments.reply_tokens, temperature
                    )
                    totals[name, "Sennit", kind][label] += counts
                    replies.append(reply)
                if replies[0] != replies[1]:
                    raise SystemExit(f"drafting changed a reply to {batch!r:.80}")
                sides.reverse()
    return [
        tokenizer.encode_chat(each).text for each in conversations_of(PROMPTS["chat"][: arguments.prompts])
    ]


def measure_peer(gguf, prompts, arguments, totals):
    lookup, drafting = peer_program("llama-lookup"), peer_program("llama-speculative-simple")
    for temperature, _, prompt in itertools.product(TEMPERATURES, range(arguments.rounds), prompts):
        note(f"{gguf.name}: llama.cpp at {temperature}")
        sides = totals[f"chat at {temperature}", "llama.cpp", "trained"]
        shared = gguf, arguments.threads, prompt, arguments.reply_tokens
        sides[PLAIN] += run_peer(lookup, *shared, 0, temperature)
        for kind, length, confidence in PEER_SETTINGS:
            _, drafter = prepare_file(f"{arguments.drafter}:{kind}", LlamaCpp.build("native"))
            flags = ["--spec-type", "draft-simple", "-md", drafter, "-td", arguments.threads]
            flags += ["--spec-draft-p-min", confidence]
            label = f"{kind}, up to {length}" + (f", confidence {confidence}" if confidence else "")
            sides[label] += run_peer(drafting, *shared, length, temperature, flags)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--types", nargs="+", default=["Q4_K_M", "bf16"], help="of the model's GGUF file")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=1, help="turns for each side on each prompt")
    parser.add_argument("--prompts", type=int, default=NUM_SINGLE_CHATS, help="for a single stream")
    parser.add_argument("--reply-tokens", type=int, default=128, help="at most")
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds, arguments.prompts, arguments.reply_tokens - 1) < 1:
        parser.error("--threads, --rounds and --prompts must be at least 1, and --reply-tokens at least 2")
    return arguments


def main():
    arguments, rows = parse_arguments(), []
    for kind in arguments.types:
        _, gguf = prepare_file(f"{arguments.model}:{kind}", LlamaCpp.build("native"))
        totals = defaultdict(lambda: defaultdict(Counter))
        prompts = measure_sennit(gguf, arguments, totals)
        if not arguments.no_peer and "chat" in arguments.workloads:
            measure_peer(gguf, prompts, arguments, totals)
        for (name, engine, _), sides in totals.items():
            plain = sides.pop(PLAIN)
            for label, counts in sides.items():
                off, on = (each["tokens"] / each["seconds"] for each in (plain, counts))
                numbers = [
                    f"{counts[key] / arguments.rounds:,.0f}" for key in ("tokens", "drafted", "accepted")
                ]
                rows.append(
                    [kind, name, engine, label, f"{off:,.1f}", f"{on:,.1f}", f"{on / off:.2f}", *numbers]
                )

    print(
        f"Decode tokens a second of {arguments.model}, with {arguments.drafter} drafting.\n"
        f"Hardware: {arguments.threads} threads of {cpu_name()}. Sennit uses {machine.isa()}."
    )
    if not arguments.no_peer:
        print(f"llama.cpp: from llama-cpp-python {VERSION}.")
    print("\n| Type | Workload | Engine | Drafter | Off | On | Ratio | Tokens | Drafted | Accepted |")
    print("|---|---|---|---|--:|--:|--:|--:|--:|--:|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
